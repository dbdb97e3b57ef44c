"""The fully connected layer, and what cells and regression outputs share with it."""

import math
from typing import ClassVar, Literal, TypeAlias, final

from nnlm.backend.codes import Activation
from nnlm.backend.device import Array
from nnlm.layers.base import Layer, ParameterSpec, Reads, Sizing, constant, normal
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, side_by_side
from nnlm.settings import Count, NonNegative

ActivationName: TypeAlias = Literal["none", "relu", "sigmoid", "tanh", "gelu"]


class Affine(Layer):
    """A layer that starts with x W + b. Each input meets its own rows of W, so none is copied."""

    reads: ClassVar[Reads] = Reads.EITHER
    bias: bool = True
    init_std: NonNegative | None = None

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        inputs, size = sum(sizing.inputs), self.width(sizing)
        deviation = math.sqrt(2 / (inputs + size)) if self.init_std is None else self.init_std  # Glorot's
        specs = {"weight": ParameterSpec((inputs, size), normal(deviation), matrix=True)}
        if self.bias:
            specs["bias"] = ParameterSpec((size,), constant(0), decays=False)
        return specs

    def multiply_adds(self, sizing: Sizing) -> int:
        return sum(spec.size for spec in self.parameters(sizing).values() if spec.matrix)

    def sums(self, io: LayerIO, span: Span) -> Array:
        """Return where x W + b goes."""
        return io.output[span]

    def sum_errors(self, io: LayerIO, span: Span) -> Array:
        return io.output.error(span)

    def project(self, io: LayerIO, span: Span, activation: Activation = Activation.NONE) -> None:
        """Write f(x W + b) to `sums`. GELU also keeps its argument, in the signal "before"."""
        sums = self.sums(io, span)
        for source, rows in side_by_side(io.inputs):
            io.ops.gemm(source[span], io.weights("weight")[rows], sums, add=rows.start > 0)
        if self.bias or activation:
            before = io.signal("before", io.output.width)[span] if activation is Activation.GELU else None
            io.ops.activate(sums, io.weights("bias") if self.bias else None, activation, before)

    def backward(self, io: LayerIO, span: Span) -> None:
        error = self.sum_errors(io, span)
        for source, rows in side_by_side(io.inputs):
            if source.wants_error:
                io.ops.gemm(error, io.weights("weight")[rows], *source.sink(span), transpose_b=True)

    def gradients(self, io: LayerIO, span: Span) -> None:
        error = self.sum_errors(io, span)
        for source, rows in side_by_side(io.inputs):
            io.ops.gemm(source[span], error, io.gradient("weight")[rows], add=True, transpose_a=True)
        if self.bias:
            io.ops.column_sums(error, io.gradient("bias"))

    def onnx_sums(self, io: OnnxIO) -> str:
        product = io.op("MatMul", io.input, io.weights["weight"])
        return io.op("Add", product, io.weights["bias"]) if self.bias else product


class Dense(Affine):
    """f(x W + b). Without a size it keeps its input's width, as blocks may need."""

    type: str = "linear"
    size: Count | None = None
    activation: ActivationName = "none"

    def width(self, sizing: Sizing) -> int:
        return self.size or (sum(sizing.inputs) if all(sizing.inputs) else 0)

    def forward(self, io: LayerIO, span: Span) -> None:
        self.project(io, span, Activation[self.activation.upper()])

    def backward(self, io: LayerIO, span: Span) -> None:
        if self.activation != "none":
            saved = io.signal("before") if self.activation == "gelu" else io.output
            io.ops.activate_backward(io.output.error(span), saved[span], Activation[self.activation.upper()])
        super().backward(io, span)

    def onnx(self, io: OnnxIO) -> str:
        op, x = io.op, self.onnx_sums(io)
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
