from typing import Literal

from nnlm.layers import Activation, Layer, LayerIO, OnnxIO, ParameterSpec, Sizing, Span, normal


class Gate(Layer):
    """Context gating: the output is x * sigmoid(x W)."""

    type: Literal["gate"] = "gate"

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        return {"weight": ParameterSpec((sizing.inputs[0], sizing.inputs[0]), normal(0.1))}

    def forward(self, io: LayerIO, span: Span) -> None:
        gate = io.signal("gate", io.input.width)[span]  # kept for the backward pass
        io.ops.gemm(io.input[span], io.weights("weight"), gate, add=False)
        io.ops.activate(gate, None, Activation.SIGMOID, None)
        io.ops.product(io.input[span], gate, io.output[span], add=False)

    def backward(self, io: LayerIO, span: Span) -> None:
        gate, error = io.signal("gate")[span], io.output.error(span)
        io.ops.product(error, gate, *io.input.sink(span))
        io.ops.weigh(error, io.input[span])  # now the error of the gate
        io.ops.activate_backward(error, gate, Activation.SIGMOID)  # and now that of x W
        io.ops.gemm(error, io.weights("weight"), *io.input.sink(span), transpose_b=True)

    def gradients(self, io: LayerIO, span: Span) -> None:
        io.ops.gemm(io.input[span], io.output.error(span), io.gradient("weight"), add=True, transpose_a=True)

    def onnx(self, io: OnnxIO) -> str:
        return io.op("Mul", io.input, io.op("Sigmoid", io.op("MatMul", io.input, io.weights["weight"])))
