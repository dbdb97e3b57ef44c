"""A cache for rescoring: what a recording has said, it is likelier to say again."""

from collections.abc import Sequence
from itertools import pairwise
from typing import final

import numpy as np

from nnlm.data.corpus.schema import StreamSpec

_RETURNS = 1e-3  # about how often a word or pair that was seen comes back
_UNSEEN_COUNT = 0.5


@final
class SeenWords:
    """The symbols of one recording so far, and the pairs of neighbours among them."""

    def __init__(self, spec: StreamSpec) -> None:
        self._vocabulary = spec.text_vocabulary
        self._counts = np.ones(len(spec.vocabulary or ())) if spec.counts is None else spec.counts
        self._total = float(self._counts.sum())
        self._seen: set[str | tuple[str, str]] = set()

    def add(self, symbols: Sequence[str]) -> None:
        self._seen.update(symbols, pairwise(symbols))

    def bonus(self, symbols: Sequence[str]) -> float:
        """The log of how much likelier the cache makes a sentence. Rare symbols gain most, and OOVs count."""
        hits = np.array([symbol in self._seen for symbol in symbols], float)
        hits[1:] += [pair in self._seen for pair in pairwise(symbols)]
        ids = self._vocabulary.ids(symbols)
        counts = np.where(ids < 0, 0, self._counts[ids]) + _UNSEEN_COUNT
        return float(np.log1p(hits * _RETURNS * self._total / counts).sum())
