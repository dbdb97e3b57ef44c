"""Word vectors."""

from typing import ClassVar, Literal, final

from nnlm.layers.base import Layer, ParameterSpec, Reads, RowUse, Sizing, SymbolRows, TableUpdate, normal
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, Value
from nnlm.layers.implied import join, split_error
from nnlm.settings import Count, NonNegative, Positive


@final
class Embedding(Layer):
    """The vectors of the last `context` symbols, oldest first. table: [symbols, size]."""

    reads: ClassVar[Reads] = Reads.SYMBOLS
    type: Literal["embedding"] = "embedding"
    size: Count
    context: Count = 1
    scale: Positive = 1.0
    init_std: NonNegative = 0.1
    update: TableUpdate = "rows"

    def width(self, sizing: Sizing) -> int:
        return self.size * self.context

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        rows = RowUse(a_frame=1) if self.update == "rows" else None
        shape, initial = (sizing.inputs[0], self.size), normal(self.init_std)
        return {"table": ParameterSpec(shape, initial, rows=rows, embeds=True, by_symbol=SymbolRows.VECTORS)}

    def _vectors(self, io: LayerIO) -> Value:
        if self.context == 1:
            return io.output
        return io.signal("vectors", self.size, history=self.context - 1, error=True)

    def _taps(self, io: LayerIO) -> tuple[list[Value], range]:
        return [self._vectors(io)] * self.context, range(self.context - 1, -1, -1)

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.gather_rows(io.weights("table"), io.input[span], self.scale, self._vectors(io)[span])
        if self.context > 1:
            join(io, *self._taps(io), io.output, span)

    def backward(self, io: LayerIO, span: Span) -> None:
        if self.context > 1:
            split_error(io, *self._taps(io), io.output, span)

    def gradients(self, io: LayerIO, span: Span) -> None:
        io.parameters["table"].add_rows(io.ops, io.input[span], self._vectors(io).error(span), self.scale)

    def onnx(self, io: OnnxIO) -> str:
        scope, earlier = io.scope, self.context - 1
        rows = io.op("Gather", io.weights["table"], io.op("Squeeze", io.input, [2]))
        vectors = io.op("Where", io.op("Less", io.input, 0), 0.0, io.op("Mul", rows, float(self.scale)))
        window = scope.window(vectors, self.size, earlier)
        return scope.joined([scope.cut(window, slot, slot - earlier) for slot in range(self.context)])
