"""Self-attention over a window of frames, and the pointer that is made from it."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, final

import numpy as np
from pydantic import Field

from nnlm.backend.device import Array
from nnlm.backend.ops import ATTENTION_LIMIT
from nnlm.layers.base import Entry, Layer, ParameterSpec, Reads, Sizing, constant, reads_from
from nnlm.layers.buffers import LayerIO, OnnxIO, Span
from nnlm.layers.glue import Multiply
from nnlm.layers.linear import Dense
from nnlm.settings import Count, Natural, NonNegative, Settings

Reach = Annotated[Natural, Field(le=ATTENTION_LIMIT)]

_BLOCK = 32  # queries, in ONNX
_UNSEEN = -1e30  # finite, since a row that stands for no frame may see no key


class AttentionShape(Settings):
    heads: Count
    order: Reach
    lookahead: Reach = 0


@final
class Attention(AttentionShape, Entry):
    """Its projections are layers of their own, so keys and values are what is carried, and can be read."""

    type: Literal["attention"] = "attention"
    size: Count | None = None  # by default, the input's width
    bias: bool = True
    init_std: NonNegative | None = None

    def _projection(self, name: str, source: str, bias: bool) -> Entry:
        return Dense(name=name, size=self.size, bias=bias, init_std=self.init_std, **reads_from(source))

    def expand(self) -> list[Entry]:
        shape = {name: getattr(self, name) for name in AttentionShape.model_fields}
        return [
            self._projection("query", "input", self.bias),
            self._projection("key", "input", bias=False),  # the softmax would cancel it
            self._projection("value", "input", self.bias),
            Heads(name="heads", **shape, **reads_from("query", "key", "value")),
            self._projection("projection", "heads", self.bias),
        ]


@final
class Heads(AttentionShape, Layer):
    """From queries, keys and values to each head's weighted mean of the values.

    bias: [heads, window], from `lookahead` frames ahead to `order` frames back.
    """

    reads: ClassVar[Reads] = Reads.APART
    type: str = "attention"
    far_sighted: bool = False  # its weights start as a power of the distance, not as an exponential

    @property
    def window(self) -> int:
        return self.lookahead + 1 + self.order

    def width(self, sizing: Sizing) -> int:
        width, _, values = sizing.inputs
        if width and values and width != values:
            raise ValueError(f"its input is {width} wide, and what it attends to {values}; make them equal")
        if width % self.heads:
            raise ValueError(
                f"its width, {width}, does not divide by {self.heads} heads; change 'heads', or set 'size'"
            )
        if width // self.heads > ATTENTION_LIMIT:
            raise ValueError(
                f"a head is {width // self.heads} wide, and the most is {ATTENTION_LIMIT}; raise 'heads'"
            )
        return width

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        # The first head starts with the nearest frames, and the last with most of the window.
        slopes = self.window ** -((np.arange(self.heads) + 0.5) / self.heads)
        distances = abs(np.arange(-self.lookahead, self.order + 1))
        initial = -np.outer(slopes, distances)
        if self.far_sighted:
            initial[:] = -0.5 * np.log1p(distances)
        return {"bias": ParameterSpec(initial.shape, constant(initial), decays=False)}

    def multiply_adds(self, sizing: Sizing) -> int:
        return 2 * self.window * sizing.inputs[0]

    def input_lags(self, source: int) -> Sequence[int]:
        return range(self.order + 1) if source else [0]

    def future(self) -> int:
        return self.lookahead

    def _operands(self, io: LayerIO, span: Span) -> tuple[Array, Array, Array, Array, Array, int, int]:
        (query, key, value), seen = io.inputs, span.with_history(self.order)
        layout = io.position(span), io.space.lanes, self.order
        return query[span], key[seen], value[seen], io.weights("bias"), *layout

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.attention(*self._operands(io, span), io.output[io.needed(span)])

    def backward(self, io: LayerIO, span: Span) -> None:
        """It also adds the bias's gradient, for which `gradients` would have to score the keys again."""
        query, key, value = io.inputs
        error, operands = io.output.error(span), self._operands(io, span)
        sinks = *query.sink(span), key.window_sink(span, self.order), value.window_sink(span, self.order)
        io.ops.attention_backward(error, *operands, *sinks, io.gradient("bias"))

    def onnx(self, io: OnnxIO) -> str:
        scope, (query, key, value) = io.scope, io.inputs
        late = self.lookahead if io.streams.streaming else 0

        def seen(x: str, width: int) -> str:
            """With `order` frames before the first query's, and `lookahead` after the last one's."""
            window = scope.window(x, width, self.order + late)
            return io.op("Pad", window, [0, 0, 0, self.lookahead, 0, 0]) if self.lookahead > late else window

        if late:
            query = scope.cut(scope.window(io.masked(query), io.width, late), 0, -late)
        keys, values = (seen(io.masked(x), io.width) for x in (key, value))
        present = seen(scope.op("Min", io.age(), 1.0), 1)
        return _attend(io, query, keys, values, present)


def _attend(io: OnnxIO, query: str, key: str, value: str, present: str) -> str:
    """Attend in ONNX. Queries go in blocks, so that memory grows with the frames, and not their square.

    Query t sees rows t to t + window - 1 of the others. `present` is 1 for a frame, and 0 for padding.
    """
    op, (heads, window) = io.op, io.weights["bias"].shape
    frames = op("Gather", op("Shape", query), 0)
    block = op("Clip", frames, 1, _BLOCK)
    starts = op("Unsqueeze", op("Range", 0, frames, block), [1])
    queries, keys = op("Range", 0, block, 1), op("Range", 0, op("Add", block, window - 1), 1)

    def blocks(x: str, offsets: str, parts: int, flipped: bool = False) -> str:
        """[batch, blocks, parts, rows, columns], or the last two flipped. The last row fills up a block."""
        rows = op("Min", op("Add", starts, offsets), op("Sub", op("Shape", x, end=1), 1))
        split = op("Reshape", op("Gather", x, rows), [0, 0, 0, parts, -1])
        return op("Transpose", split, perm=[2, 0, 3, 4, 1] if flipped else [2, 0, 3, 1, 4])

    padded = np.pad(io.weights["bias"], [(0, 0), (1, 1)], constant_values=_UNSEEN)
    columns = op("Add", op("Sub", op("Unsqueeze", queries, [1]), keys), window)
    by_distance = op("Gather", padded, op("Clip", columns, 0, window + 1), axis=1)  # [heads, queries, keys]
    absent = blocks(op("Mul", op("Sub", 1.0, present), _UNSEEN), keys, 1, flipped=True)

    scaled = op("Mul", query, 1 / math.sqrt(io.width // heads))
    dots = op("MatMul", blocks(scaled, queries, heads), blocks(key, keys, heads, flipped=True))
    weights = op("Softmax", op("Add", op("Add", dots, by_distance), absent), axis=4)
    means = op("Transpose", op("MatMul", weights, blocks(value, keys, heads)), perm=[1, 3, 0, 2, 4])
    rows = op("Reshape", means, io.scope.joined([[-1], op("Shape", query, start=1)], axis=0))
    return op("Slice", rows, [0], op("Shape", query, end=1), [0])


@final
class Pointer(Entry):
    """Finds the earlier frames that are like this one, and gives the vectors of the words that followed them.

    Added to the input of a tied output layer, that raises those words' scores.
    """

    type: Literal["pointer"] = "pointer"
    order: Reach
    words: str  # the layer that has each frame's own word vector
    init_std: NonNegative = 0.03

    def expand(self) -> list[Entry]:
        # Queries and keys share a projection: a key in the history gets no gradient of its own.
        compared = reads_from("match", "match@-1", self.words)
        return [
            Dense(name="match", init_std=self.init_std),
            Heads(name="heads", heads=1, order=self.order, far_sighted=True, **compared),
            Dense(name="gate", activation="sigmoid", init_std=self.init_std, **reads_from("input")),
            Multiply(name="gated", **reads_from("heads", "gate")),
        ]
