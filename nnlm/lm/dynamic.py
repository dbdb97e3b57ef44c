"""Dynamic evaluation (Mikolov et al., 2010; Krause et al., 2018).

A language model reads a text in segments. It scores each one, and then learns from it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from numbers import Integral
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk, Chunker
from nnlm.data.batching.examples import Examples
from nnlm.data.corpus.schema import NEXT, TOKENS
from nnlm.errors import InputError, RunError, option
from nnlm.layers.softmax import distribution
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import DynamicReport
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.progress import ProgressBar
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State, step_many
from nnlm.runtime.sweep import Mode

MAX_SEGMENT = 1000
_TEXTS, _FRAMES = 32, 128  # of the sample on which usual gradients are measured
_FLOOR = 0.1  # of the root mean square, added to each weight's own
_ROW = 256  # the flat vectors are updated as rows of up to so many weights
_SLAB_BYTES = 1 << 18
FIT_TOKENS = 20_000
# Round numbers, so that the printed options give exactly the same figure.
_RATES = [0.0, *(float(f"{digits}e{power}") for power in range(-6, -1) for digits in (1, 1.5, 2, 3, 5, 7))]
_DECAYS = [0.0, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
_LEAST_GAIN = 1e-4  # in log-probability a token; less is not worth another pass


@final
@dataclass
class Dynamic:
    """The weights take a step after every `segment` tokens.

    `rate` is the step's size. `decay` is the share of the way back to the trained weights, for each token.
    """

    rate: float = 5e-5
    decay: float = 3e-4
    segment: int = 10

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise InputError(f"the dynamic rate is {self.rate}; give one from 0 to 1")
        if not 0 <= self.decay <= 1:
            raise InputError(f"the dynamic decay is {self.decay}; give one from 0 to 1")
        if not isinstance(self.segment, Integral) or not 1 <= self.segment <= MAX_SEGMENT:
            raise InputError(f"the dynamic segment is {self.segment}; give from 1 to {MAX_SEGMENT:,} tokens")


def learning_copy(trained: Parameters, output: str) -> Parameters:
    """Copy the weights into a model without dropout whose only loss is the cross-entropy of `output`.

    No table has row updates, so the gradients are laid out like the weights.
    """
    graph = trained.graph.for_inference(dense=True)  # a new one, so it can be changed
    graph.switch_off_regularizers()
    for name, layer in graph.outputs.items():
        changes = {"weight": float(name == output), "error_weights": None}
        graph.nodes[name].layer = graph.outputs[name] = layer.exact().model_copy(update=changes)
    copy = Parameters(trained.ops, graph)
    copy.write(trained.read())
    return copy


@final
class Learner:
    """Scores chunks of one shape. After each, `use_gradient` asks for operations, which must clear it."""

    def __init__(
        self,
        parameters: Parameters,
        gradients: Gradients,
        output: str,
        shape: tuple[int, int],
        use_gradient: Callable[[], None],
    ) -> None:
        self._network = network = Network(parameters, *shape, gradients, skip_frozen=True)
        self._step = network.program(network.forward, network.backward, network.carry, use_gradient)
        self._losses = network.ios[output].signal("losses")

    def score_then_learn(self, chunk: Chunk) -> HostArray:
        """The log-probability of each real frame's target, under the weights from before this chunk."""
        network = self._network
        network.load(chunk)
        self._step()
        return -network.ops.read(self._losses[network.span])[chunk.mask.ravel()].astype(np.float64)


def _own_texts(weights: Parameters) -> HostArray:
    """Sample [texts, frames + 1] symbols from the model, the same at every call."""
    runtime, random = Runtime(weights), np.random.default_rng(0)
    unigram = distribution(weights.graph.schema[TOKENS].counts)
    symbols, states = [random.choice(len(unigram), _TEXTS, p=unigram)], [State()] * _TEXTS
    for _ in range(_FRAMES):
        log_probs, states = step_many(runtime, symbols[-1], states, None, normalized=True)
        totals = np.exp(log_probs).cumsum(1)
        symbols.append((totals < random.random((_TEXTS, 1)) * totals[:, -1:]).sum(1))
    return np.array(symbols, np.int32).T.clip(max=len(unigram) - 1)


def _mean_squares(weights: Parameters, gradients: Gradients, output: str) -> dict[str, HostArray]:
    """Return the mean square of one token's gradient, for each weight."""
    ops, sums = weights.ops, weights.ops.zeros(*gradients.flat.shape)

    def add_squares() -> None:
        ops.product(gradients.flat, gradients.flat, sums, add=True)
        ops.clear(gradients.flat)

    learner = Learner(weights, gradients, output, (_FRAMES, 1), add_squares)
    position = np.arange(_FRAMES, dtype=np.int32)[:, None]
    for text in _own_texts(weights):
        streams = {TOKENS: text[:-1, None].copy(), NEXT: text[1:, None].copy()}
        learner.score_then_learn(Chunk(position, np.zeros((_FRAMES, 1), np.int64), position[-1] + 1, streams))
    return {name: each / (_TEXTS * _FRAMES) for name, each in weights.read(sums).items()}


def step_sizes(weights: Parameters, gradients: Gradients, output: str) -> dict[str, HostArray]:
    """Give each weight a step size: the smaller its usual gradient, the larger its steps.

    A checkpoint has no training text, and the text to score must not be seen ahead. So the usual gradient is
    measured on text that the model writes itself.
    """
    graph, sizes = weights.graph, {}
    unigram = distribution(graph.schema[TOKENS].counts)
    for name, squares in _mean_squares(weights, gradients, output).items():
        if graph.parameters[name].by_symbol and len(squares) == len(unigram):
            squares = unigram[:, None] * squares.sum(0)  # the sample lacks most words, and the counts do not
        usual = np.sqrt(squares) + _FLOOR * np.sqrt(squares.mean())
        own = graph.owners[name].layer.overrides()
        scale = 0 if own.get("frozen") else own.get("learning_rate_scale", 1)
        sizes[name] = np.divide(scale, usual, out=np.zeros_like(usual), where=usual > 0)
    return sizes


def _climb(ladder: list[float], start: float, score: Callable[[float], float]) -> float:
    """Move a rung at a time for as long as the score rises. From a start without a score, move down."""
    at = ladder.index(start)
    while at and score(ladder[at]) == -math.inf:
        at -= 1
    for direction in (1, -1):
        first = at
        while 0 <= at + direction < len(ladder):
            if score(ladder[at + direction]) <= score(ladder[at]) + _LEAST_GAIN:
                break
            at += direction
        if at != first:
            break
    return ladder[at]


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
        """Yield the log-probabilities of each segment's tokens, in the order of reading."""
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
            raise RunError(
                f"dynamic evaluation diverged within {tokens:,} tokens; lower {option('dynamic_rate')}"
            )
        return DynamicReport(dynamic.rate, dynamic.decay, dynamic.segment, total, perplexity(total, tokens))

    def fit(self, dynamic: Dynamic) -> None:
        """From the defaults, improve the rate and the decay in turns. Each trial is a pass over the text."""

        @cache
        def score(rate: float, decay: float) -> float:
            total, tokens = self.total(replace(dynamic, rate=rate, decay=decay), FIT_TOKENS)
            return total / tokens if math.isfinite(total) else -math.inf

        def improved(rate: float, decay: float) -> tuple[float, float]:
            rate = _climb(_RATES, rate, lambda each: score(each, decay))
            return rate, _climb(_DECAYS, decay, lambda each: score(rate, each))

        best = Dynamic.rate, Dynamic.decay
        while (better := improved(*best)) != best:
            best = better
        dynamic.rate, dynamic.decay = best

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
