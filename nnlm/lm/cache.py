"""A continuous cache (Grave et al., 2017): words that followed similar hidden states become likelier."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.data.corpus.schema import NEXT
from nnlm.errors import InputError
from nnlm.lm.mixture import best_weight, mix
from nnlm.metrics.evaluate import TokenSweep
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import CacheReport

MAX_SIZE = 100_000
_SHARPNESSES = (0, 2, 4, 6, 8, 10, 12, 14, 17, 20, 25, 32, 45, 64)


def _dot_products(ops: Ops, a: HostArray, b: HostArray) -> HostArray:
    """Multiply on the model's device and threads, which NumPy's BLAS would ignore."""
    out = ops.zeros(len(a), len(b))
    ops.gemm(ops.array(a), ops.array(b), out, add=False, transpose_b=True)
    return ops.read(out)


@final
@dataclass
class Cache:
    """Each of the last `size` frames votes for its word with exp(sharpness * cosine of the two states).

    `weight` is the votes' share of each probability.
    """

    size: int = 2000
    weight: float = 0.1
    sharpness: float = 10.0

    def __post_init__(self) -> None:
        if self.size is True or not isinstance(self.size, Integral) or not 1 <= self.size <= MAX_SIZE:
            raise InputError(f"the cache's size is {self.size}; give one from 1 to {MAX_SIZE:,}")
        if not 0 <= self.weight < 1:
            raise InputError(f"the cache's weight is {self.weight}; give one from 0 to below 1")
        if not 0 <= self.sharpness <= 1e6:
            raise InputError(f"the cache's sharpness is {self.sharpness}; give one from 0 to a million")

    def _log_probs(self, sweep: TokenSweep, sharpnesses: Sequence[float]) -> Iterator[HostArray]:
        """Yield [1 + sharpnesses, frames] a chunk: the network's, then the cache's. It needs one lane."""
        states, words = np.empty(0, np.float32), np.empty(0, np.int32)
        for frames, neural, found in sweep:
            # 1. The chunk's states and words join those remembered.
            new, targets = found.hidden[frames.rows], frames.stream(NEXT)
            new /= np.maximum(np.linalg.norm(new, axis=1, keepdims=True), 1e-30)
            states = np.concatenate([states.reshape(-1, new.shape[1])[-self.size :], new])
            words = np.append(words[-self.size :], targets)

            # 2. [new, remembered]: which earlier frames may vote, and how alike their states are.
            times = np.arange(len(words), dtype=np.int32)
            ages, reach = times[-len(new) :, None] - times, np.minimum(frames.position, self.size)
            may_vote = (ages > 0) & (ages <= reach[:, None])
            cosines = _dot_products(sweep.ops, new, states)
            cosines -= cosines.max(1, keepdims=True, where=may_vote, initial=-1)

            # 3. The target's share of the votes. Where the cache is empty, the network's figure stands.
            rows = np.tile(neural, (1 + len(sharpnesses), 1))
            hits, filled = words == targets[:, None], reach > 0
            for row, sharpness in zip(rows[1:], sharpnesses, strict=True):
                votes = np.exp(sharpness * np.minimum(cosines, 0)) * may_vote
                with np.errstate(divide="ignore"):
                    row[filled] = np.log((votes * hits).sum(1)[filled] / votes.sum(1)[filled])
            yield rows

    def fit(self, sweep: TokenSweep) -> None:
        neural, *candidates = np.hstack(list(self._log_probs(sweep, _SHARPNESSES)))
        weights = [best_weight(neural, cached) for cached in candidates]
        best = int(np.argmax([mix(neural, *pair).sum() for pair in zip(candidates, weights, strict=True)]))
        self.weight, self.sharpness = weights[best], float(_SHARPNESSES[best])

    def report(self, sweep: TokenSweep) -> CacheReport:
        total, tokens = 0.0, 0
        for neural, cached in self._log_probs(sweep, [self.sharpness]):
            total += math.fsum(mix(neural, cached, self.weight))
            tokens += len(neural)
        return CacheReport(self.size, self.weight, self.sharpness, total, perplexity(total, tokens))
