"""Running a model on samples as they arrive, in one replay a block."""

from collections.abc import Callable
from functools import cache, partial
from typing import final

import numpy as np

from nnlm.backend.codes import Arrival
from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.device import Array, HostArray, Program
from nnlm.backend.ops import Ops
from nnlm.backend.recorder import Port
from nnlm.data.batching.chunker import MAX_POSITION
from nnlm.data.batching.lanes import padded_length
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.frontend import NO_SAMPLES, Featurizer, Filterbank, Floats
from nnlm.layers.buffers import Span, Value
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters

_FEATURES_AT_ONCE = 512  # frames
_SIZES = 4  # of replays, for each doubling of their frames
_OUTPUTS_AT_ONCE = 16  # more would be summed in another order, so the last bits would depend on the cuts


def _on_one_thread(parameters: Parameters) -> Parameters:
    """Share the parameters' memory. Further threads would spin between blocks, for longer than one takes."""
    device = parameters.ops.device
    if not isinstance(device, CpuDevice) or device.threads == 1:
        return parameters
    ops = Ops(CpuDevice(1), parameters.ops.real)
    ops.lock = parameters.ops.lock
    return parameters.shared_with(parameters.graph, ops)


@final
class _Features:
    """The first part of a replay: it adds a block's frames to the `kept` ones that splicing still needs."""

    def __init__(self, ops: Ops, bank: Featurizer, kept: int, count: Array) -> None:
        self._ops, self._kept, self._count = ops, kept, count
        self.frames = ops.zeros(kept + _FEATURES_AT_ONCE, bank.width)
        self.compute: Callable[[], None] = lambda: None
        arriving = self.frames[kept:]  # an encoder has run on the host
        if isinstance(bank, Filterbank):
            arriving = ops.zeros(bank.samples_of(_FEATURES_AT_ONCE))
            tables = [ops.array(each, np.int32 if each.dtype.kind == "i" else None) for each in bank.tables]
            arrays = [*tables, ops.zeros(_FEATURES_AT_ONCE, 2 * bank.fft_size), self.frames[kept:]]
            emphasis = bank.frontend.preemphasis
            self.compute = partial(ops.filterbank, arriving, count, bank.shift, emphasis, *arrays)
        self.arriving = Port(ops, arriving)

    def carry(self) -> None:
        if self._kept:
            self._ops.carry(self.frames, self._kept, self._count)


@final
class LiveNetwork:
    """One lane, which any number of streams share. It holds the history of the one that ran last.

    A replay makes a block's features, splices them, and takes the frames that this completes through a
    staggered network. So its outputs are those of the frames `delay` earlier.
    """

    def __init__(self, parameters: Parameters, output: str, featurizer: Featurizer) -> None:
        parameters = _on_one_thread(parameters)
        ops, graph, spec = parameters.ops, parameters.graph, parameters.graph.framing
        self._ops, self._output, self.featurizer, self.spec = ops, output, featurizer, spec
        self.delay, self.kept = graph.lookaheads[output], spec.splice_left + spec.splice_right
        in_a_block, at_the_end = _FEATURES_AT_ONCE // spec.subsample + 1, self.delay + spec.splice_right
        frames = padded_length(max(in_a_block, at_the_end), _SIZES)
        ahead = max(node.layer.future() for node in graph.nodes.values())
        self._network = Network(parameters, frames + ahead, 1, staggered=True)

        arrival = ops.zeros(len(Arrival), dtype=np.int32)
        self._arrival = Port(ops, arrival)
        self._network.space.advance = arrival[Arrival.ADVANCE :][:1]
        self._features = _Features(ops, featurizer, self.kept, arrival[Arrival.FEATURES :][:1])
        shift = ops.array(np.zeros(spec.width) if spec.shift is None else spec.shift, np.float64)
        scale = ops.array(np.ones(spec.width) if spec.scale is None else spec.scale, np.float64)
        self._splice = partial(ops.splice, self._features.frames, shift, scale, arrival, spec.subsample)

        self._predictions: Value
        recorded = cache(self._record)
        self._program = cache(lambda count: recorded(padded_length(count, _SIZES)))
        self._program(1)
        self._outputs = Port(ops, self._predictions[Span(0, frames)])
        self.no_outputs = self._outputs.read(slice(0, 0))
        self._holder: LiveStream | None = None

    def _record(self, frames: int) -> Program:
        passes = [partial(self._pass, Span(0, frames))] if frames else []
        return self._ops.record(self._features.compute, *passes, self._features.carry)

    def _pass(self, span: Span) -> None:
        network, position = self._network, self._network.space.position
        network.span = span
        self._splice(network.space.streams[FEATURES][span], position[span.with_history(position.history)])
        network.forward()
        layer, io = network.graph.outputs[self._output], network.ios[self._output]
        for first in range(0, span.stop, _OUTPUTS_AT_ONCE):
            stop = min(span.stop, first + _OUTPUTS_AT_ONCE)
            self._predictions = layer.predict(io, Span(first, stop + io.frames_ahead))
        network.carry()

    def run(self, stream: "LiveStream", block: Floats, arrival: tuple[int, ...], rows: slice) -> HostArray:
        """Replay for one block, and return these rows of its outputs. They end where it advances to."""
        with self._ops.lock:
            if self._holder is not stream:
                self._hand_over(stream)
            self._features.arriving.write(block)
            self._arrival.write(arrival)
            self._program(rows.stop)()
            return self._outputs.read(rows)

    def _hand_over(self, stream: "LiveStream") -> None:
        """A new stream needs no history: its positions say that it has none."""
        leaving, kept = self._holder, self._features.frames[: self.kept]
        if leaving and not leaving.ended:
            leaving.history = self._ops.read(kept), self._network.read_state()
        self._holder = None  # just here, so that Ctrl-C at any point loses neither stream's history
        if stream.history:
            self._ops.write(kept, stream.history[0])
            self._network.write_state(stream.history[1])
        self._holder = stream


@final
class LiveStream:
    """One recording. It gives the outputs that `predict` would, each as soon as its lookahead is there."""

    def __init__(self, network: LiveNetwork) -> None:
        self._network, bank = network, network.featurizer
        self._encode = None if isinstance(bank, Filterbank) else bank.continuing()
        self.received = self._spliced = 0  # frames of features, and of the network
        self.ended = False
        self.history: tuple[HostArray, dict[str, HostArray]] | None = None  # while another has the network

    def feed(self, samples: Floats) -> HostArray:
        """Take the samples of the next frames, as a `SampleStream` gives them."""
        bank = self._network.featurizer
        count = bank.whole_frames(len(samples))
        if not count:
            return self._network.no_outputs
        if count <= _FEATURES_AT_ONCE:
            return self._run(samples, count, False)
        starts = range(0, count * bank.shift, _FEATURES_AT_ONCE * bank.shift)
        most = bank.samples_of(_FEATURES_AT_ONCE)
        return np.concatenate([self.feed(samples[start : start + most]) for start in starts])

    def finish(self) -> HostArray:
        """Return the outputs that waited for later frames."""
        outputs, self.ended = self._run(NO_SAMPLES, 0, True), True
        return outputs

    def _run(self, samples: Floats, count: int, last: bool) -> HostArray:
        network, before, first = self._network, self.received, self._spliced
        spec, kept, delay = network.spec, network.kept, network.delay
        with_neighbours = before + count - (0 if last else spec.splice_right)
        frames = -(-with_neighbours // spec.subsample) - first if with_neighbours > 0 else 0
        advance = frames + delay if last else frames  # holes push the last frames through the layers
        row = kept + first * spec.subsample - spec.splice_left - before
        oldest = kept - before if before < kept else 0
        position = first if first < MAX_POSITION else MAX_POSITION  # `min` and `max` would add a twentieth
        arrival = count, advance, frames, position, row, oldest, kept + count - 1  # in `Arrival`'s order
        before_the_start = min(advance, delay - first) if first < delay else 0
        block = self._encode(samples) if self._encode else samples
        outputs = network.run(self, block, arrival, slice(before_the_start, advance))
        self.received, self._spliced = before + count, first + frames
        return outputs
