"""Running a model on a sequence whose frames are still arriving, for `Model.step` and for live audio."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import final

import numpy as np
from numpy.typing import DTypeLike

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.device import Array, HostArray
from nnlm.backend.ops import Ops
from nnlm.data.batching.chunker import MAX_POSITION
from nnlm.data.batching.lanes import padded_length
from nnlm.data.corpus.schema import FEATURES
from nnlm.layers.buffers import Span, Value
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters

_ROWS = 512
_SIZES = 4  # of blocks, for each doubling of their length
_FEWEST_OUTPUT_ROWS = 32  # fewer are summed in another order, so the last bits would depend on the cuts


class SequenceStream(ABC):
    """Takes inputs, and gives the outputs that `predict` would, each as soon as its lookahead is there.

    A subclass says where the network's history is kept. It runs up to `most_frames` at once.
    """

    def __init__(self, graph: Graph, output: str, real: DTypeLike, most_frames: int) -> None:
        self._graph, self._most_frames = graph, most_frames
        self._no_outputs = np.empty((0, graph.nodes[output].width), real)
        self.received = self.answered = 0  # input frames, and output frames
        self.pending: Mapping[str, HostArray] = {}  # the last inputs, which are still needed
        self.ended = False

    @abstractmethod
    def _run(self, inputs: Mapping[str, HostArray], first: int, count: int) -> HostArray:
        """Return the outputs of `count` frames from `first` on. The rest of `inputs` is their lookahead."""

    def feed(self, inputs: Mapping[str, HostArray], final: bool) -> HostArray:
        """Take equally many normalized frames of each input, and return the outputs that are now certain."""
        graph, framing = self._graph, self._graph.framing
        every, lookahead = framing.subsample, graph.lookahead
        held = {name: np.concatenate([self.pending.get(name, new[:0]), new]) for name, new in inputs.items()}
        self.received += len(next(iter(inputs.values())))
        first_held = self.received - len(next(iter(held.values())))
        # Of the network's frames, so many have their whole splice, and so many their lookahead too.
        spliced = -(-(self.received if final else self.received - framing.splice_right) // every)
        ready = max(self.answered, spliced if final else spliced - lookahead)

        outputs = [self._no_outputs]
        for first in range(self.answered, ready, self._most_frames):
            count = min(self._most_frames, ready - first)
            stop = min(spliced, first + count + lookahead)
            centres = range(first * every - first_held, stop * every - first_held, every)
            chunk = {name: graph.schema[name].spliced(values, centres) for name, values in held.items()}
            outputs.append(self._run(chunk, first, count))

        first_needed = max(0, ready * every - framing.splice_left - first_held)
        self.answered, self.ended = ready, final
        self.pending = {name: values[first_needed:].copy() for name, values in held.items()}
        return np.concatenate(outputs)


def _on_one_thread(parameters: Parameters) -> Parameters:
    """Share the parameters' memory. Further threads would spin between blocks, for longer than one takes."""
    device = parameters.ops.device
    if not isinstance(device, CpuDevice) or device.threads == 1:
        return parameters
    ops = Ops(CpuDevice(1), parameters.ops.real)
    ops.lock = parameters.ops.lock
    return parameters.shared_with(parameters.graph, ops)


@final
class LiveNetwork:
    """One lane, which any number of streams share. It holds the history of the one that ran last."""

    def __init__(self, parameters: Parameters, output: str) -> None:
        parameters = _on_one_thread(parameters)
        self.graph, self.ops, self.output = parameters.graph, parameters.ops, output
        self.most_frames = max(_ROWS - self.graph.lookahead, 4 * self.graph.lookahead)
        frames = padded_length(self.most_frames + self.graph.lookahead, _SIZES)
        self._network = network = Network(parameters, frames, 1)
        self._log_probs: Value
        self._step = network.program(network.forward, self._predict, network.carry)
        self._holder: LiveStream | None = None
        self._buffers = cache(self._input_buffers)  # in small blocks, slicing costs as much as the network

    def _input_buffers(self, length: int) -> tuple[Span, Array, Array]:
        span, space = Span(0, length), self._network.space
        return span, space.position[span], space.streams[FEATURES][span]

    def _predict(self) -> None:
        span = Span(0, max(self._network.span.stop, _FEWEST_OUTPUT_ROWS))
        self._log_probs = self.graph.outputs[self.output].predict(self._network.ios[self.output], span)

    def run(self, stream: "LiveStream", inputs: HostArray, first: int, count: int) -> HostArray:
        if self._holder is not stream:
            self._hand_over(stream)
        real, length = len(inputs), padded_length(len(inputs), _SIZES)
        positions = np.minimum(np.arange(first, first + length), MAX_POSITION)
        if length > real:
            positions[real:] = -1
            inputs = np.concatenate([inputs, np.zeros((length - real, inputs.shape[1]), inputs.dtype)])
        self._network.span, position, features = self._buffers(length)
        self.ops.write(position, positions)
        self.ops.write(features, inputs)
        self.ops.write(self._network.space.advance, count)
        self._step()
        return self.ops.read(self._log_probs[Span(0, count)])

    def _hand_over(self, stream: "LiveStream") -> None:
        """A new stream needs no history: its positions say that it has none."""
        leaving, self._holder = self._holder, None
        if leaving and not leaving.ended:
            leaving.history = self._network.read_state()
        if stream.history:
            self._network.write_state(stream.history)
        self._holder = stream


@final
class LiveStream(SequenceStream):
    """A sequence of features that never forks, so its history simply stays in the network's buffers.

    That spares each block the tree's copying of the history, which would double a small block's time.
    """

    def __init__(self, network: LiveNetwork) -> None:
        super().__init__(network.graph, network.output, network.ops.real, network.most_frames)
        self._network = network
        self.history: dict[str, HostArray] = {}  # while another stream has the network

    def _run(self, inputs: Mapping[str, HostArray], first: int, count: int) -> HostArray:
        with self._network.ops.lock:
            return self._network.run(self, inputs[FEATURES], first, count)
