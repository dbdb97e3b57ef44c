"""Self-attention over a window of frames, and the pointer that is made from it."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, final

import numpy as np
from pydantic import Field

from nnlm.backend.device import Array
from nnlm.backend.ops import ATTENTION_LIMIT
from nnlm.layers.base import Entry, Layer, ParameterSpec, Reads, Sizing, constant, reads_from
from nnlm.layers.buffers import LayerIO, Span, Value
from nnlm.layers.glue import Multiply
from nnlm.layers.linear import Dense
from nnlm.settings import Count, Natural, NonNegative, Settings

Reach = Annotated[Natural, Field(le=ATTENTION_LIMIT)]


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
        io.ops.attention(*self._operands(io, span), io.output[span])

    def _error_to_add_to(self, io: LayerIO, source: Value, span: Span) -> Array:
        # On a feedback loop, a later frame passes errors to the earlier ones of its own chunk.
        reach = self.order if span.start or io.space.history_errors else 0
        error, add = source.sink(span.with_history(reach))
        if not add:
            io.ops.clear(error)
        return error

    def backward(self, io: LayerIO, span: Span) -> None:
        """It also adds the bias's gradient, for which `gradients` would have to score the keys again."""
        query, key, value = io.inputs
        io.ops.attention_backward(
            io.output.error(span),
            *self._operands(io, span),
            *query.sink(span),
            self._error_to_add_to(io, key, span),
            self._error_to_add_to(io, value, span),
            io.gradient("bias"),
        )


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
