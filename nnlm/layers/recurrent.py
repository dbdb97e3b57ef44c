"""Recurrent cells. Their input products and all weight gradients are done once a chunk."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Literal, final

import numpy as np

from nnlm.backend.codes import Activation
from nnlm.backend.device import Array, HostArray
from nnlm.layers.base import Entry, ParameterSpec, Sizing, constant, normal, reads_from
from nnlm.layers.buffers import LayerIO, OnnxIO, Operand, Span, Value
from nnlm.layers.implied import Reverse, Taps
from nnlm.layers.linear import Affine
from nnlm.settings import Count


class Cell(Affine):
    """weight: [inputs, gates * size]. recurrent: [outputs, gates * size]."""

    own_history: ClassVar[int] = 1
    gates: ClassVar[int]
    state_count: ClassVar[int] = 1  # the signals that it carries from frame to frame
    size: Count
    bidirectional: bool = False

    def expand(self) -> list[Entry]:
        if not self.bidirectional:
            return []
        one_way = {"bidirectional": False, "sources": None, "clip": None}  # the block keeps the clip
        return [
            self.model_copy(update=one_way | {"name": "forward"}),
            Reverse(name="reversed", **reads_from("input")),
            self.model_copy(update=one_way | {"name": "backward"}),
            Reverse(name="restored"),
            Taps(name="both", lags=[0, 0], initial=[None, None], **reads_from("forward", "restored")),
        ]

    def width(self, sizing: Sizing) -> int:
        return self.size

    def matrix(self, rows: int, columns: int) -> ParameterSpec:
        deviation = 1 / math.sqrt(3 * self.size) if self.init_std is None else self.init_std
        return ParameterSpec((rows, columns), normal(deviation), matrix=True)

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        sums = self.gates * self.size
        specs = {
            "weight": self.matrix(sum(sizing.inputs), sums),
            "recurrent": self.matrix(self.width(sizing), sums),
        }
        return specs | {"bias": ParameterSpec((sums,), constant(0), decays=False)} if self.bias else specs

    def recurrent_errors(self, io: LayerIO, span: Span) -> Array:
        """The error of previous @ recurrent."""
        return self.sum_errors(io, span)

    def previous(self, io: LayerIO, span: Span) -> Array:
        """The output one frame earlier, or zero after a reset."""
        return io.signal("previous", io.output.width)[span]

    @abstractmethod
    def step(self, io: LayerIO, frame: Span) -> None:
        """From the input's part of the sums, and `previous`, to the output."""

    @abstractmethod
    def step_back(self, io: LayerIO, frame: Span, previous_error: Array) -> bool:
        """From the output's error to the sums'. Returns whether it also wrote to previous_error."""

    def forward(self, io: LayerIO, span: Span) -> None:
        self.project(io, span)
        io.space.each_frame(span, partial(self._forward_frame, io))

    def _forward_frame(self, io: LayerIO, frame: Span) -> None:
        io.ops.tap(io.output[frame.shifted(1)], io.position(frame), 1, self.previous(io, frame), 0)
        self.step(io, frame)

    def _backward_frame(self, io: LayerIO, frame: Span) -> None:
        error = io.lane_scratch("previous_error", io.output.width)
        io.clip_error(io.output, frame)
        add = self.step_back(io, frame, error)
        if frame.start or io.space.history_errors:
            weights = io.weights("recurrent")
            io.ops.gemm(self.recurrent_errors(io, frame), weights, error, add, transpose_b=True)
            io.ops.tap_backward(error, 0, io.position(frame), 1, *io.output.sink(frame.shifted(1)))

    def backward(self, io: LayerIO, span: Span) -> None:
        io.space.each_frame_backward(span, partial(self._backward_frame, io))
        super().backward(io, span)

    def gradients(self, io: LayerIO, span: Span) -> None:
        super().gradients(io, span)
        errors = self.recurrent_errors(io, span)
        io.ops.gemm(self.previous(io, span), errors, io.gradient("recurrent"), add=True, transpose_a=True)

    def onnx_needs_scan(self, delay: int) -> bool:
        return delay > 0

    def onnx_operator(self, io: OnnxIO, gates: list[int], **attributes: Any) -> str:
        """Run ONNX's own RNN, GRU or LSTM. `gates` are nnlm's, in ONNX's order."""

        def arranged(role: str) -> HostArray:
            values = io.weights.get(role, np.zeros(self.gates * self.size))
            return np.concatenate([np.split(values.T, self.gates)[gate] for gate in gates])[None]

        scope, biases = io.scope, np.hstack([arranged("bias"), arranged("recurrent_bias")])
        states = [scope.state(1, self.size) for _ in range(self.state_count)]
        operands: list[Operand] = [io.input, arranged("weight"), arranged("recurrent"), biases, "", *states]
        output, *last = scope.ops(
            self.type.upper(), 1 + len(states), *operands, hidden_size=self.size, **attributes
        )
        for state, value in zip(states, last, strict=True):
            io.keep(state, value)
        return scope.op("Squeeze", output, [1])


@final
class Rnn(Cell):
    gates: ClassVar[int] = 1
    type: Literal["rnn"] = "rnn"
    activation: Literal["tanh", "relu", "sigmoid", "none"] = "tanh"

    def step(self, io: LayerIO, frame: Span) -> None:
        io.ops.gemm(self.previous(io, frame), io.weights("recurrent"), io.output[frame], add=True)
        io.ops.activate(io.output[frame], None, Activation[self.activation.upper()], None)

    def step_back(self, io: LayerIO, frame: Span, previous_error: Array) -> bool:
        activation = Activation[self.activation.upper()]
        io.ops.activate_backward(io.output.error(frame), io.output[frame], activation)
        return False

    def onnx(self, io: OnnxIO) -> str:
        if self.activation != "none":
            return self.onnx_operator(io, [0], activations=[self.activation.title()])
        identity = {"activations": ["Affine"], "activation_alpha": [1.0], "activation_beta": [0.0]}
        return self.onnx_operator(io, [0], **identity)


class GatedCell(Cell):
    """Its sums are not yet its output, so they have buffers of their own."""

    def signal(self, io: LayerIO, role: str, span: Span) -> Array:
        """A buffer with a column for each gate's sum."""
        return io.signal(role, self.gates * self.size)[span]

    def sums(self, io: LayerIO, span: Span) -> Array:
        return self.signal(io, "sums", span)

    def sum_errors(self, io: LayerIO, span: Span) -> Array:
        return self.signal(io, "sum_errors", span)


@final
class Gru(GatedCell):
    """As in cuDNN and PyTorch, the reset gate acts after the recurrent product and its own bias."""

    gates: ClassVar[int] = 3
    type: Literal["gru"] = "gru"

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        specs = super().parameters(sizing)
        return specs | {"recurrent_bias": specs["bias"]} if self.bias else specs

    def recurrent_errors(self, io: LayerIO, span: Span) -> Array:
        return self.signal(io, "recurrent_errors", span)

    def _saved(self, io: LayerIO, frame: Span) -> tuple[Array, Array, Array]:
        return self.sums(io, frame), self.signal(io, "recurrent", frame), self.previous(io, frame)

    def step(self, io: LayerIO, frame: Span) -> None:
        sums, recurrent, previous = self._saved(io, frame)
        io.ops.gemm(previous, io.weights("recurrent"), recurrent, add=False)
        if self.bias:
            io.ops.activate(recurrent, io.weights("recurrent_bias"), Activation.NONE, None)
        io.ops.gru_cell(sums, recurrent, previous, io.output[frame])

    def step_back(self, io: LayerIO, frame: Span, previous_error: Array) -> bool:
        errors = self.sum_errors(io, frame), self.recurrent_errors(io, frame), previous_error
        io.ops.gru_cell_backward(io.output.error(frame), *self._saved(io, frame), *errors)
        return True

    def gradients(self, io: LayerIO, span: Span) -> None:
        super().gradients(io, span)
        if self.bias:
            io.ops.column_sums(self.recurrent_errors(io, span), io.gradient("recurrent_bias"))

    def onnx(self, io: OnnxIO) -> str:
        return self.onnx_operator(io, [1, 0, 2], linear_before_reset=1)


@final
class Lstm(GatedCell):
    """projection: [size, outputs]."""

    gates: ClassVar[int] = 4
    state_count: ClassVar[int] = 2
    type: Literal["lstm"] = "lstm"
    projection: Count | None = None
    forget_bias: float = 0.0

    def width(self, sizing: Sizing) -> int:
        return self.projection or self.size

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        specs = super().parameters(sizing)
        if self.bias:
            initial = np.repeat([0, self.forget_bias, 0, 0], self.size)
            specs["bias"] = ParameterSpec(initial.shape, constant(initial), decays=False)
        if self.projection:
            specs["projection"] = self.matrix(self.size, self.projection)
        return specs

    def _cell(self, io: LayerIO) -> Value:
        return io.signal("cell", self.size, history=1, error=True)

    def _hidden(self, io: LayerIO) -> Value:
        return io.signal("hidden", self.size) if self.projection else io.output

    def step(self, io: LayerIO, frame: Span) -> None:
        sums, hidden = self.sums(io, frame), self._hidden(io)[frame]
        io.ops.gemm(self.previous(io, frame), io.weights("recurrent"), sums, add=True)
        io.ops.lstm_cell(sums, io.position(frame), self._cell(io)[frame.with_history(1)], hidden)
        if self.projection:
            io.ops.gemm(hidden, io.weights("projection"), io.output[frame], add=False)

    def step_back(self, io: LayerIO, frame: Span, previous_error: Array) -> bool:
        error, cell, both = io.output.error(frame), self._cell(io), frame.with_history(1)
        if self.projection:
            error = io.lane_scratch("hidden_error", self.size)
            io.ops.gemm(io.output.error(frame), io.weights("projection"), error, add=False, transpose_b=True)
        io.clip_error(cell, frame)
        saved = self.sums(io, frame), io.position(frame), cell[both]
        io.ops.lstm_cell_backward(error, *saved, cell.error(both), self.sum_errors(io, frame))
        return False

    def gradients(self, io: LayerIO, span: Span) -> None:
        super().gradients(io, span)
        if self.projection:
            hidden, error = self._hidden(io)[span], io.output.error(span)
            io.ops.gemm(hidden, error, io.gradient("projection"), add=True, transpose_a=True)

    def onnx_needs_scan(self, delay: int) -> bool:
        return delay > 0 or bool(self.projection)

    def onnx(self, io: OnnxIO) -> str:
        if not self.projection:
            return self.onnx_operator(io, [0, 3, 1, 2])
        op, output, cell = io.op, io.scope.state(1, io.width), io.scope.state(1, self.size)
        sums = op("Add", self.onnx_sums(io), op("MatMul", output, io.weights["recurrent"]))
        i, f, g, o = io.scope.ops("Split", 4, sums, axis=2)
        updated = op("Add", op("Mul", op("Sigmoid", f), cell), op("Mul", op("Sigmoid", i), op("Tanh", g)))
        hidden = op("Mul", op("Sigmoid", o), op("Tanh", io.keep(cell, updated)))
        return io.keep(output, op("MatMul", hidden, io.weights["projection"]))
