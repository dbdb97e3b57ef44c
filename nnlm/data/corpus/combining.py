"""Several training corpora as one: their weights, whether they are alike, and their common vocabulary."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.text.transcript_units import saved_units
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import Vocabulary, VocabularyRule, read_symbols
from nnlm.errors import InputError

_GREATEST_RATIO = 1e8  # so that weighted counts fit in 64 bits


class Weighted(NamedTuple):
    corpus: Corpus
    weight: float = 1.0


def as_parts(data: Corpus | Sequence[Weighted]) -> Sequence[Weighted]:
    return [Weighted(data)] if isinstance(data, Corpus) else data


def relative_weights(parts: Sequence[Weighted]) -> list[float]:
    """The lightest is 1, so that whatever was seen counts at least once."""
    lightest = min(part.weight for part in parts)
    return [min(part.weight / lightest, _GREATEST_RATIO) for part in parts]


def weighted_counts(parts: Sequence[Weighted], counts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """The sum of each corpus's counts of the same symbols."""
    scaled = [weight * each for weight, each in zip(relative_weights(parts), counts, strict=True)]
    return np.asarray(np.rint(np.sum(scaled, axis=0)), np.int64)


def _content(stream: Stream) -> str:
    if stream.width is None:
        return "integers without a vocabulary" if stream.vocabulary is None else "symbols"
    return f"{stream.width} columns of numbers"


def _differences(first: Corpus, other: Corpus) -> Iterator[tuple[str, str]]:
    """What each has. Text has `oov` only where words were replaced."""
    ours, theirs = ([name for name in corpus.streams if name != "oov"] for corpus in (first, other))
    if ours != theirs:
        yield f"the streams {', '.join(ours)}", ", ".join(theirs)
        return
    for name in ours:
        one, two = first.streams[name], other.streams[name]
        if _content(one) != _content(two):
            yield f"{_content(one)} in '{name}'", _content(two)
        elif one.vocabulary and two.vocabulary:
            units, others = (
                saved_units(one.frontend, one.vocabulary),
                saved_units(two.frontend, two.vocabulary),
            )
            if not units.splits_like(others):
                yield f"the units {units.kind} in '{name}'", f"other units ({others.kind})"


def check_alike(corpora: Sequence[Corpus]) -> None:
    """They are named as the entries of `data.train`."""
    for index, other in enumerate(corpora[1:], 1):
        for ours, theirs in _differences(corpora[0], other):
            raise InputError(
                f"data.train.0 has {ours}, but data.train.{index} has {theirs}; prepare them alike"
            )


def all_words(parts: Sequence[Weighted], unknown: str) -> Vocabulary:
    """The first corpus's words, in their order, then the others'. Each one's unknown word is `unknown`."""
    words: dict[str, None] = {}
    for corpus, _ in parts:
        tokens = corpus.streams["tokens"]
        own = Vocabulary(tokens.vocabulary or (), Units(tokens.frontend).unknown)
        own.words[own.unknown] = unknown
        words |= dict.fromkeys(own.words)
    return Vocabulary(words, unknown)


def word_counts(parts: Sequence[Weighted], vocabulary: Vocabulary) -> NDArray[np.int64]:
    """In proportion to how often an epoch has each word as its target."""
    return weighted_counts(parts, [TextExamples(corpus, vocabulary).counts() for corpus, _ in parts])


def choose_words(parts: Sequence[Weighted], rule: VocabularyRule, kept: Sequence[str] = ()) -> Vocabulary:
    """`kept`, then the rule's other words. They are ranked with weights; `min_count` is without."""
    words = all_words(parts, rule.unknown)
    counts = [TextExamples(corpus, words).counts() for corpus, _ in parts]
    if rule.file:
        chosen = read_symbols(rule.file)
        used = np.flatnonzero(np.sum(counts, axis=0))
        used = np.setdiff1d(used, [words.end, words.unknown])
        if len(used) and not np.isin(words.ids([*kept, *chosen]), used).any():
            raise InputError(
                f"{rule.file} lists none of the text's words (it starts with {chosen[0]!r}); "
                "give one word a line, spelled as in the text"
            )
    else:
        ranking = np.where(np.sum(counts, axis=0) >= rule.min_count, weighted_counts(parts, counts), 0)
        chosen = replace(rule, size=None).choose(words.words, ranking).words
    return Vocabulary(list(dict.fromkeys([*kept, *chosen]))[: rule.size], rule.unknown)
