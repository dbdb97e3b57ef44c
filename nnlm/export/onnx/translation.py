"""From a network to ONNX nodes: first its inputs, and then each stage in the forms of its layers."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES, TOKENS, StreamSpec
from nnlm.errors import InputError
from nnlm.export.onnx.scopes import Main, Scan, TensorShape
from nnlm.layers.buffers import OnnxIO, Operand
from nnlm.network.graph import Graph
from nnlm.network.nodes import Stage, blame


@final
class Signal(NamedTuple):
    name: str
    width: int
    delay: int = 0


@final
class Interface:
    """What a caller must know to feed a graph's ONNX form."""

    def __init__(self, graph: Graph) -> None:
        inputs = sorted(graph.needs.inputs, key=lambda name: (name != FEATURES, name != TOKENS))
        self.streams = {name: graph.schema[name] for name in inputs + graph.taught}
        self.initial = {each.name: each.units for each in graph.needs.initial.values()}
        self.inputs = [*self.streams, *self.initial]
        self.streaming = graph.latency is not None
        self.subsample = graph.framing.subsample
        self.delay = (graph.latency or 0) // self.subsample  # how many rows late the outputs are
        if graph.latency != 0 and not inputs:
            raise InputError("a model that looks ahead needs an input that marks the end; use safetensors")
        for name in self.initial.keys() & self.streams.keys():
            raise InputError(f"in ONNX, '{name}' cannot be both an input and an initial state; copy it")
        self.marker = inputs[0] if graph.latency != 0 or FEATURES in inputs else None  # it shows the end
        first, *further = graph.outputs
        self.outputs = {"outputs" if graph.outputs[first].readable else "log_probs": first}
        for name in self.outputs.keys() & further:
            raise InputError(f"in ONNX, the first output is called '{name}'; rename the layer of that name")
        self.outputs |= {name: name for name in further}

    def declare(self, main: Main) -> dict[str, str]:
        for name, spec in self.streams.items():
            shape: TensorShape = ["batch", "time"] if spec.symbolic else ["batch", "time", spec.width]
            main.input(name, shape, spec.symbolic)
        for name, spec in self.initial.items():
            main.input(name, ["batch", f"{name}_frames", spec.width])
        return {name: name for name in self.inputs}


def normalized(main: Main, x: str, spec: StreamSpec) -> str:
    if spec.shift is None or spec.scale is None:
        return x
    rounded = spec.shift.astype(np.float32)
    scaled = main.op("Mul", main.op("Sub", x, rounded), 1 / spec.scale)
    return main.op("Add", scaled, (rounded - spec.shift) / spec.scale)  # matters if shift dwarfs scale


@final
class Streams:
    """The inputs, normalized, spliced and subsampled, with the clock that tells frames from padding.

    `given` has each stream's tensor, batch first. A signal of symbols is int64 [time, batch, 1].
    """

    def __init__(self, main: Main, graph: Graph, interface: Interface, given: Mapping[str, str]) -> None:
        self._main, self._interface, self.schema = main, interface, graph.schema
        self.streaming = interface.streaming  # false for a bidirectional model, which takes whole utterances
        columns = {
            name: main.op("Unsqueeze", given[name], [2]) if spec.symbolic else given[name]
            for name, spec in interface.streams.items()
        }
        first = interface.marker or next(iter(columns))
        column = main.cut(columns[first], 0, 1, axis=2)
        missing = main.op("Less", column, 0) if graph.schema[first].symbolic else main.op("IsNaN", column)
        self._given = main.real(main.op("Not", missing))  # [batch, time, 1], before subsampling
        if not interface.marker:
            self._given = main.op("Max", self._given, 1.0)
        self.signals = {name: self._signal(columns[name], spec) for name, spec in interface.streams.items()}
        self.initial: dict[str, Operand] = {  # [batch or 1, frames, width]
            key: normalized(main, given[each.name], each.units) for key, each in graph.needs.initial.items()
        }
        for key, frames in graph.initial_states.items():
            name = key.removesuffix(":initial")
            self.initial[key] = frames.reshape(1, -1, (graph.nodes.get(name) or graph.schema[name]).width)
        self._delayed: dict[tuple[Signal, int], str] = {}

    def _signal(self, x: str, spec: StreamSpec) -> Signal:
        main, every, x = self._main, self._interface.subsample, normalized(self._main, x, spec)
        if self._interface.marker and not spec.symbolic:
            # NaN would stay in a cell's state, and spoil the range that a quantizer takes of a whole chunk.
            x = main.op("Where", main.op("Greater", self._given, 0.0), x, 0.0)
        if spec.input_width > spec.width:
            return self._spliced(x, spec)
        return Signal(main.swapped(main.cut(x, 0, step=every, axis=1) if every > 1 else x), spec.width)

    def _spliced(self, x: str, spec: StreamSpec) -> Signal:
        main, every, left, right = self._main, self._interface.subsample, spec.splice_left, spec.splice_right
        delay, flagged = right // every, main.swapped(main.joined([x, self._given]))
        ahead = delay * every + every - 1  # rows of the window after the last centre
        if self.streaming:
            window = main.window(flagged, spec.width + 1, left + delay * every)
        else:
            window, delay = main.op("Pad", flagged, [left, 0, 0, ahead, 0, 0]), 0
        values, flags = main.ops("Split", 2, window, [spec.width, 1], axis=2)
        exists = main.op("Greater", flags, 0.0)
        frames = {0: main.cut(values, left, -ahead, every)}
        for offset in sorted(spec.splice_offsets, key=abs)[1:]:  # outward, so that the edges repeat
            there, frame = (main.cut(each, left + offset, offset - ahead, every) for each in (exists, values))
            frames[offset] = main.op("Where", there, frame, frames[offset - 1 if offset > 0 else offset + 1])
        return Signal(main.joined([frames[offset] for offset in sorted(frames)]), spec.input_width, delay)

    @cached_property
    def _present(self) -> str:
        """1 for each of the network's frames, and 0 past the end."""
        main, given, every = self._main, self._given, self._interface.subsample
        if every > 1 and self.streaming:  # the label is in the runtime's error message
            groups = main.op("Reshape", given, [0, -1, every], label=f"give a multiple of {every} frames")
            return main.swapped(main.cut(groups, 0, 1, axis=2))
        return main.swapped(main.cut(given, 0, step=every, axis=1))

    @cached_property
    def _ages(self) -> str:
        """The count is a float like all state. It stops growing at some point, which does no harm."""
        main = self._main
        before = main.state(1, 1)
        counts = main.op("Add", before, main.op("CumSum", self._present, 0))
        main.keep(before, main.cut(counts, -1))
        return main.window(main.op("Mul", counts, self._present), 1, self._interface.delay)

    def age(self, delay: int) -> str:
        """Number the rows of a signal this late: 1 at the first frame, 2 at the next, and 0 outside them."""
        return self._main.cut(self._ages, self._interface.delay - delay, -delay)

    def is_frame(self, delay: int) -> str:
        return self._main.op("Greater", self.age(delay) if delay else self._present, 0.0)

    def lengths(self) -> str:
        return self._main.integer(self._main.op("ReduceSum", self._present, [0, 2], keepdims=0))

    def aligned(self, signal: Signal, delay: int) -> str:
        """Hold a signal back until it is this late."""
        if not (frames := delay - signal.delay):
            return signal.name
        if (signal, delay) not in self._delayed:
            window = self._main.window(signal.name, signal.width, frames)
            self._delayed[signal, delay] = self._main.cut(window, 0, -frames)
        return self._delayed[signal, delay]


@final
class Translation:
    """Adds a whole network to `main`. `given` is as for Streams."""

    def __init__(
        self, main: Main, graph: Graph, parameters: Mapping[str, HostArray], given: Mapping[str, str]
    ) -> None:
        self._main, self._graph, self._parameters = main, graph, parameters
        self._interface = Interface(graph)
        self._streams = Streams(main, graph, self._interface, given)
        self._signals: dict[str, Signal] = {}
        for stage in graph.stages:
            self._add_stage(stage)

    def output(self, name: str, no_frame: Operand = np.nan) -> str:
        """Return an output, batch first and in the user's units. `no_frame` fills the rows past its ends."""
        main, delay = self._main, self._interface.delay
        spec = self._graph.target(name)
        x = self._streams.aligned(self._signals[name], delay)
        if spec.shift is not None and spec.scale is not None:
            x = main.op("Add", main.op("Mul", x, spec.scale.astype(float)), spec.shift.astype(float))
        if self._interface.marker:
            x = main.op("Where", self._streams.is_frame(delay), x, no_frame)
        return main.swapped(x)

    def _add_stage(self, stage: Stage) -> None:
        nodes, names, streams = stage.nodes, [node.name for node in stage.nodes], self._streams
        outside = {
            (s.name, s.stream): (streams.signals if s.stream else self._signals)[s.name]
            for node in nodes
            for s in node.sources
            if s.stream or s.name not in names
        }
        delay = max((signal.delay for signal in outside.values()), default=0)
        scope = Scan(self._main) if stage.loop or nodes[0].layer.onnx_needs_scan(delay) else self._main
        values = {key: scope.bring(streams.aligned(s, delay), s.width) for key, s in outside.items()}
        if isinstance(scope, Scan) and not outside:
            scope.bring(streams.age(0), 1)  # something must tell it the number of frames

        lagged = sorted((s for node in nodes for s in node.sources if s.lag), key=lambda s: s.lag)
        reach = {s.name: s.lag for s in lagged}  # the longest lag of each
        # A loop's own signals are read from their delay lines before this frame's values exist.
        lines = {
            name: scope.state(frames, self._graph.nodes[name].width)
            if name in names
            else scope.cut(scope.window(values[name, False], self._graph.nodes[name].width, frames), 0, -1)
            for name, frames in reach.items()
        }
        for node in nodes:
            inputs = [
                scope.cut(lines[s.name], reach[s.name] - s.lag, 1 - s.lag)
                if s.lag
                else values[s.name, s.stream]
                for s in node.sources
            ]
            weights = {role: self._parameters[name] for role, name in node.parameters.items()}
            io = OnnxIO(scope, streams, inputs, node.width, weights, delay)
            with blame(node):
                values[node.name, False] = node.layer.onnx(io)
        for name in (name for name in names if name in lines):
            scope.keep(lines[name], scope.cut(scope.joined([lines[name], values[name, False]], axis=0), 1))

        results = [values[node.name, False] for node in nodes]
        if isinstance(scope, Scan):
            results = scope.finish([(x, node.width) for x, node in zip(results, nodes, strict=True)])
        for x, node in zip(results, nodes, strict=True):
            self._signals[node.name] = Signal(x, node.width, delay + node.layer.future() * streams.streaming)
