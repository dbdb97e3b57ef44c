"""The small layers between the others: regularizers, norms, sums and products."""

from functools import partial, reduce
from typing import Annotated, ClassVar, Literal, final

import numpy as np
from pydantic import Field

from nnlm.backend.device import Array
from nnlm.data.corpus.schema import FEATURES
from nnlm.layers.base import Layer, ParameterSpec, Reads, Sizing, constant
from nnlm.layers.buffers import LayerIO, OnnxIO, Span
from nnlm.settings import Fraction, Natural, Positive

Masks = Annotated[Natural, Field(le=100)]


@final
class Dropout(Layer):
    regularizes: ClassVar[bool] = True
    transparent: ClassVar[bool] = True
    type: Literal["dropout"] = "dropout"
    rate: Fraction = 0.1

    def _apply(self, io: LayerIO, span: Span, x: Array, out: Array, add: bool) -> None:
        if io.training and self.rate:
            space = io.space
            lanes = space.lanes, space.first_lane, space.all_lanes
            io.ops.dropout(x, out, add, self.rate, space.random, io.salt, span.start * space.lanes, *lanes)
        else:
            io.ops.total(x, None, out, add)

    def forward(self, io: LayerIO, span: Span) -> None:
        self._apply(io, span, io.input[span], io.output[span], add=False)

    def backward(self, io: LayerIO, span: Span) -> None:
        self._apply(io, span, io.output.error(span), *io.input.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        return io.input


@final
class Norm(Layer):
    """Scales each frame to a mean square of one; `layernorm` centres it first, and has a bias."""

    transparent: ClassVar[bool] = True
    type: Literal["rmsnorm", "layernorm"]
    epsilon: Positive = 1e-5

    @property
    def centered(self) -> bool:
        return self.type == "layernorm"

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        initial = {"gain": 1, "bias": 0} if self.centered else {"gain": 1}
        shape = (sizing.inputs[0],)
        return {role: ParameterSpec(shape, constant(value), decays=False) for role, value in initial.items()}

    def forward(self, io: LayerIO, span: Span) -> None:
        bias, moments = io.weights("bias") if self.centered else None, io.signal("moments", 2)[span]
        io.ops.normalize(io.input[span], io.weights("gain"), bias, io.output[span], moments, self.epsilon)

    def backward(self, io: LayerIO, span: Span) -> None:
        if io.input.wants_error:
            saved = io.input[span], io.weights("gain"), io.signal("moments", 2)[span]
            io.ops.normalize_backward(io.output.error(span), *saved, self.centered, *io.input.sink(span))

    def gradients(self, io: LayerIO, span: Span) -> None:
        error = io.output.error(span)
        io.ops.gain_gradient(error, io.input[span], io.signal("moments", 2)[span], io.gradient("gain"))
        if self.centered:
            io.ops.column_sums(error, io.gradient("bias"))

    def onnx(self, io: OnnxIO) -> str:
        op, x, epsilon = io.op, io.input, float(self.epsilon)
        if self.centered:
            return op("LayerNormalization", x, io.weights["gain"], io.weights["bias"], epsilon=epsilon)
        size = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[2]), epsilon))
        return op("Mul", op("Div", x, size), io.weights["gain"])


class Elementwise(Layer):
    reads: ClassVar[Reads] = Reads.APART

    def width(self, sizing: Sizing) -> int:
        if len(sizing.inputs) < 2:
            raise ValueError(f"'{self.type}' needs several sources, as in from: [a, b]")
        if len(set(sizing.inputs) - {0}) > 1:
            raise ValueError(f"its sources must be equally wide, but have widths {list(sizing.inputs)}")
        return max(sizing.inputs)


class Add(Elementwise):
    type: Literal["add"] = "add"

    def forward(self, io: LayerIO, span: Span) -> None:
        terms = [source[span] for source in io.inputs]
        for at in range(0, len(terms), 2):
            second = terms[at + 1] if at + 1 < len(terms) else None
            io.ops.total(terms[at], second, io.output[span], add=at > 0)

    def backward(self, io: LayerIO, span: Span) -> None:
        for source in io.inputs:
            if source.wants_error:
                io.ops.total(io.output.error(span), None, *source.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        return reduce(partial(io.op, "Add"), io.inputs)


@final
class Multiply(Elementwise):
    type: Literal["multiply"] = "multiply"

    def _multiply(self, io: LayerIO, span: Span, factors: list[Array], out: Array, add: bool) -> None:
        so_far = factors[0]
        for step, factor in enumerate(factors[1:-1]):
            product = io.signal(f"partial{step}", io.output.width)[span]
            io.ops.product(so_far, factor, product, add=False)
            so_far = product
        io.ops.product(so_far, factors[-1], out, add)

    def forward(self, io: LayerIO, span: Span) -> None:
        self._multiply(io, span, [source[span] for source in io.inputs], io.output[span], add=False)

    def backward(self, io: LayerIO, span: Span) -> None:
        for index, source in enumerate(io.inputs):
            if source.wants_error:
                others = [other[span] for at, other in enumerate(io.inputs) if at != index]
                self._multiply(io, span, [io.output.error(span), *others], *source.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        return reduce(partial(io.op, "Mul"), io.inputs)


@final
class SpecAugment(Layer):
    """In training, zeroes a few runs of frames and bands of columns, of random widths up to a limit."""

    regularizes: ClassVar[bool] = True
    type: Literal["specaugment"] = "specaugment"
    time_masks: Masks = 2
    time_width: Natural = 20
    time_share: Annotated[float, Field(ge=0, le=1)] = 0.2  # a further limit, as a part of the utterance
    frequency_masks: Masks = 2
    frequency_width: Natural = 8

    def _mask(self, io: LayerIO, span: Span, x: Array) -> None:
        bins, features = io.input.width, io.space.schema.get(FEATURES)
        if features and features.input_width == bins:
            bins = features.width  # the same band in each of the spliced frames
        times = self.time_masks, self.time_width, round(100 * self.time_share)
        bands, space = (self.frequency_masks, self.frequency_width, bins), io.space
        shape = io.array("shape", lambda: io.ops.array((*times, *bands), np.int64))
        io.ops.mask_bands(x, space.advance, span.start, shape, space.random, io.salt, space.first_lane)

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.total(io.input[span], None, io.output[span], add=False)
        if io.training:
            self._mask(io, span, io.output[span])

    def backward(self, io: LayerIO, span: Span) -> None:
        self._mask(io, span, io.output.error(span))
        io.ops.total(io.output.error(span), None, *io.input.sink(span))

    def onnx(self, io: OnnxIO) -> str:
        return io.input
