"""A step size for each weight: the smaller its usual gradient, the larger its steps.

A checkpoint has no training text, and the text to score must not be seen ahead. So the usual gradient is
measured on text that the model writes itself.
"""

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk
from nnlm.data.corpus.schema import NEXT, TOKENS
from nnlm.layers.softmax import distribution
from nnlm.lm.dynamic.learner import Learner
from nnlm.network.parameters import Gradients, Parameters
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State, step_many

_TEXTS, _FRAMES = 32, 128
_FLOOR = 0.1  # of the root mean square, added to each weight's own


def _own_texts(weights: Parameters) -> HostArray:
    """[texts, frames + 1] symbols, the same at every call."""
    runtime, random = Runtime(weights), np.random.default_rng(0)
    unigram = distribution(weights.graph.schema[TOKENS].counts)
    symbols, states = [random.choice(len(unigram), _TEXTS, p=unigram)], [State()] * _TEXTS
    for _ in range(_FRAMES):
        log_probs, states = step_many(runtime, symbols[-1], states, None, normalized=True)
        totals = np.exp(log_probs).cumsum(1)
        symbols.append((totals < random.random((_TEXTS, 1)) * totals[:, -1:]).sum(1))
    return np.array(symbols, np.int32).T.clip(max=len(unigram) - 1)


def _mean_squares(weights: Parameters, gradients: Gradients, output: str) -> dict[str, HostArray]:
    """Of one token's gradient."""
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
