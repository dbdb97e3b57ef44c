"""Outputs that are real numbers."""

from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.codes import Activation
from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import Schema, StreamSpec
from nnlm.layers.base import ParameterSpec, Reads, Sizing
from nnlm.layers.buffers import LayerIO, Span, Value
from nnlm.layers.linear import Linear, onnx_affine, project, project_backward, project_gradients
from nnlm.layers.onnx_form import OnnxIO
from nnlm.layers.output import Output, Task
from nnlm.settings import NonNegative


@final
class Regression(Output):
    """x W + b, in the target's normalized units. Its error is measured in the user's."""

    reads: ClassVar[Reads] = Reads.EITHER
    readable: ClassVar[bool] = True
    type: Literal["mse", "mae"]
    bias: bool = True
    init_std: NonNegative | None = None
    error_scale: Literal["none", "range"] = "none"

    def task(self, schema: Schema) -> Task:
        return Task.VALUES

    def width(self, sizing: Sizing) -> int:
        if sizing.schema[self.stream].symbolic:
            raise ValueError(f"'{self.type}' predicts real numbers, but '{self.stream}' holds integers")
        return sizing.schema[self.stream].width

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        return Linear(size=self.width(sizing), bias=self.bias, init_std=self.init_std).parameters(sizing)

    def multiply_adds(self, sizing: Sizing) -> int:
        return sum(sizing.inputs) * self.width(sizing)

    def units(self, target: StreamSpec) -> HostArray:
        """What turns a difference in normalized units into an error."""
        units = np.ones(target.width) if target.scale is None else target.scale
        return units / target.span if self.error_scale == "range" and target.span is not None else units

    def _results(self, io: LayerIO, span: Span) -> tuple[Array, Array, Array]:
        width = io.output.width
        marks = io.signal("marks", width, dtype=np.int32)
        return io.signal("losses", width)[span], io.signal("slopes", width)[span], marks[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        project(io, span, io.output[span])
        if self.bias:
            io.ops.activate(io.output[span], io.weights("bias"), Activation.NONE, None)
        if io.training:
            targets = io.space.target(self.stream, io.output.width)[span]
            units = io.array("units", lambda: io.ops.array(self.units(io.space.schema[self.stream])))
            results = self._results(io, span)
            io.ops.regression_loss(io.output[span], targets, units, self.type == "mse", self.weight, results)
            self.weigh(io, span, *results[:2])

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        losses, _, marks = self._results(io, span)
        io.ops.tally(losses, marks, status)

    def inject(self, io: LayerIO, span: Span) -> None:
        io.ops.total(self._results(io, span)[1], None, *io.output.sink(span))

    def backward(self, io: LayerIO, span: Span) -> None:
        project_backward(io, span, io.output.error(span))

    def gradients(self, io: LayerIO, span: Span) -> None:
        project_gradients(io, span, io.output.error(span))

    def predict(self, io: LayerIO, span: Span) -> Value:
        return io.output

    def value_losses(self, differences: HostArray, target: StreamSpec) -> HostArray:
        errors = np.abs(differences) * self.units(target)
        return np.asarray(errors * errors if self.type == "mse" else errors)

    def onnx(self, io: OnnxIO) -> str:
        return onnx_affine(io)
