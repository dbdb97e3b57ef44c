"""The ONNX graphs that layers add their operators to: the model's own, a loop over time, and a branch.

A tensor is known by its name. A signal is float32 [time, batch, width], and a state [frames, batch, width].
"""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, import_extra
from nnlm.export.onnx.int8 import packed_exactly
from nnlm.layers.buffers import Operand

onnx = import_extra("onnx", "export")

TensorShape: TypeAlias = Sequence[int | str]

_OPSET, _IR_VERSION = 17, 8
_MAX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes and the vocabulary
_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
_END = 2**62


def _described(name: str, shape: TensorShape | None, integer: bool = False) -> Any:
    return onnx.helper.make_tensor_value_info(name, _INT64 if integer else _FLOAT, shape)


class Scope(ABC):
    """A list of ONNX nodes. Equal constants are stored once, and so are tied tables."""

    def __init__(self, constants: dict[str, HostArray], numbers: Iterator[int]) -> None:
        self._constants, self._numbers = constants, numbers
        self._nodes: list[Any] = []

    @abstractmethod
    def state(self, frames: int, width: int) -> str:
        """Return what `keep` was given the last time, or zero at the start."""

    @abstractmethod
    def keep(self, state: str, value: str) -> None: ...

    def bring(self, signal: str, width: int) -> str:
        """Return a signal of the main graph, as this scope sees it."""
        return signal

    def _fresh(self, label: str) -> str:
        return f"{label}:{next(self._numbers)}"

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        value = np.asarray(operand)
        value = np.asarray(value, np.float32 if value.dtype.kind == "f" else np.int64, order="C")
        name = f"{value.dtype}{list(value.shape)}:{hashlib.sha256(value.data).hexdigest()[:16]}"
        self._constants[name] = value
        return name

    def ops(self, kind: str, count: int, *operands: Operand, label: str = "", **attributes: Any) -> list[str]:
        outputs, name = [self._fresh(kind) for _ in range(count)], self._fresh(label or kind)
        inputs = list(map(self._named, operands))
        self._nodes.append(onnx.helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """Add an operator of opset 17 with these attributes, and return its result."""
        return self.ops(kind, 1, *operands, **attributes)[0]

    def real(self, x: str) -> str:
        return self.op("Cast", x, to=_FLOAT)

    def integer(self, x: str) -> str:
        return self.op("Cast", x, to=_INT64)

    def cut(self, x: str, start: int, stop: int = 0, step: int = 1, axis: int = 0) -> str:
        """Slice as in Python, but a `stop` of 0 is the end."""
        return self.op("Slice", x, [start], [stop or _END], [axis], [step])

    def joined(self, parts: Sequence[Operand], axis: int = 2) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else self._named(parts[0])

    def swapped(self, x: str) -> str:
        """Transpose from time first to batch first, or back."""
        return self.op("Transpose", x, perm=[1, 0, 2])

    def window(self, x: str, width: int, frames: int) -> str:
        """Return x with so many earlier frames in front."""
        if not frames:
            return x
        line = self.state(frames, width)
        window = self.joined([line, x], axis=0)
        self.keep(line, self.cut(window, -frames))
        return window


class Main(Scope):
    """The model's graph. Without `stateful`, each call starts afresh.

    Each state is an input of its own, unless all are packed into the input `packed_in`, [1, batch, size].
    """

    def __init__(self, stateful: bool, packed_in: str | None = None) -> None:
        super().__init__({}, itertools.count())
        self.stateful = stateful
        self.state_shapes: dict[str, tuple[int, int]] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._next: dict[str, str] = {}
        self._packed = packed_in and self.op("Squeeze", packed_in, [0])

    def input(self, name: str, shape: TensorShape, integer: bool = False) -> str:
        self._inputs.append(_described(name, shape, integer))
        return name

    def output(self, name: str, value: str, shape: TensorShape, integer: bool = False) -> None:
        self._nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(_described(name, shape, integer))

    def state(self, frames: int, width: int) -> str:
        if not self.stateful:
            batch = self.op("Shape", self._inputs[0].name, end=1)
            return self.op("ConstantOfShape", self.joined([[frames], batch, [width]], axis=0))
        name = f"state_{len(self.state_shapes)}"
        start = self._state_size
        self.state_shapes[name] = frames, width
        if self._packed:
            flat = self.cut(self._packed, start, self._state_size, axis=1)
            name = self.op("Reshape", flat, [0, frames, width])
        state = self.swapped(name)
        self._next[state] = ""
        return state

    def keep(self, state: str, value: str) -> None:
        if self.stateful:
            self._next[state] = self.swapped(value)

    @property
    def _state_size(self) -> int:
        return sum(map(math.prod, self.state_shapes.values()))

    def pack_state(self) -> tuple[str, int]:
        """Return the next call's packed state, [batch, size], and its size. That is never 0."""
        assert self._packed
        parts = [self.op("Flatten", value) for value in self._next.values()]
        return self.joined(parts or [self._packed], axis=1), self._state_size or 1

    def unpack_state(self, packed: str) -> None:
        """Take the states that follow from the start of this tensor, [batch, size], and forget all others."""
        self._packed, self.state_shapes, self._next = packed, {}, {}

    def either(self, condition: str, then: Callable[[Scope], str], otherwise: Callable[[Scope], str]) -> str:
        """Return the float32 result of one of two functions. The other's operators are not run."""
        branches = {}
        for name, compute in ("then_branch", then), ("else_branch", otherwise):
            scope = Main(stateful=False)
            scope._constants, scope._numbers = self._constants, self._numbers
            result = _described(scope.op("Identity", compute(scope)), None)
            branches[name] = onnx.helper.make_graph(scope._nodes, name, [], [result])
        return self.op("If", condition, **branches)

    def _store_in_int8(self) -> None:
        """onnxruntime multiplies these out as it loads. A DequantizeLinear would run at every call."""
        later, self._nodes = self._nodes, []
        for name, value in list(self._constants.items()):
            if packed := packed_exactly(value):
                del self._constants[name]
                steps = self._fresh("int8")
                self._constants[steps] = packed.steps
                factors = [self.real(steps), self._named(packed.scales)]
                self._nodes.append(onnx.helper.make_node("Mul", factors, [name]))
        self._nodes += later

    def finish(self, metadata: dict[str, str], int8: bool) -> bytes:
        if not self._packed:
            for (name, shape), value in zip(self.state_shapes.items(), self._next.values(), strict=True):
                self.input(name, ["batch", *shape])
                self.output(f"next_{name}", value, ["batch", *shape])
        if int8:
            self._store_in_int8()
        names = [each.name for each in self._inputs + self._outputs]
        for name in (name for name in names if names.count(name) > 1):
            raise InputError(f"in ONNX, two inputs or outputs would be called '{name}'; rename one")
        if sum(value.nbytes for value in self._constants.values()) > _MAX_BYTES:
            raise InputError("the model is too large for an ONNX file, which holds 2 GB; use safetensors")
        constants = [onnx.numpy_helper.from_array(value, name) for name, value in self._constants.items()]
        model = onnx.helper.make_model(
            onnx.helper.make_graph(self._nodes, "nnlm", self._inputs, self._outputs, constants),
            producer_name="nnlm",
            ir_version=_IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        )
        onnx.helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


@final
class Scan(Scope):
    """The body of a loop over time. Its signals are one frame long."""

    def __init__(self, main: Main) -> None:
        super().__init__(main._constants, main._numbers)
        self._main = main
        self._states: dict[str, tuple[str, TensorShape]] = {}  # each one's name outside, and its shape
        self._next: dict[str, str] = {}
        self._brought: dict[str, Any] = {}

    def state(self, frames: int, width: int) -> str:
        name = self._fresh("carried")
        self._states[name] = self._main.state(frames, width), [frames, "batch", width]
        return name

    def keep(self, state: str, value: str) -> None:
        self._next[state] = value

    def bring(self, signal: str, width: int) -> str:
        if signal not in self._brought:
            self._brought[signal] = _described(self._fresh("frame"), [1, "batch", width])
        return str(self._brought[signal].name)

    def finish(self, signals: Sequence[tuple[str, int]]) -> list[str]:
        """Add the loop to the main graph. Returns all frames of these signals, given with their widths."""
        main, states = self._main, self._states
        inputs = [_described(name, shape) for name, (_, shape) in states.items()]
        results = [(self._next[name], shape) for name, (_, shape) in states.items()]
        results += [(name, [1, "batch", width]) for name, width in signals]
        outputs = [_described(self.op("Identity", name), shape) for name, shape in results]
        body = onnx.helper.make_graph(self._nodes, "frame", [*inputs, *self._brought.values()], outputs)
        starts = [outside for outside, _ in states.values()]
        frames = [main.op("Unsqueeze", signal, [1]) for signal in self._brought]
        found = main.ops("Scan", len(outputs), *starts, *frames, body=body, num_scan_inputs=len(frames))
        for start, last in zip(starts, found, strict=False):
            main.keep(start, last)
        return [main.op("Squeeze", signal, [1]) for signal in found[len(starts) :]]
