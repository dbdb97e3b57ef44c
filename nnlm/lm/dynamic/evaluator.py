"""Reading a text in segments: each is scored, and then learned from."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunker
from nnlm.data.batching.examples import Examples
from nnlm.errors import RunError
from nnlm.lm.dynamic.learner import Learner, learning_copy
from nnlm.lm.dynamic.settings import Dynamic
from nnlm.lm.dynamic.step_sizes import step_sizes
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import DynamicReport
from nnlm.network.parameters import Gradients, Parameters
from nnlm.progress import ProgressBar
from nnlm.runtime.sweep import Mode

_ROW = 256  # the flat vectors are updated as rows of up to so many weights
_SLAB_BYTES = 1 << 18


@final
class DynamicEvaluator:
    """Every pass starts from the trained weights, and changes only a copy of them."""

    def __init__(self, trained: Parameters, output: str, examples: Examples, mode: Mode) -> None:
        self._ops, self._output, self._examples, self._mode = trained.ops, output, examples, mode
        self._weights = learning_copy(trained, output)
        self._gradients = Gradients(self._weights, frames=1)
        self._trained = self._ops.read(self._weights.flat)
        self.step_sizes = step_sizes(self._weights, self._gradients, output)

    def log_probs(self, dynamic: Dynamic) -> Iterator[HostArray]:
        """Those of each segment's tokens, in the order of reading."""
        learner = self._learner(dynamic)
        chunker = Chunker(
            self._examples,
            lanes=1,
            frames=dynamic.segment,
            mode=self._mode,
            seed=None,
            slab_bytes=_SLAB_BYTES,
        )
        return map(learner.score_then_learn, chunker.epoch(0))

    def total(self, dynamic: Dynamic, most_tokens: float = math.inf) -> tuple[float, int]:
        """The log-probability of the text, or of its first segments, and the number of their tokens."""
        wanted, total, tokens = min(most_tokens, int(self._examples.offsets[-1])), 0.0, 0
        with ProgressBar(total=wanted, unit="token", unit_scale=True, disable=None, leave=False) as bar:
            for log_probs in islice(self.log_probs(dynamic), math.ceil(wanted / dynamic.segment)):
                total, tokens = total + float(log_probs.sum()), tokens + len(log_probs)
                bar.update(len(log_probs))
                if not math.isfinite(total):
                    return math.nan, tokens
        return total, tokens

    def report(self, dynamic: Dynamic) -> DynamicReport:
        total, tokens = self.total(dynamic)
        if math.isnan(total):
            raise RunError(f"dynamic evaluation diverged within {tokens:,} tokens; lower --dynamic-rate")
        return DynamicReport(dynamic.rate, dynamic.decay, dynamic.segment, total, perplexity(total, tokens))

    def _learner(self, dynamic: Dynamic) -> Learner:
        """weights = kept * weights + (1 - kept) * trained - rate * step sizes * gradient."""
        ops, size = self._ops, len(self._trained)
        shape = size // math.gcd(size, _ROW), math.gcd(size, _ROW)
        weights, gradient = self._weights.flat.view(*shape), self._gradients.flat.view(*shape)
        share = np.array((1 - dynamic.decay) ** dynamic.segment, ops.real)  # rounded, so the shares sum to 1
        kept = ops.array(np.full((len(weights), 1), share))
        pull = ops.array((1 - share) * self._trained).view(*shape)
        steps = ops.zeros(size)
        self._weights.write({name: -dynamic.rate * each for name, each in self.step_sizes.items()}, steps)
        ops.write(weights, self._trained)

        def update() -> None:  # these fuse into one pass through memory
            ops.weigh(weights, kept)
            ops.total(pull, None, weights, add=True)
            ops.product(steps.view(*shape), gradient, weights, add=True)
            ops.clear(gradient)

        return Learner(self._weights, self._gradients, self._output, (dynamic.segment, 1), update)
