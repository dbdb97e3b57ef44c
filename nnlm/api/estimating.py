"""The job behind `nnlm ngram`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus, is_corpus
from nnlm.data.corpus.schema import MASKS, TOKENS, StreamSpec
from nnlm.data.text.prepare import open_data, text_rules
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import Vocabulary
from nnlm.errors import InputError, option
from nnlm.files import scratch_folder
from nnlm.formats.arpa import UNITS_COMMENT
from nnlm.formats.text import START, split_words
from nnlm.lm.estimation.arpa_text import write_model
from nnlm.lm.estimation.kneser_ney import KneserNey
from nnlm.lm.estimation.sorting import Sorter
from nnlm.machine import usable_cores, usable_memory
from nnlm.outputs import check_suffix, open_output
from nnlm.progress import ProgressBar
from nnlm.report import Report
from nnlm.requests.base import takes
from nnlm.requests.preparing import NgramRequest

_KALDI_SYMBOLS = "<eps>", "#0"  # words.txt has them, and arpa2fst refuses a model that does


@dataclass(frozen=True)
class NgramReport(Report):
    output: Path
    sentences: int
    tokens: int  # with the `</s>` of each sentence
    ngrams: list[int]  # how many of each order were written
    discounts: list[list[float]]  # of each order, for the counts 1, 2, and 3 or more

    def summary(self) -> str:
        sizes = ", ".join(f"{size:,} {order}-grams" for order, size in enumerate(self.ngrams, 1))
        return f"{self.output}: {sizes}, from {self.tokens:,} tokens in {self.sentences:,} sentences"


@takes(NgramRequest)
def ngram(request: NgramRequest) -> NgramReport:
    """Estimate an ARPA model from text files, a corpus or `lines`, as `nnlm ngram` does."""
    output, threads = Path(request.output), request.threads or usable_cores()
    check_suffix(output, "an ARPA model", ".arpa")
    inputs, rule, settings, cleaning = text_rules(request)
    if len(inputs) == 1 and isinstance(inputs[0], Path) and is_corpus(inputs[0]):
        for name in request.text_options:
            raise InputError(
                f"{option(name)} applies to text, but {inputs[0]} is a corpus; set it when you prepare that"
            )
    like = _network_tokens(Path(request.like)) if request.like else None
    with (
        open_output(output) as file,
        open_data(inputs, like.units if like else settings, rule, cleaning, threads) as corpus,
        scratch_folder() as folder,
        ThreadPoolExecutor(threads) as pool,
    ):
        units, vocabulary = _symbols(corpus, like)
        text, words = TextExamples(corpus, vocabulary), list(dict.fromkeys([*vocabulary.words, START]))
        is_fixed = like or request.vocab or units.kind == "sentencepiece"
        start, memory = words.index(START), min(request.memory << 20, usable_memory() // 2)
        model = KneserNey(
            _tokens(text, start),
            start,
            vocabulary.end,
            request.thresholds,
            unprunable=range(len(words)) if is_fixed else [vocabulary.unknown],
            sorter=Sorter(len(words), memory, folder, pool, threads),
        )
        frontend = units.without_paths().frontend
        write_model(model, words, f"{UNITS_COMMENT} {frontend}\n" if frontend else "", file, pool, threads)
    return NgramReport(output, text.sentences, text.frames, model.sizes, list(map(list, model.discounts)))


def _network_tokens(path: Path) -> StreamSpec:
    from nnlm.network.checkpoint import checkpoint_path, load_model

    graph = load_model(checkpoint_path(path)).graph
    if TOKENS not in graph.needs.targets:
        raise InputError(f"{path} is not a language model; give {option('like')} one trained on text")
    return graph.schema[TOKENS]


def _symbols(corpus: Corpus, like: StreamSpec | None) -> tuple[Units, Vocabulary]:
    tokens = corpus.streams.get(TOKENS)
    units = Units(tokens.frontend if tokens else None)
    if like and tokens and not (like.units.splits_like(units) and like.units.text == units.text):
        raise InputError(
            f"{corpus.path} has other units or another cleaning than the model; give the text itself"
        )
    for mask in set(MASKS).intersection(corpus.streams):
        raise InputError(f"{corpus.path} has the mask '{mask}'; give only the text to learn from")
    own_words = tokens.vocabulary if tokens else None  # `TextExamples` refuses a corpus without them
    if own_words and own_words[0] == _KALDI_SYMBOLS[0]:
        own_words = [word for word in own_words if word not in _KALDI_SYMBOLS]
    vocabulary = like.text_vocabulary if like else Vocabulary(own_words or (), units.unknown)
    for word in vocabulary.words:
        if split_words(word) != [word]:
            raise InputError(f"an ARPA file cannot hold the word {word!r:.100}; give words without spaces")
    return like.units if like else units, vocabulary


def _tokens(text: TextExamples, start: int) -> Iterator[NDArray[np.int32]]:
    """An n-gram never predicts <s>, so one inside a line is left out. A </s> there ends a sentence."""
    with ProgressBar(total=text.frames, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        for block in text.targets():
            yield block[block != start]
            bar.update(len(block))
