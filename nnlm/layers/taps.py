"""Delays and concatenation: what `from: [a, b@-1]` compiles to."""

from collections.abc import Sequence
from typing import ClassVar, final

from nnlm.layers.base import Layer, Reads, Sizing
from nnlm.layers.buffers import LayerIO, Span, Value


def join(io: LayerIO, sources: Sequence[Value], lags: Sequence[int], out: Value, span: Span) -> None:
    column = 0
    for source, lag in zip(sources, lags, strict=True):
        io.ops.tap(source[span.shifted(lag)], io.position(span), lag, out[span], column)
        column += source.width


def split_error(io: LayerIO, sources: Sequence[Value], lags: Sequence[int], out: Value, span: Span) -> None:
    column = 0
    for source, lag in zip(sources, lags, strict=True):
        if source.wants_error:
            io.ops.tap_backward(
                out.error(span), column, io.position(span), lag, *source.sink(span.shifted(lag))
            )
        column += source.width


@final
class Taps(Layer):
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
        column = 0
        for source, lag, key in zip(io.inputs, self.lags, self.initial, strict=True):
            if key:
                initial = io.space.constants.get(key) or io.space.streams[key][span]
                io.ops.tap_initial(initial, source.width, io.position(span), lag, io.output[span], column)
            column += source.width

    def backward(self, io: LayerIO, span: Span) -> None:
        split_error(io, io.inputs, self.lags, io.output, span)
