"""The layers that no config names: delays and concatenation, time reversal, and fed-back targets."""

from collections.abc import Sequence
from typing import ClassVar, final

import numpy as np

from nnlm.backend.device import Array
from nnlm.layers.base import UNBOUNDED, Layer, Reads, Sizing
from nnlm.layers.buffers import LayerIO, OnnxIO, Operand, Span, Value, side_by_side


def join(io: LayerIO, sources: Sequence[Value], lags: Sequence[int], out: Value, span: Span) -> None:
    for (source, columns), lag in zip(side_by_side(sources), lags, strict=True):
        io.ops.tap(source[span.shifted(lag)], io.position(span), lag, out[span], columns.start)


def split_error(io: LayerIO, sources: Sequence[Value], lags: Sequence[int], out: Value, span: Span) -> None:
    for (source, columns), lag in zip(side_by_side(sources), lags, strict=True):
        if source.wants_error:
            sink = source.sink(span.shifted(lag))
            io.ops.tap_backward(out.error(span), columns.start, io.position(span), lag, *sink)


@final
class Taps(Layer):
    """Delays its sources and concatenates them. `from: [a, b@-1]` compiles to this."""

    reads: ClassVar[Reads] = Reads.APART
    type: str = "taps"
    lags: list[int]
    initial: list[str | None]  # where each source's initial state is: among the constants, or the streams

    def width(self, sizing: Sizing) -> int:
        return sum(sizing.inputs) if all(sizing.inputs) else 0

    def input_lags(self, source: int) -> Sequence[int]:
        return [self.lags[source]]

    def forward(self, io: LayerIO, span: Span) -> None:
        join(io, io.inputs, self.lags, io.output, span)
        for (source, columns), lag, key in zip(side_by_side(io.inputs), self.lags, self.initial, strict=True):
            if key:
                initial, out = io.space.constants.get(key) or io.space.streams[key][span], io.output[span]
                io.ops.tap_initial(initial, source.width, io.position(span), lag, out, columns.start)

    def backward(self, io: LayerIO, span: Span) -> None:
        split_error(io, io.inputs, self.lags, io.output, span)

    def _initial_frames(self, io: OnnxIO, frames: Operand, lag: int) -> str:
        """What `@-lag` reads at a sequence's first frames, and zero after them."""
        op = io.op
        rows = op("Max", op("Add", op("Shape", frames, start=1, end=2), np.arange(-lag, 0)), 0)
        chosen = io.scope.real(op("Equal", io.age(), np.arange(1.0, lag + 1)))  # [time, batch, lag]
        found = op("MatMul", op("Unsqueeze", chosen, [2]), op("Gather", frames, rows, axis=1))
        return op("Squeeze", found, [2])

    def onnx(self, io: OnnxIO) -> str:
        parts = []
        for x, lag, key in zip(io.inputs, self.lags, self.initial, strict=True):
            part = io.masked(x, lag) if lag and io.delay else x
            if key:
                part = io.op("Add", part, self._initial_frames(io, io.streams.initial[key], lag))
            parts.append(part)
        return io.scope.joined(parts)


@final
class Reverse(Layer):
    """Turns round each lane's frames in the chunk, which are one whole utterance."""

    type: str = "reverse"

    def future(self) -> int:
        return UNBOUNDED

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.reverse(io.input[span], io.space.advance, io.output[span], add=False)

    def backward(self, io: LayerIO, span: Span) -> None:
        io.ops.reverse(io.output.error(span), io.space.advance, *io.input.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        return io.op("ReverseSequence", io.input, io.streams.lengths())


@final
class Teacher(Layer):
    """The true target, where it is known in a sequence's first `frames`; elsewhere the prediction."""

    type: str = "teacher"
    stream: str
    frames: int

    def _truth(self, io: LayerIO, span: Span) -> tuple[Array, Array, int]:
        return io.space.stream(self.stream, io.output.width)[span], io.position(span), self.frames

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.teach(io.input[span], *self._truth(io, span), io.output[span])

    def backward(self, io: LayerIO, span: Span) -> None:
        io.ops.teach_backward(io.output.error(span), *self._truth(io, span), *io.input.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        truth = io.scope.bring(io.streams.aligned(io.streams.signals[self.stream], io.delay), io.width)
        untaught = io.op("Or", io.op("IsNaN", truth), io.op("Greater", io.age(), float(self.frames)))
        return io.op("Where", untaught, io.input, truth)
