"""What a model knows about the streams it was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, final

from numpy.typing import NDArray

from nnlm.data.corpus import Corpus
from nnlm.data.examples import Examples, TextExamples
from nnlm.data.vocabulary import Vocabulary

TOKENS = "tokens"
NEXT = "next"  # a chunk's name for `tokens` as a target


@final
@dataclass(frozen=True, eq=False)
class StreamSpec:
    width: int  # columns, or the number of symbols
    vocabulary: list[str] | None = None
    counts: NDArray[Any] | None = None  # of each symbol, as a target in training

    @property
    def symbolic(self) -> bool:
        return self.counts is not None


Schema: TypeAlias = Mapping[str, StreamSpec]


def learn_schema(corpus: Corpus) -> Schema:
    """Describe a training corpus, in one pass over it."""
    tokens = corpus.streams.get(TOKENS)
    vocabulary = Vocabulary(tokens.vocabulary or () if tokens else ())
    counts = TextExamples(corpus, vocabulary).counts()
    return {TOKENS: StreamSpec(len(vocabulary), vocabulary.words, counts)}


def make_examples(corpus: Corpus, schema: Schema) -> Examples:
    return TextExamples(corpus, Vocabulary(schema[TOKENS].vocabulary or ()))
