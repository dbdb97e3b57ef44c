"""Vectors of words, and of pairs of words."""

import zlib
from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import TOKENS, Schema
from nnlm.layers.base import (
    Layer,
    ParameterSpec,
    Reads,
    RowUse,
    Sizing,
    SymbolRows,
    TableUpdate,
    constant,
    normal,
)
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, Value
from nnlm.layers.implied import join, split_error
from nnlm.settings import Count, NonNegative, Positive

_CODES = 16_777_213  # a prime just under 2^24, up to which float32 holds whole numbers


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


def _word_codes(schema: Schema) -> HostArray:
    """[symbols, 1], from 1 up. They go by the spelling, so a pair keeps its row if the vocabulary changes."""
    words = schema[TOKENS].symbols
    return np.array([[1 + zlib.crc32(word.encode(errors="surrogatepass")) % _CODES] for word in words], float)


@final
class Bigram(Layer):
    """A vector for the last two tokens together. Pairs share the rows by a hash. table: [buckets, size]."""

    reads: ClassVar[Reads] = Reads.SYMBOLS
    type: Literal["bigram"] = "bigram"
    size: Count
    buckets: Count
    scale: Positive = 1.0

    def width(self, sizing: Sizing) -> int:
        if TOKENS not in sizing.schema or sizing.inputs[0] != sizing.schema[TOKENS].width:
            raise ValueError(f"'bigram' reads the stream '{TOKENS}'; set from: {TOKENS}")
        return self.size

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        return {"table": ParameterSpec((self.buckets, self.size), constant(0), rows=RowUse(a_frame=1))}

    def _rows(self, io: LayerIO, span: Span) -> Array:
        return io.signal("rows", dtype=np.int32)[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        # The token before is carried as a signal, whose history is zero after a reset.
        codes, pairs = io.signal("codes", 1, history=1), io.signal("pairs", 2)
        by_word = io.array("codes", lambda: io.ops.array(_word_codes(io.space.schema)))
        io.ops.gather_rows(by_word, io.input[span], 1.0, codes[span])
        join(io, [codes, codes], [1, 0], pairs, span)
        io.ops.hash_pairs(pairs[span], _CODES, self.buckets, self._rows(io, span))
        io.ops.gather_rows(io.weights("table"), self._rows(io, span), self.scale, io.output[span])

    def backward(self, io: LayerIO, span: Span) -> None:
        """Ids have no error."""

    def gradients(self, io: LayerIO, span: Span) -> None:
        io.parameters["table"].add_rows(io.ops, self._rows(io, span), io.output.error(span), self.scale)

    def onnx(self, io: OnnxIO) -> str:
        op, scope, is_hole = io.op, io.scope, io.op("Less", io.input, 0)
        codes = op("Gather", _word_codes(io.streams.schema), op("Squeeze", io.input, [2]))
        window = scope.integer(scope.window(op("Where", is_hole, 0.0, codes), 1, 1))
        pairs = op("Add", op("Mul", scope.cut(window, 0, -1), _CODES), scope.cut(window, 1, 0))
        rows = op("Gather", io.weights["table"], op("Squeeze", op("Mod", pairs, self.buckets), [2]))
        return op("Where", is_hole, 0.0, op("Mul", rows, float(self.scale)))
