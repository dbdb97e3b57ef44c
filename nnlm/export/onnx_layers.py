"""Each layer type's ONNX form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.export.onnx_attention import attend
from nnlm.export.onnx_scope import Operand, Scope
from nnlm.export.onnx_streams import Streams
from nnlm.layers.attention import Heads
from nnlm.layers.base import Layer
from nnlm.layers.embedding import Embedding
from nnlm.layers.fsmn import Fofe, Memory
from nnlm.layers.glue import Add, Dropout, Multiply, Norm, SpecAugment
from nnlm.layers.implied import Reverse, Taps, Teacher
from nnlm.layers.linear import Dense
from nnlm.layers.recurrent import Cell, Gru, Lstm, Rnn
from nnlm.layers.regression import Regression
from nnlm.layers.softmax import SymbolOutput


@final
@dataclass(frozen=True)
class FormContext:
    """What a form is handed."""

    scope: Scope
    streams: Streams
    inputs: list[str]  # with their lags applied
    width: int  # of the output
    weights: Mapping[str, HostArray]
    delay: int  # of the inputs

    @property
    def input(self) -> str:
        return self.scope.joined(self.inputs)

    def age(self) -> str:
        return self.scope.bring(self.streams.age(self.delay), 1)

    def masked(self, x: str, first: int = 0) -> str:
        """Zero before this frame of the sequence, and past its end."""
        return self.scope.op("Where", self.scope.op("Greater", self.age(), float(first)), x, 0.0)

    def keep(self, state: str, value: str) -> str:
        """A cell's state must stay zero until a late signal's first frame has arrived."""
        self.scope.keep(state, self.masked(value) if self.delay else value)
        return value


def runs_by_frame(layer: Layer, delay: int) -> bool:
    """Whether its form handles one frame only, and so needs a Scan."""
    projected = isinstance(layer, Lstm) and bool(layer.projection)
    return projected or isinstance(layer, Fofe) or (isinstance(layer, Cell) and delay > 0)


def _affine(at: FormContext) -> str:
    product = at.scope.op("MatMul", at.input, at.weights["weight"])
    return at.scope.op("Add", product, at.weights["bias"]) if "bias" in at.weights else product


def _linear(layer: Dense, at: FormContext) -> str:
    op, x = at.scope.op, _affine(at)
    if layer.activation != "gelu":
        return x if layer.activation == "none" else op(layer.activation.title(), x)
    cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
    return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1.0))


def _classes(layer: SymbolOutput, at: FormContext) -> str:
    op = at.scope.op
    logits = op("MatMul", at.input, op("Transpose", at.weights["weight"]))
    return op("LogSoftmax", op("Add", logits, at.weights["bias"].ravel()), axis=2)


def _embedding(layer: Embedding, at: FormContext) -> str:
    scope, earlier = at.scope, layer.context - 1
    rows = scope.op("Gather", at.weights["table"], scope.op("Squeeze", at.input, [2]))
    vectors = scope.op("Where", scope.op("Less", at.input, 0), 0.0, scope.op("Mul", rows, float(layer.scale)))
    window = scope.window(vectors, layer.size, earlier)
    return scope.joined([scope.cut(window, slot, slot - earlier) for slot in range(layer.context)])


def _memory(layer: Memory, at: FormContext) -> str:
    scope, taps = at.scope, at.weights["filter"]
    oldest_first = np.concatenate([taps[layer.order :: -1], taps[layer.order + 1 :]]).reshape(len(taps), -1)
    kernel = np.broadcast_to(oldest_first, (len(taps), at.width)).T[:, None]
    x = at.masked(at.input) if at.delay or layer.lookahead else at.input
    late = layer.future() if at.streams.streaming else 0
    channels = scope.op("Transpose", scope.window(x, at.width, layer.history(0) + late), perm=[1, 2, 0])
    padding = [0, layer.future() - late]
    filtered = scope.op("Conv", channels, kernel, group=at.width, dilations=[layer.stride], pads=padding)
    return scope.op("Transpose", filtered, perm=[2, 0, 1])


def _heads(layer: Heads, at: FormContext) -> str:
    scope, (query, key, value) = at.scope, at.inputs
    late = layer.lookahead if at.streams.streaming else 0

    def seen(x: str, width: int) -> str:
        """With `order` frames before the first query's, and `lookahead` after the last one's."""
        window = scope.window(x, width, layer.order + late)
        return scope.op("Pad", window, [0, 0, 0, layer.lookahead, 0, 0]) if layer.lookahead > late else window

    if late:
        query = scope.cut(scope.window(at.masked(query), at.width, late), 0, -late)
    keys, values = (seen(at.masked(x), at.width) for x in (key, value))
    present = seen(scope.op("Min", at.age(), 1.0), 1)
    return attend(scope, query, keys, values, present, at.weights["bias"], at.width)


def _fofe(layer: Fofe, at: FormContext) -> str:
    scope, code = at.scope, at.scope.state(1, at.width)
    faded = scope.op("Mul", code, np.repeat(np.array(layer.alpha, float), at.width // len(layer.alpha)))
    return at.keep(code, scope.op("Add", faded, scope.joined(at.inputs * len(layer.alpha))))


def _norm(layer: Norm, at: FormContext) -> str:
    op, x, epsilon = at.scope.op, at.input, float(layer.epsilon)
    if layer.centered:
        return op("LayerNormalization", x, at.weights["gain"], at.weights["bias"], epsilon=epsilon)
    size = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[2]), epsilon))
    return op("Mul", op("Div", x, size), at.weights["gain"])


def _native_cell(layer: Cell, at: FormContext, gates: list[int], **options: Any) -> str:
    """`gates` are nnlm's, in ONNX's order."""

    def arranged(role: str) -> HostArray:
        values = at.weights.get(role, np.zeros(layer.gates * layer.size))
        return np.concatenate([np.split(values.T, layer.gates)[gate] for gate in gates])[None]

    scope, biases = at.scope, np.hstack([arranged("bias"), arranged("recurrent_bias")])
    states = [scope.state(1, layer.size) for _ in range(2 if isinstance(layer, Lstm) else 1)]
    operands: list[Operand] = [at.input, arranged("weight"), arranged("recurrent"), biases, "", *states]
    output, *last = scope.ops(
        layer.type.upper(), 1 + len(states), *operands, hidden_size=layer.size, **options
    )
    for state, value in zip(states, last, strict=True):
        at.keep(state, value)
    return scope.op("Squeeze", output, [1])


def _rnn(layer: Rnn, at: FormContext) -> str:
    if layer.activation != "none":
        return _native_cell(layer, at, [0], activations=[layer.activation.title()])
    return _native_cell(layer, at, [0], activations=["Affine"], activation_alpha=[1.0], activation_beta=[0.0])


def _lstm(layer: Lstm, at: FormContext) -> str:
    if not layer.projection:
        return _native_cell(layer, at, [0, 3, 1, 2])
    op, output, cell = at.scope.op, at.scope.state(1, at.width), at.scope.state(1, layer.size)
    sums = op("Add", _affine(at), op("MatMul", output, at.weights["recurrent"]))
    i, f, g, o = at.scope.ops("Split", 4, sums, axis=2)
    updated = op("Add", op("Mul", op("Sigmoid", f), cell), op("Mul", op("Sigmoid", i), op("Tanh", g)))
    hidden = op("Mul", op("Sigmoid", o), op("Tanh", at.keep(cell, updated)))
    return at.keep(output, op("MatMul", hidden, at.weights["projection"]))


def _initial_frames(at: FormContext, frames: Operand, lag: int) -> str:
    """What `@-lag` reads at a sequence's first frames, and zero after them."""
    op = at.scope.op
    rows = op("Max", op("Add", op("Shape", frames, start=1, end=2), np.arange(-lag, 0)), 0)
    chosen = at.scope.real(op("Equal", at.age(), np.arange(1.0, lag + 1)))  # [time, batch, lag]
    return op("Squeeze", op("MatMul", op("Unsqueeze", chosen, [2]), op("Gather", frames, rows, axis=1)), [2])


def _taps(layer: Taps, at: FormContext) -> str:
    parts = []
    for x, lag, key in zip(at.inputs, layer.lags, layer.initial, strict=True):
        part = at.masked(x, lag) if lag and at.delay else x
        if key:
            part = at.scope.op("Add", part, _initial_frames(at, at.streams.initial[key], lag))
        parts.append(part)
    return at.scope.joined(parts)


def _teacher(layer: Teacher, at: FormContext) -> str:
    op = at.scope.op
    truth = at.scope.bring(at.streams.aligned(at.streams.signals[layer.stream], at.delay), at.width)
    untaught = op("Or", op("IsNaN", truth), op("Greater", at.age(), float(layer.frames)))
    return op("Where", untaught, at.input, truth)


FORMS: dict[type, Callable[[Any, FormContext], str]] = {
    Add: lambda _, at: reduce(partial(at.scope.op, "Add"), at.inputs),
    SymbolOutput: _classes,
    Dense: _linear,
    Dropout: lambda _, at: at.input,
    Embedding: _embedding,
    Fofe: _fofe,
    Gru: lambda layer, at: _native_cell(layer, at, [1, 0, 2], linear_before_reset=1),
    Heads: _heads,
    Lstm: _lstm,
    Memory: _memory,
    Multiply: lambda _, at: reduce(partial(at.scope.op, "Mul"), at.inputs),
    Norm: _norm,
    Regression: lambda _, at: _affine(at),
    Reverse: lambda _, at: at.scope.op("ReverseSequence", at.input, at.streams.lengths()),
    Rnn: _rnn,
    SpecAugment: lambda _, at: at.input,
    Taps: _taps,
    Teacher: _teacher,
}


def form_of(kind: type[Layer]) -> Callable[[Any, FormContext], str] | None:
    return next((FORMS[base] for base in kind.__mro__ if base in FORMS), None)
