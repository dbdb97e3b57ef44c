"""A continuous cache (Grave et al., 2017): words that followed similar hidden states become likelier."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus
from nnlm.errors import InputError
from nnlm.layers.buffers import Span
from nnlm.lm.mixture import best_weight, mix
from nnlm.lm.text_report import plain_text
from nnlm.metrics.evaluate import Evaluator
from nnlm.metrics.figures import perplexity

MAX_SIZE = 100_000
_SHARPNESSES = (0, 2, 4, 6, 8, 10, 12, 14, 17, 20, 25, 32, 45, 64)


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
        if not 1 <= self.size <= MAX_SIZE:
            raise InputError(f"the cache's size is {self.size}; give one from 1 to {MAX_SIZE:,}")
        if not 0 <= self.weight < 1:
            raise InputError(f"the cache's weight is {self.weight}; give one from 0 to below 1")
        if not 0 <= self.sharpness <= 1e6:
            raise InputError(f"the cache's sharpness is {self.sharpness}; give one from 0 to a million")

    def _log_probs(
        self, evaluator: Evaluator, corpus: Corpus, sharpnesses: Sequence[float]
    ) -> Iterator[HostArray]:
        """[1 + sharpnesses, frames] a chunk: the network's, then the cache's. The evaluator has one lane."""
        name, examples = plain_text(evaluator, corpus, "a cache")
        states, words = np.empty(0, np.float32), np.empty(0, np.int32)
        for chunk, found in evaluator.chunks(examples):
            real, io = chunk.mask.ravel(), evaluator.network.ios[name]
            new = io.ops.read(io.input[Span(0, len(real))])[real]
            new /= np.maximum(np.linalg.norm(new, axis=1, keepdims=True), 1e-30)
            targets = chunk.streams[evaluator.graph.outputs[name].target_key].ravel()[real]
            states = np.concatenate([states.reshape(-1, new.shape[1])[-self.size :], new])
            words = np.append(words[-self.size :], targets)

            frames = np.arange(len(words), dtype=np.int32)
            ages, reach = frames[-len(new) :, None] - frames, np.minimum(chunk.position[real], self.size)
            held = (ages > 0) & (ages <= reach)
            cosines = new @ states.T
            cosines -= cosines.max(1, keepdims=True, where=held, initial=-1)
            rows = np.tile(found[name]["log_prob"][real], (1 + len(sharpnesses), 1))  # also if it is empty
            hits, filled = words == targets[:, None], reach[:, 0] > 0
            for row, sharpness in zip(rows[1:], sharpnesses, strict=True):
                votes = np.exp(sharpness * np.minimum(cosines, 0)) * held
                with np.errstate(divide="ignore"):
                    row[filled] = np.log((votes * hits).sum(1)[filled] / votes.sum(1)[filled])
            yield rows

    def fit(self, evaluator: Evaluator, corpus: Corpus) -> None:
        neural, *candidates = np.hstack(list(self._log_probs(evaluator, corpus, _SHARPNESSES)))
        weights = [best_weight(neural, cached) for cached in candidates]
        best = int(np.argmax([mix(neural, *pair).sum() for pair in zip(candidates, weights, strict=True)]))
        self.weight, self.sharpness = weights[best], float(_SHARPNESSES[best])

    def report(self, evaluator: Evaluator, corpus: Corpus) -> dict[str, Any]:
        total, tokens = 0.0, 0
        for neural, cached in self._log_probs(evaluator, corpus, [self.sharpness]):
            total, tokens = total + math.fsum(mix(neural, cached, self.weight)), tokens + len(neural)
        return {
            "cache_size": self.size,
            "cache_weight": self.weight,
            "cache_sharpness": self.sharpness,
            "log_prob_with_cache": total,
            "perplexity_with_cache": perplexity(total, tokens),
        }
