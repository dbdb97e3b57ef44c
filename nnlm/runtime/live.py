"""Running a model on features as they arrive. Nothing forks, so the history simply stays in the buffers."""

import copy
from functools import cache
from typing import final

import numpy as np

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.device import Array, HostArray
from nnlm.backend.ops import Ops
from nnlm.data.batching.chunker import MAX_POSITION
from nnlm.data.corpus.schema import FEATURES
from nnlm.layers.buffers import Span, Value
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters

_ROWS = 512
_FEWEST_OUTPUT_ROWS = 32  # fewer are summed in another order, so the last bits would depend on the cuts


def frames_ready(graph: Graph, received: int, final: bool) -> tuple[int, int]:
    """After so many input frames: how many of the network's have their splice, and their lookahead too."""
    centres = received if final else received - graph.framing.splice_right
    complete = max(0, -(-centres // graph.framing.subsample))
    return complete, complete if final else max(0, complete - graph.lookahead)


def _padded(frames: int) -> int:
    """Four lengths for each doubling, since each length is a program to record."""
    unit = 1 << max(0, frames.bit_length() - 3)
    return -(-frames // unit) * unit


def _on_one_thread(parameters: Parameters) -> Parameters:
    """The same memory. Further threads would spin between blocks, for far longer than a block takes."""
    device = parameters.ops.device
    if not isinstance(device, CpuDevice) or device.threads == 1:
        return parameters
    alone = copy.copy(parameters)
    alone.ops = Ops(CpuDevice(1), parameters.ops.real)
    alone.ops.lock = parameters.ops.lock
    return alone


@final
class LiveNetwork:
    """One lane, which any number of sequences share. It holds the history of the one that ran last."""

    def __init__(self, parameters: Parameters, output: str) -> None:
        parameters = _on_one_thread(parameters)
        self.graph, self.ops, self.output = parameters.graph, parameters.ops, output
        self.most_frames = max(_ROWS - self.graph.lookahead, 4 * self.graph.lookahead)
        self._network = network = Network(parameters, _padded(self.most_frames + self.graph.lookahead), 1)
        self._log_probs: Value
        self._step = network.program(network.forward, self._predict, network.carry)
        self._holder: LiveSequence | None = None
        self._buffers = cache(self._input_buffers)  # in small blocks, slicing costs as much as the network

    def _input_buffers(self, length: int) -> tuple[Span, Array, Array]:
        span, space = Span(0, length), self._network.space
        return span, space.position[span], space.streams[FEATURES][span]

    def _predict(self) -> None:
        span = Span(0, max(self._network.span.stop, _FEWEST_OUTPUT_ROWS))
        self._log_probs = self.graph.outputs[self.output].predict(self._network.ios[self.output], span)

    def run(self, sequence: "LiveSequence", inputs: HostArray, first: int, count: int) -> HostArray:
        """The outputs of `count` frames from `first` on. The rest of `inputs` is their lookahead."""
        if self._holder is not sequence:
            self._hand_over(sequence)
        real, length = len(inputs), _padded(len(inputs))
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

    def _hand_over(self, sequence: "LiveSequence") -> None:
        """A new sequence needs no history: its positions say that it has none."""
        leaving, self._holder = self._holder, None
        if leaving and not leaving.ended:
            leaving.history = self._network.read_state()
        if sequence.history:
            self._network.write_state(sequence.history)
        self._holder = sequence


@final
class LiveSequence:
    """Takes features, and gives the outputs that `predict` would, each as soon as its lookahead is there."""

    def __init__(self, network: LiveNetwork) -> None:
        self._network, self._spec = network, network.graph.framing
        self._held = np.empty((0, self._spec.width), np.float32)  # the last inputs, which are still needed
        self.received = self._answered = 0
        self.history: dict[str, HostArray] = {}  # while another sequence has the network
        self.ended = False

    def feed(self, features: HostArray, final: bool = False) -> HostArray:
        network, graph, spec = self._network, self._network.graph, self._spec
        held = np.concatenate([self._held, spec.normalized(features)])
        self.received += len(features)
        first_held = self.received - len(held)
        complete, answered = frames_ready(graph, self.received, final)

        found = [np.empty((0, graph.nodes[network.output].width), network.ops.real)]
        for first in range(self._answered, answered, network.most_frames):
            count = min(network.most_frames, answered - first)
            stop = min(complete, first + count + graph.lookahead)
            inputs = self._inputs(held, first_held, first, stop)
            with network.ops.lock:
                found.append(network.run(self, inputs, first, count))

        self._held = held[max(0, answered * spec.subsample - spec.splice_left - first_held) :].copy()
        self._answered, self.ended = answered, final
        return np.concatenate(found)

    def _inputs(self, held: HostArray, first_held: int, first: int, stop: int) -> HostArray:
        """The network's frames from `first` to just before `stop`."""
        spec, every = self._spec, self._spec.subsample
        if spec.input_width == spec.width:  # a slice is far cheaper, which tells in small blocks
            return held[first * every - first_held : stop * every - first_held : every]
        spliced = held[spec.spliced_frames(np.arange(first, stop) * every, self.received) - first_held]
        return np.reshape(spliced, (stop - first, -1))
