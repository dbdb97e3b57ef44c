"""What a layer writes its ONNX form with. Only export/ needs the onnx package.

A tensor is known by its name. A signal is float32 [time, batch, width], and a state [frames, batch, width].
In a stream, whatever looks ahead answers late instead. A signal's `delay` is how many rows late it is.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray

Operand: TypeAlias = str | float | Sequence[int] | HostArray  # a tensor's name, or a constant

FLOAT, INT64 = 1, 7  # ONNX's codes for the types of elements
_END = 2**62


@final
class OnnxNode(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    name: str | None = None
    attributes: Mapping[str, Any] = {}


class Scope(ABC):
    """A list of ONNX nodes. Equal constants are stored once, and so are tied tables."""

    def __init__(self, constants: dict[str, HostArray], numbers: Iterator[int]) -> None:
        self._constants, self._numbers = constants, numbers
        self._nodes: list[OnnxNode] = []

    @abstractmethod
    def state(self, frames: int, width: int) -> str:
        """What `keep` was given the last time, or zero at the start."""

    @abstractmethod
    def keep(self, state: str, value: str) -> None: ...

    @abstractmethod
    def bring(self, signal: str, width: int) -> str:
        """A signal of the main graph, as this scope sees it."""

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
        self._nodes.append(OnnxNode(kind, inputs, outputs, name, attributes))
        return outputs

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """Add an operator of opset 17 with these attributes, and return its result."""
        return self.ops(kind, 1, *operands, **attributes)[0]

    def real(self, x: str) -> str:
        return self.op("Cast", x, to=FLOAT)

    def integer(self, x: str) -> str:
        return self.op("Cast", x, to=INT64)

    def cut(self, x: str, start: int, stop: int = 0, step: int = 1, axis: int = 0) -> str:
        """As in Python, but a `stop` of 0 is the end."""
        return self.op("Slice", x, [start], [stop or _END], [axis], [step])

    def joined(self, parts: Sequence[Operand], axis: int = 2) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else self._named(parts[0])

    def swapped(self, x: str) -> str:
        """From time first to batch first, or back."""
        return self.op("Transpose", x, perm=[1, 0, 2])

    def window(self, x: str, width: int, frames: int) -> str:
        """x with so many earlier frames in front."""
        if not frames:
            return x
        line = self.state(frames, width)
        window = self.joined([line, x], axis=0)
        self.keep(line, self.cut(window, -frames))
        return window


class ModelInputs(Protocol):
    """What a form may ask about the whole model's inputs. The tensors are those of the main graph."""

    streaming: bool  # false for a bidirectional model, which takes whole utterances
    initial: dict[str, Operand]  # the initial states, each [batch or 1, frames, width]

    def stream(self, name: str, delay: int) -> str: ...

    def age(self, delay: int) -> str: ...

    def lengths(self) -> str: ...


@final
@dataclass(frozen=True)
class OnnxIO:
    """What one layer's form reads. `op` adds an operator, and `scope` has the rarer tools."""

    scope: Scope
    streams: ModelInputs
    inputs: list[str]  # with their lags applied
    width: int  # of the output
    weights: Mapping[str, HostArray]
    delay: int  # of the inputs

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.scope.op(kind, *operands, **attributes)

    @property
    def input(self) -> str:
        return self.scope.joined(self.inputs)

    def age(self) -> str:
        """Count a sequence's frames from 1. Rows outside it are 0."""
        return self.scope.bring(self.streams.age(self.delay), 1)

    def masked(self, x: str, first: int = 0) -> str:
        """Make x zero before this frame of the sequence, and past its end."""
        return self.op("Where", self.op("Greater", self.age(), float(first)), x, 0.0)

    def keep(self, state: str, value: str) -> str:
        """Carry a cell's state on. It must stay zero until a late signal's first frame has arrived."""
        self.scope.keep(state, self.masked(value) if self.delay else value)
        return value
