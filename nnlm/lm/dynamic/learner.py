"""A copy of a language model that gives exact log-probabilities and their gradient in one pass."""

from collections.abc import Callable
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters


def learning_copy(trained: Parameters, output: str) -> Parameters:
    """New weights, for a model without dropout whose only loss is the cross-entropy of `output`.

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
