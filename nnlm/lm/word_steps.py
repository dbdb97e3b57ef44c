"""Language models that score a word at a time, for a search that makes up its words as it goes."""

import math
from collections.abc import Sequence, Set
from functools import lru_cache
from typing import Any, Protocol, final

import numpy as np

from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, RunError
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.lm.ngram import Ngram
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.tree import ROOT, Chains, Prefix

_ROWS_AT_ONCE = 256
_CACHED_WORDS = 1 << 16


class WordModel(Protocol):
    """A word that the model lacks is scored as its unknown word, and None as the sentence's end."""

    symbols: Set[str]  # without the markers
    has_words: bool  # whether the symbols are whole words, or spell any word

    def start(self) -> Any: ...

    def follow(self, states: Sequence[Any], words: Sequence[str | None]) -> tuple[list[float], list[Any]]:
        """Each word's natural log-probability after its state, and the state after the word."""

    def unigrams(self, words: Sequence[str]) -> list[float]:
        """Rough log-probabilities, without any context."""


@final
class NgramSteps:
    def __init__(self, ngram: Ngram) -> None:
        self._ngram = ngram
        self.symbols: Set[str] = ngram.words - {END}
        self.has_words = True

    def start(self) -> Any:
        return self._ngram.state(at_start=True)

    def follow(self, states: Sequence[Any], words: Sequence[str | None]) -> tuple[list[float], list[Any]]:
        known = self.symbols
        return self._ngram.follow(states, [END if w is None else w if w in known else UNKNOWN for w in words])

    def unigrams(self, words: Sequence[str]) -> list[float]:
        return self.follow([self._ngram.state(at_start=False)] * len(words), words)[0]


@final
class _Context:
    """Some symbols. The last is run only when a next one is scored, which for most never happens."""

    __slots__ = "before", "ln_z", "position", "prefix", "symbol"

    def __init__(self, before: Prefix | None, symbol: int, position: int) -> None:
        self.before, self.symbol, self.position = before, symbol, position
        self.prefix: Prefix | None = None  # with the last symbol, once it has run
        self.ln_z: float | None = None


@final
class NetworkSteps:
    """A word's probability is the product of its symbols'."""

    def __init__(self, runtime: Runtime, normalized: bool = True) -> None:
        self._runtime, self._output, self._normalized = (
            runtime,
            runtime.language_output(normalized),
            normalized,
        )
        runtime.refuse_backward("a search")
        if runtime.graph.latency != 0:
            raise InputError("a language model that looks ahead cannot guide a search; use `nnlm rescore`")
        self._spec = runtime.graph.schema[TOKENS]
        self._units, self._vocabulary = self._spec.units, self._spec.text_vocabulary
        self.symbols: Set[str] = set(self._vocabulary.words) - {START, END, self._units.unknown}
        self.has_words = self._units.kind == "words"
        self._ids = lru_cache(_CACHED_WORDS)(self._split)

    def _split(self, word: str | None, is_first: bool) -> list[int]:
        if word is None:
            return [self._vocabulary.end]
        symbols = self._units.encode([word]) if is_first else self._units.split(word)
        return [self._vocabulary.unknown if at < 0 else at for at in self._vocabulary.ids(symbols).tolist()]

    def start(self) -> _Context:
        return _Context(None, self._vocabulary.end, 0)

    def unigrams(self, words: Sequence[str]) -> list[float]:
        counts = self._spec.counts
        if counts is None or not self.has_words:
            return [0.0] * len(words)
        ids = self._vocabulary.ids(words)
        seen = counts[np.where(ids < 0, self._vocabulary.unknown, ids)] + 1
        return list((np.log(seen) - math.log(counts.sum() + len(counts))).tolist())

    def follow(self, states: Sequence[Any], words: Sequence[str | None]) -> tuple[list[float], list[Any]]:
        spelled = [self._ids(word, not state.position) for state, word in zip(states, words, strict=True)]
        totals, reached = [0.0] * len(words), list(states)
        with self._runtime.ops.lock:
            for depth in range(max(map(len, spelled), default=0)):
                going = {i: (reached[i], ids[depth]) for i, ids in enumerate(spelled) if depth < len(ids)}
                steps = self._steps(list(dict.fromkeys(going.values())))
                for i, pair in going.items():
                    log_prob, reached[i] = steps[pair]
                    totals[i] += log_prob
        if not math.isfinite(sum(totals)):
            raise RunError("some of the language model's scores are not finite; check it with `nnlm eval`")
        return totals, reached

    def _steps(self, pairs: list[tuple[_Context, int]]) -> dict[tuple[_Context, int], tuple[float, _Context]]:
        """ln Z costs far more than running a context again, so those that still need it run apart."""
        wanted: dict[_Context, list[int]] = {}
        for context, symbol in pairs:
            wanted.setdefault(context, []).append(symbol)
        groups: tuple[list[_Context], list[_Context]] = [], []
        for context in wanted:
            groups[self._normalized and context.ln_z is None].append(context)
        steps, offset = {}, self._runtime.score_offset(self._normalized)
        for group in groups:
            for first in range(0, len(group), _ROWS_AT_ONCE):
                block = group[first : first + _ROWS_AT_ONCE]
                scores = iter(self._run(block, [wanted[context] for context in block]))
                for context in block:
                    for symbol in wanted[context]:
                        after = _Context(context.prefix, symbol, context.position + 1)
                        steps[context, symbol] = next(scores) - (context.ln_z or offset), after
        return steps

    def _run(self, contexts: list[_Context], symbols: list[list[int]]) -> list[float]:
        """The unnormalized scores of each context's symbols, end to end."""
        parents = np.array([ROOT if each.before is None else each.before.node for each in contexts], np.int32)
        starts = np.array([each.position for each in contexts])
        last = np.array([[each.symbol for each in contexts]], np.int32)
        nodes, rows, outputs = self._runtime.extend(
            Chains(parents, starts, np.ones_like(starts), {TOKENS: last})
        )
        found = outputs[self._output]
        for context, node in zip(contexts, nodes[0].tolist(), strict=True):
            if context.prefix is None:
                context.prefix = Prefix(self._runtime.tree, node)
        if self._normalized and contexts[0].ln_z is None:
            for context, ln_z in zip(contexts, found.ln_z[rows[0]].tolist(), strict=True):
                context.ln_z = ln_z
        chosen = np.array([symbol for each in symbols for symbol in each])
        return list(
            found.log_probs(rows[0].repeat(list(map(len, symbols))), chosen, normalized=False).tolist()
        )
