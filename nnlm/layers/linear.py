"""The fully connected layer."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal, TypeAlias, final

from nnlm.backend.codes import Activation
from nnlm.backend.device import Array
from nnlm.layers.base import Layer, ParameterSpec, Reads, Sizing, constant, glorot
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, Value
from nnlm.settings import Count, NonNegative

ActivationName: TypeAlias = Literal["none", "relu", "sigmoid", "tanh", "gelu"]


def _by_input(io: LayerIO, matrix: Array) -> Iterator[tuple[Value, Array]]:
    """Each input with its rows of the matrix, so that inputs need not be concatenated."""
    row = 0
    for source in io.inputs:
        yield source, matrix[row : row + source.width]
        row += source.width


def project(io: LayerIO, span: Span, out: Array) -> None:
    """out = inputs @ weight."""
    for index, (source, weight) in enumerate(_by_input(io, io.weights("weight"))):
        io.ops.gemm(source[span], weight, out, add=index > 0)


def project_backward(io: LayerIO, span: Span, error: Array) -> None:
    for source, weight in _by_input(io, io.weights("weight")):
        if source.wants_error:
            io.ops.gemm(error, weight, *source.sink(span), transpose_b=True)


def project_gradients(io: LayerIO, span: Span, error: Array) -> None:
    for source, gradient in _by_input(io, io.gradient("weight")):
        io.ops.gemm(source[span], error, gradient, add=True, transpose_a=True)
    if "bias" in io.parameters:
        io.ops.column_sums(error, io.gradient("bias"))


def onnx_affine(io: OnnxIO) -> str:
    product = io.op("MatMul", io.input, io.weights["weight"])
    return io.op("Add", product, io.weights["bias"]) if "bias" in io.weights else product


class Dense(Layer):
    """f(x W + b). weight: [inputs, size]. Without a size it keeps its input's width, as blocks may need."""

    reads: ClassVar[Reads] = Reads.EITHER
    type: str = "linear"
    size: Count | None = None
    activation: ActivationName = "none"
    bias: bool = True
    init_std: NonNegative | None = None

    @property
    def _kind(self) -> Activation:
        return Activation[self.activation.upper()]

    def width(self, sizing: Sizing) -> int:
        return self.size or (sum(sizing.inputs) if all(sizing.inputs) else 0)

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        inputs, size = sum(sizing.inputs), self.width(sizing)
        initial = glorot(inputs, size, self.init_std)
        specs = {"weight": ParameterSpec((inputs, size), initial, matrix=True)}
        if self.bias:
            specs["bias"] = ParameterSpec((size,), constant(0), decays=False)
        return specs

    def multiply_adds(self, sizing: Sizing) -> int:
        return sum(sizing.inputs) * self.width(sizing)

    def _before(self, io: LayerIO, span: Span) -> Array | None:
        return io.signal("before", io.output.width)[span] if self._kind is Activation.GELU else None

    def forward(self, io: LayerIO, span: Span) -> None:
        project(io, span, io.output[span])
        if self.bias or self._kind:
            bias = io.weights("bias") if self.bias else None
            io.ops.activate(io.output[span], bias, self._kind, self._before(io, span))

    def backward(self, io: LayerIO, span: Span) -> None:
        if self._kind:
            io.ops.activate_backward(
                io.output.error(span), self._before(io, span) or io.output[span], self._kind
            )
        project_backward(io, span, io.output.error(span))

    def gradients(self, io: LayerIO, span: Span) -> None:
        project_gradients(io, span, io.output.error(span))

    def onnx(self, io: OnnxIO) -> str:
        op, x = io.op, onnx_affine(io)
        if self.activation != "gelu":
            return x if self.activation == "none" else op(self.activation.title(), x)
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        half, inner = op("Mul", x, 0.5), op("Mul", cubic, math.sqrt(2 / math.pi))
        return op("Mul", half, op("Add", op("Tanh", inner), 1.0))


@final
class Linear(Dense):
    """f(x W + b). weight: [inputs, size]."""

    type: Literal["linear"] = "linear"
    size: Count
