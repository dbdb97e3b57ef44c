"""Log-probabilities of sentences, each taken alone or after others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.errors import InputError
from nnlm.formats.text import END
from nnlm.lm import prefixes
from nnlm.lm.interpolation import JointVocabulary
from nnlm.lm.ngram import Ngram
from nnlm.metrics.oov import OovCounter
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State

_BATCH_TOKENS = 50_000
_LANES = 128
_ENOUGH_WORDS, _LEAST_KNOWN = 50, 0.1


class Scored(NamedTuple):
    """A sentence's symbols, `</s>` last, each with its natural log-probability and whether it is OOV."""

    symbols: list[str]
    log_probs: HostArray
    oov: HostArray

    @property
    def total(self) -> float:
        return float(self.log_probs.sum())


def has_symbols(spec: StreamSpec, word: str) -> bool:
    return bool(spec.text_vocabulary.ids(spec.units.encode([word])).min(initial=0) >= 0)


def refuse_foreign_words(
    words: Counter[str], knows: Callable[[str], bool], model: str, where: object
) -> None:
    """A model that lacks nearly all the hypotheses' words would only choose the shortest hypothesis."""
    unknown = Counter({word: times for word, times in words.items() if not knows(word)})
    for case, convert in (("upper", str.upper), ("lower", str.lower)):
        mended = [word for word in unknown if knows(convert(word))]
        if 2 * sum(words[word] for word in mended) > words.total():
            raise InputError(
                f"{where}: {model} is in {case} case, but these words are not, as in "
                f"{max(mended, key=words.__getitem__)!r:.100}; change their letter case"
            )
    if words.total() >= _ENOUGH_WORDS and unknown.total() > (1 - _LEAST_KNOWN) * words.total():
        raise InputError(
            f"{where}: {model} lacks {unknown.total() / words.total():.0%} of these words, such as "
            f"{unknown.most_common(1)[0][0]!r:.100}; give words, not ids, in its language and units"
        )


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
        self.spec = spec = runtime.graph.schema[TOKENS]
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

    def score_after(
        self, states: Sequence[State], sentences: Iterable[Sequence[str]], ngram: Ngram | None = None
    ) -> tuple[list[Scored], list[State]]:
        """Each sentence goes on from its state, and gives a new one. The n-gram still takes it alone."""
        batch = [[*self.units.encode(words), END] for words in sentences]
        with self._runtime.ops.lock:
            return self._scored(batch, ngram, 0.0, states)

    def _score_batch(self, batch: list[list[str]], ngram: Ngram | None, oov_penalty: float) -> list[Scored]:
        with self._runtime.ops.lock:
            return self._scored(batch, ngram, oov_penalty)[0]

    def _scored(
        self,
        batch: list[list[str]],
        ngram: Ngram | None,
        oov_penalty: float,
        states: Sequence[State] | None = None,
    ) -> tuple[list[Scored], list[State]]:
        symbols = [symbol for sentence in batch for symbol in sentence]
        ids = self.vocabulary.ids(symbols)
        oov = ids < 0
        ids[oov] = self.vocabulary.unknown
        self.oovs.words += len(ids) - len(batch)
        self.oovs.unknown.update(symbols[index] for index in np.flatnonzero(oov).tolist())
        lengths = list(map(len, batch))
        order = _turned(lengths) if self._backward else slice(None)
        log_probs, after = prefixes.log_probs(
            self._runtime, self._output, ids[order], lengths, self._normalized, self._lanes, states
        )
        log_probs = log_probs[order]
        if ngram:
            if ngram not in self._joint:
                self._joint = {ngram: JointVocabulary(self.spec, ngram)}
            both = self._joint[ngram].both_models((sentence[:-1] for sentence in batch), log_probs)
            log_probs = both.mixed(ngram.weight)
        log_probs -= oov_penalty * oov
        places = [slice(*pair) for pair in pairwise(accumulate(lengths, initial=0))]
        return [Scored(each, log_probs[at], oov[at]) for each, at in zip(batch, places, strict=True)], after
