"""How training keeps its signals so as to move few bytes: in 16 bits, and with a history that slides."""

import math
from typing import Any, final

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import Array, HostArray, unrolled
from nnlm.backend.signature import Kind, declared_arguments
from nnlm.layers.buffers import SLIDING_CHUNKS, Value
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters

# Thinner signals would save little, and some hold exact numbers, such as a bigram's codes.
LEAST_NARROW_WIDTH = 32


def narrow_signals(parameters: Parameters, gradients: Gradients) -> set[str]:
    """Name the signals to store in bfloat16: those that operations only take as `Signals`, errors included.

    To find them, it records a step on two frames of one lane, where each error has a buffer of its own.
    """
    ops = parameters.ops
    if ops.precision != "bfloat16" or ops.real != np.float32:
        return set()
    network, status = Network(parameters, 2, 1, gradients, history_errors=True), ops.zeros(len(Status))
    calls = unrolled(ops.collect(network.forward, lambda: network.tally(status), network.backward))
    if any(target.data.dtype == ops.real for target in network.space.targets.values()):
        return set()  # a regression's output could be no finer than the signals that it is made from
    exact = {
        x.owner
        for call in calls
        for parameter, x in declared_arguments(call)
        if isinstance(x, Array) and x.dtype == ops.real and parameter.kind is not Kind.SIGNALS
    }
    # What feeds back into itself may sum many small terms, which 8 bits would lose.
    stages = parameters.graph.stages
    fed_back = {node.name for nodes, loop in stages for node in nodes if loop or node.layer.own_history}
    return {
        name
        for name, value in network.space.values.items()
        if name not in fed_back
        and _is_worth_narrowing(value, ops.real)
        and not any(x is not None and x.owner in exact for x in (value.data, value.errors))
    }


def _is_worth_narrowing(value: Value, real: np.dtype[Any]) -> bool:
    """Its width must be even too, since kernels take bfloat16 in pairs."""
    width = math.prod(value.data.shape[1:])
    return value.data.dtype == real and width >= LEAST_NARROW_WIDTH and width % 2 == 0


@final
class Slider:
    """Moves a network's sliding signals on from chunk to chunk. A step must be recorded at each of `places`.

    Their history is copied to the front only when the room is used up, or after a chunk with holes.
    """

    def __init__(self, network: Network) -> None:
        self._space = space = network.space
        self._values = [value for value in space.values.values() if value.slides]
        self.places = range(0, SLIDING_CHUNKS * space.frames if self._values else 1, space.frames)
        self._moves = space.ops.zeros(space.lanes, dtype=np.int32)
        self._rewind = space.ops.record(self._carry)

    def _carry(self) -> None:
        for value in self._values:
            self._space.ops.carry(value.data, value.history, self._moves)

    def move_on(self, advance: HostArray) -> None:
        """`advance` has each lane's real frames in the chunk just done."""
        space = self._space
        if not self._values:
            return
        if space.slid != self.places[-1] and advance.min() == space.frames:
            space.slid += space.frames
        else:
            space.ops.write(self._moves, space.slid + advance)
            self._rewind()
            space.slid = 0

    def bytes_moved(self) -> int:
        """What the copying reads and writes, on average for a step."""
        return 2 * sum(value[value.past].nbytes for value in self._values) // len(self.places)
