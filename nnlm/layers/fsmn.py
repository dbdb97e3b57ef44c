"""Memory without recurrent weights: FSMN filters and FOFE codes."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, final

import numpy as np
from pydantic import BeforeValidator, Field

from nnlm.backend.device import Array, HostArray
from nnlm.layers.base import Entry, Layer, ParameterSpec, Sizing, as_list, normal, reads_from
from nnlm.layers.buffers import LayerIO, OnnxIO, Span
from nnlm.layers.glue import Add, Dropout
from nnlm.layers.linear import ActivationName, Linear
from nnlm.settings import Count, Fraction, Natural, NonNegative, Settings, UpdateOverrides


class FilterShape(Settings):
    order: Natural
    lookahead: Natural = 0
    stride: Count = 1
    filter: Literal["scalar", "vector"] = "vector"

    def memory(self, overrides: UpdateOverrides) -> "Memory":
        shape = {name: getattr(self, name) for name in FilterShape.model_fields}
        return Memory(name="memory", **shape, **overrides.overrides())


@final
class Memory(FilterShape, Layer):
    """A learned filter over time. filter: [taps] or [taps, width]; 0..order back, then 1..lookahead ahead."""

    type: Literal["memory"] = "memory"
    init_mean: float = 0.0
    init_std: NonNegative = 0.3
    init_decay: NonNegative = 0.7  # a tap's initial mean and deviation fall by this factor with each stride

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        taps = self.order + 1 + self.lookahead
        shape = (taps, sizing.inputs[0]) if self.filter == "vector" else (taps,)
        return {"filter": ParameterSpec(shape, self._initial)}

    def _initial(self, generator: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
        fading = self.init_decay ** np.r_[0 : self.order + 1, 1 : self.lookahead + 1]
        fading = fading[:, None] if self.filter == "vector" else fading
        return normal(self.init_std * fading, self.init_mean * fading)(generator, shape)

    def multiply_adds(self, sizing: Sizing) -> int:
        return (self.order + 1 + self.lookahead) * sizing.inputs[0]

    def input_lags(self, source: int) -> Sequence[int]:
        return range(0, self.order * self.stride + 1, self.stride)

    def future(self) -> int:
        return self.lookahead * self.stride

    def _layout(self, io: LayerIO, span: Span) -> tuple[Array, int, int, int]:
        return io.position(span), io.space.lanes, self.order, self.stride

    def forward(self, io: LayerIO, span: Span) -> None:
        x = io.input[span.with_history(self.history(0))]
        io.ops.memory(x, io.weights("filter"), *self._layout(io, span), io.output[io.needed(span)])

    def backward(self, io: LayerIO, span: Span) -> None:
        if io.input.wants_error:
            error, passed = io.output.error(span), io.input.window_sink(span, self.history(0))
            io.ops.memory_backward(error, io.weights("filter"), *self._layout(io, span), passed)

    def gradients(self, io: LayerIO, span: Span) -> None:
        x = io.input[span.with_history(self.history(0))]
        io.ops.memory_gradient(io.output.error(span), x, *self._layout(io, span), io.gradient("filter"))

    def onnx(self, io: OnnxIO) -> str:
        taps = io.weights["filter"]
        oldest_first = np.concatenate([taps[self.order :: -1], taps[self.order + 1 :]])
        kernel = np.broadcast_to(oldest_first.reshape(len(taps), -1), (len(taps), io.width)).T[:, None]
        x = io.masked(io.input) if io.delay or self.lookahead else io.input
        late = self.future() if io.streams.streaming else 0
        channels = io.op("Transpose", io.scope.window(x, io.width, self.history(0) + late), perm=[1, 2, 0])
        padding = [0, self.future() - late]
        filtered = io.op("Conv", channels, kernel, group=io.width, dilations=[self.stride], pads=padding)
        return io.op("Transpose", filtered, perm=[2, 0, 1])


@final
class Fsmn(FilterShape, Entry):
    """f(x W + memory(x) W' + b)."""

    type: Literal["fsmn"] = "fsmn"
    size: Count
    activation: ActivationName = "relu"
    bias: bool = True
    filter_updates: UpdateOverrides = UpdateOverrides()

    def expand(self) -> list[Entry]:
        sources = reads_from("input", "memory")
        linear = Linear(name="linear", size=self.size, activation=self.activation, bias=self.bias, **sources)
        return [self.memory(self.filter_updates), linear]


@final
class BlockSum(Add):
    """The end of a DFSMN block. With `chained`, its last source stays only if it is such a block's output."""

    chained: bool
    size: int

    def sources_used(self, feeders: Sequence[Layer | None]) -> int:
        before = feeders[2] if len(feeders) == 3 else None
        follows_its_like = isinstance(before, BlockSum) and before.size == self.size
        return 2 if self.chained and not follows_its_like else len(feeders)


@final
class Dfsmn(FilterShape, Entry):
    """p + memory(p), for a projection p of a ReLU layer; `dfsmn` adds the previous block's output."""

    type: Literal["cfsmn", "dfsmn"]
    size: Count
    projection: Count
    skip: bool | None = None  # whether to add the input; by default, if it comes from a block like this
    dropout: Fraction = 0.0  # after the ReLU layer
    filter_updates: UpdateOverrides = UpdateOverrides()

    def expand(self) -> list[Entry]:
        skip = self.type == "dfsmn" if self.skip is None else self.skip
        terms = ["projection", "memory", "input"] if skip else ["projection", "memory"]
        chained = skip and self.skip is None
        layers: list[Entry] = [Linear(name="hidden", size=self.size, activation="relu")]
        if self.dropout:
            layers.append(Dropout(name="dropout", rate=self.dropout))
        return [
            *layers,
            Linear(name="projection", size=self.projection),
            self.memory(self.filter_updates),
            BlockSum(name="sum", chained=chained, size=self.projection, **reads_from(*terms)),
        ]


@final
class Fofe(Layer):
    """z(t) = alpha z(t-1) + x(t), for each alpha, side by side."""

    own_history: ClassVar[int] = 1
    type: Literal["fofe"] = "fofe"
    alpha: Annotated[list[Fraction], Field(min_length=1), BeforeValidator(as_list)] = [0.7]

    def width(self, sizing: Sizing) -> int:
        return sizing.inputs[0] * len(self.alpha)

    def multiply_adds(self, sizing: Sizing) -> int:
        return self.width(sizing)

    def _alphas(self, io: LayerIO) -> Array:
        return io.array("alphas", lambda: io.ops.array(self.alpha))

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.fofe(io.input[span], self._alphas(io), io.position(span), io.output[span.with_history(1)])

    def backward(self, io: LayerIO, span: Span) -> None:
        _, add = io.input.sink(span)

        def pass_back(part: Span) -> None:
            io.clip_error(io.output, part)
            error = io.output.error(part.with_history(1))
            io.ops.fofe_backward(error, self._alphas(io), io.position(part), io.input.error(part), add)

        if io.space.error_clip:
            io.space.each_frame_backward(span, pass_back)
        else:
            pass_back(span)

    def onnx_needs_scan(self, delay: int) -> bool:
        return True

    def onnx(self, io: OnnxIO) -> str:
        code = io.scope.state(1, io.width)
        faded = io.op("Mul", code, np.repeat(np.array(self.alpha, float), io.width // len(self.alpha)))
        return io.keep(code, io.op("Add", faded, io.scope.joined(io.inputs * len(self.alpha))))
