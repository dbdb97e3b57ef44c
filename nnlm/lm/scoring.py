"""Log-probabilities of sentences, each taken alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.text.vocabulary import END
from nnlm.lm import prefixes
from nnlm.lm.interpolation import JointVocabulary
from nnlm.lm.ngram import Ngram
from nnlm.metrics.oov import OovCounter
from nnlm.runtime.runtime import Runtime

_BATCH_TOKENS = 50_000
_LANES = 128


class Scored(NamedTuple):
    """A sentence's symbols, `</s>` last, each with its natural log-probability and whether it is OOV."""

    symbols: list[str]
    log_probs: HostArray
    oov: HostArray

    @property
    def total(self) -> float:
        return float(self.log_probs.sum())


def _turned(lengths: Sequence[int]) -> HostArray:
    """The order that reverses each sentence and keeps its `</s>` last. It is its own inverse."""
    ends = np.cumsum(lengths) - 1
    order: HostArray = np.repeat(2 * ends - lengths, lengths) - np.arange(ends[-1] + 1)
    order[ends] = ends
    return order


@final
class Scorer:
    """Sentences are scored a batch at a time. Within one, those that start alike share that work."""

    def __init__(self, runtime: Runtime, normalized: bool = True, lanes: int | None = None) -> None:
        self._runtime, self._output = runtime, runtime.language_output(normalized)
        self._normalized, self._lanes = normalized, lanes or _LANES
        spec = runtime.graph.schema[TOKENS]
        self.vocabulary, self.units = spec.text_vocabulary, spec.units
        self.oovs, self._backward = OovCounter(spec), spec.backward
        self._joint: dict[Ngram, JointVocabulary] = {}  # with the last n-gram used

    def score(
        self, sentences: Iterable[Sequence[str]], ngram: Ngram | None = None, oov_penalty: float = 0.0
    ) -> Iterator[Scored]:
        """Sentences are lists of words. `oov_penalty` is taken off each OOV's log-probability."""
        batch, tokens = [], 0
        for words in sentences:
            batch.append([*self.units.encode(words), END])
            tokens += len(batch[-1])
            if tokens >= _BATCH_TOKENS:
                yield from self._score_batch(batch, ngram, oov_penalty)
                batch, tokens = [], 0
        if batch:
            yield from self._score_batch(batch, ngram, oov_penalty)

    def _score_batch(self, batch: list[list[str]], ngram: Ngram | None, oov_penalty: float) -> list[Scored]:
        with self._runtime.ops.lock:
            return list(self._scored(batch, ngram, oov_penalty))

    def _scored(self, batch: list[list[str]], ngram: Ngram | None, oov_penalty: float) -> Iterator[Scored]:
        symbols = [symbol for sentence in batch for symbol in sentence]
        ids = self.vocabulary.ids(symbols)
        oov = ids < 0
        ids[oov] = self.vocabulary.unknown
        self.oovs.words += len(ids) - len(batch)
        self.oovs.unknown.update(symbols[index] for index in np.flatnonzero(oov).tolist())
        lengths = list(map(len, batch))
        order = _turned(lengths) if self._backward else slice(None)
        log_probs = prefixes.log_probs(
            self._runtime, self._output, ids[order], lengths, self._normalized, self._lanes
        )[order]
        if ngram:
            if ngram not in self._joint:
                self._joint = {ngram: JointVocabulary(self._runtime.graph.schema[TOKENS], ngram)}
            both = self._joint[ngram].both_models((sentence[:-1] for sentence in batch), log_probs)
            log_probs = both.mixed(ngram.weight)
        log_probs -= oov_penalty * oov
        start = 0
        for sentence in batch:
            tokens = slice(start, start + len(sentence))
            yield Scored(sentence, log_probs[tokens], oov[tokens])
            start = tokens.stop
