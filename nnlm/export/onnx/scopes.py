"""The scopes that become ONNX graphs: the model's own, and the body of a loop over time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, final

from nnlm.errors import InputError, import_extra
from nnlm.export.onnx.int8 import packed_exactly
from nnlm.layers.onnx_form import FLOAT, INT64, OnnxNode, Scope

onnx = import_extra("onnx", "export")

Shape: TypeAlias = Sequence[int | str]

_OPSET, _IR_VERSION = 17, 8
_MAX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes and the vocabulary


def _described(name: str, shape: Shape, integer: bool = False) -> Any:
    return onnx.helper.make_tensor_value_info(name, INT64 if integer else FLOAT, shape)


def _graph(nodes: Sequence[OnnxNode], name: str, *tensors: Sequence[Any]) -> Any:
    """The tensors are the inputs, the outputs and perhaps the constants."""
    made = [onnx.helper.make_node(n.kind, n.inputs, n.outputs, n.name, **n.attributes) for n in nodes]
    return onnx.helper.make_graph(made, name, *tensors)


@final
class Main(Scope):
    """The model's graph. Without `stateful`, each call starts afresh."""

    def __init__(self, stateful: bool) -> None:
        super().__init__({}, itertools.count())
        self.stateful = stateful
        self.state_shapes: dict[str, tuple[int, int]] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._next: dict[str, str] = {}
        self._packed: str | None = None

    def input(self, name: str, shape: Shape, integer: bool = False) -> str:
        self._inputs.append(_described(name, shape, integer))
        return name

    def output(self, name: str, value: str, shape: Shape, integer: bool = False) -> None:
        self._nodes.append(OnnxNode("Identity", [value], [name]))
        self._outputs.append(_described(name, shape, integer))

    def state(self, frames: int, width: int) -> str:
        if not self.stateful:
            batch = self.op("Shape", self._inputs[0].name, end=1)
            return self.op("ConstantOfShape", self.joined([[frames], batch, [width]], axis=0))
        name = f"state_{len(self.state_shapes)}"
        start = self._state_size
        self.state_shapes[name] = frames, width
        if self._packed:
            name = self.op(
                "Reshape", self.cut(self._packed, start, self._state_size, axis=1), [0, frames, width]
            )
        state = self.swapped(name)
        self._next[state] = ""
        return state

    def keep(self, state: str, value: str) -> None:
        if self.stateful:
            self._next[state] = self.swapped(value)

    def bring(self, signal: str, width: int) -> str:
        return signal

    @property
    def _state_size(self) -> int:
        return sum(map(math.prod, self.state_shapes.values()))

    def unpack_state(self, packed: str) -> None:
        """From now on, states are cut from this [batch, size] tensor, and are no inputs of their own."""
        self._packed = packed

    def pack_state(self) -> tuple[str, int]:
        """What to unpack at the next call, and its size. That is never 0."""
        assert self._packed
        parts = [self.op("Flatten", value) for value in self._next.values()]
        return self.joined(parts or [self._packed], axis=1), self._state_size or 1

    def _store_in_int8(self) -> None:
        """onnxruntime multiplies these out as it loads. A DequantizeLinear would run at every call."""
        later, self._nodes = self._nodes, []
        for name, value in list(self._constants.items()):
            if packed := packed_exactly(value):
                del self._constants[name]
                steps = self._fresh("int8")
                self._constants[steps] = packed.steps
                factors = [self.real(steps), self._named(packed.scales)]
                self._nodes.append(OnnxNode("Mul", factors, [name]))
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
            _graph(self._nodes, "nnlm", self._inputs, self._outputs, constants),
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
        self._states: dict[str, tuple[str, Shape]] = {}  # each one's name outside, and its shape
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
        body = _graph(self._nodes, "frame", [*inputs, *self._brought.values()], outputs)
        starts = [outside for outside, _ in states.values()]
        frames = [main.op("Unsqueeze", signal, [1]) for signal in self._brought]
        found = main.ops("Scan", len(outputs), *starts, *frames, body=body, num_scan_inputs=len(frames))
        for start, last in zip(starts, found, strict=False):
            main.keep(start, last)
        return [main.op("Squeeze", signal, [1]) for signal in found[len(starts) :]]
