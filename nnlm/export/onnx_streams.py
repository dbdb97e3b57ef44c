"""An ONNX model's inputs: normalized, spliced and subsampled, with the clock that tells frames from padding.

In a stream, whatever looks ahead answers late instead. A signal's `delay` is how many rows late it is.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from nnlm.data.corpus.schema import FEATURES, TOKENS, StreamSpec
from nnlm.errors import InputError
from nnlm.export.onnx_scope import Main, Operand, Shape
from nnlm.network.graph import Graph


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
        self.streaming = graph.latency is not None
        framing = graph.framing
        self.subsample = framing.subsample
        self.delay = graph.lookahead + framing.splice_right // self.subsample if self.streaming else 0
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
            shape: Shape = ["batch", "time"] if spec.symbolic else ["batch", "time", spec.width]
            main.input(name, shape, spec.symbolic)
        for name, spec in self.initial.items():
            main.input(name, ["batch", f"{name}_frames", spec.width])
        return {name: name for name in self.streams | self.initial}


@final
class Streams:
    """`given` has each stream's tensor, batch first. A signal of symbols is int64 [time, batch, 1]."""

    def __init__(self, main: Main, graph: Graph, interface: Interface, given: Mapping[str, str]) -> None:
        self._main, self._interface, self.streaming = main, interface, interface.streaming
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
            key: self._normalized(given[each.name], each.units) for key, each in graph.needs.initial.items()
        }
        for key, frames in graph.initial_states.items():
            name = key.removesuffix(":initial")
            self.initial[key] = frames.reshape(1, -1, (graph.nodes.get(name) or graph.schema[name]).width)
        self._delayed: dict[tuple[Signal, int], str] = {}

    def _normalized(self, x: str, spec: StreamSpec) -> str:
        if spec.shift is None or spec.scale is None:
            return x
        main, rounded = self._main, spec.shift.astype(np.float32)
        scaled = main.op("Mul", main.op("Sub", x, rounded), 1 / spec.scale)
        return main.op("Add", scaled, (rounded - spec.shift) / spec.scale)  # matters if shift dwarfs scale

    def _signal(self, x: str, spec: StreamSpec) -> Signal:
        main, every, x = self._main, self._interface.subsample, self._normalized(x, spec)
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
        """For each row of a signal this late: 1 at the first frame, 2 at the next, and 0 outside them."""
        return self._main.cut(self._ages, self._interface.delay - delay, -delay)

    def is_frame(self, delay: int) -> str:
        return self._main.op("Greater", self.age(delay) if delay else self._present, 0.0)

    def lengths(self) -> str:
        return self._main.integer(self._main.op("ReduceSum", self._present, [0, 2], keepdims=0))

    def aligned(self, signal: Signal, delay: int) -> str:
        """A signal held back until it is this late."""
        if not (frames := delay - signal.delay):
            return signal.name
        if (signal, delay) not in self._delayed:
            window = self._main.window(signal.name, signal.width, frames)
            self._delayed[signal, delay] = self._main.cut(window, 0, -frames)
        return self._delayed[signal, delay]
