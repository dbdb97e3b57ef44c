"""Turns a recorded call into what the driver takes: checked, packed arguments and a grid, or a product."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.cuda.shapes import Shape
from nnlm.backend.cuda.source import entry_name, pack_sizes
from nnlm.backend.device import Argument, Array, Call
from nnlm.backend.signature import SIGNATURES, KernelParameter, Kind

_ELEMENTS = {Kind.DOUBLES: np.float64, Kind.SHORTS: np.uint16, Kind.INTS: np.int32, Kind.LONGS: np.int64}
_CUDA_TYPES = {"float32": 0, "float64": 1, "uint16": 14}  # cudaDataType; bfloat16 is kept as uint16
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1


class PackedArray(NamedTuple):
    """`Array` of common.cuh."""

    address: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


def _fits(argument: Argument, parameter: KernelParameter, real: np.dtype[Any]) -> bool:
    if argument is None:
        return parameter.optional
    if isinstance(argument, Array):
        elements = {Kind.REALS: real, **_ELEMENTS}
        return parameter.kind in elements and argument.dtype == elements[parameter.kind]
    if isinstance(argument, float):
        return parameter.kind is Kind.REAL
    return isinstance(argument, int | np.integer | np.bool_) and parameter.kind is Kind.INDEX


def check(call: Call) -> None:
    """A launch checks nothing: a wrong argument would just be misread."""
    parameters = SIGNATURES[call.kernel]
    if len(call.arguments) != len(parameters):
        raise TypeError(f"{call.kernel} takes {len(parameters)} arguments, not {len(call.arguments)}")
    for parameter, argument in zip(parameters, call.arguments, strict=True):
        if not _fits(argument, parameter, call.real):
            kind = f"Optional<{parameter.kind.value}>" if parameter.optional else parameter.kind.value
            given = f"an array of {argument.dtype}" if isinstance(argument, Array) else repr(argument)
            raise TypeError(f"{call.kernel} in {call.real} takes {kind} {parameter.name}, not {given}")


def pack_size(call: Call) -> int:
    if PACK not in pack_sizes(call.kernel, call.real):
        return 1
    for parameter, argument in zip(SIGNATURES[call.kernel], call.arguments, strict=True):
        if argument is None:
            continue
        packed = LAYOUTS[call.kernel].is_packed(parameter.name)
        if parameter.by_row and not packed:  # a row's own figures, such as its moments, go one by one
            continue
        if isinstance(argument, Array) and parameter.kind is Kind.REALS and argument.address % (4 * PACK):
            return 1
        columns = argument.shape[-1] if isinstance(argument, Array) else argument
        if packed and columns % PACK:
            return 1
    return PACK


def kernel_values(call: Call, pack: int) -> dict[str, Any]:
    """The arguments as the kernel sees them."""
    values: dict[str, Any] = {}
    for parameter, argument in zip(SIGNATURES[call.kernel], call.arguments, strict=True):
        unit = pack if LAYOUTS[call.kernel].is_packed(parameter.name) else 1
        if argument is None:
            values[parameter.name] = PackedArray(0, 0, 0)
        elif isinstance(argument, Array):
            rows, *columns = *argument.shape[:-1], argument.shape[-1] // unit
            values[parameter.name] = PackedArray(argument.address, rows, math.prod(columns))
        elif isinstance(argument, float):  # its bits, at the front of a word
            values[parameter.name] = int.from_bytes(call.real.type(argument).tobytes(), "little", signed=True)
        else:
            values[parameter.name] = int(argument) // unit
    return values


def _words(values: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The values as 64-bit words, and the word at which each starts."""
    words, starts = list[int](), []
    for value in values.values():
        starts.append(len(words))
        words += value if isinstance(value, PackedArray) else [value]
    return words, starts


@final
class Launch:
    """A kernel's launch in any turn of a loop, from its calls in the first two; or one call, given twice."""

    def __init__(self, call: Call, following: Call) -> None:
        check(call)
        pack = pack_size(call) if following is call else min(pack_size(call), pack_size(following))
        values = kernel_values(call, pack)
        self.entry = entry_name(call.kernel, pack)
        self.shape: Shape = LAYOUTS[call.kernel].shape(SimpleNamespace(**values))
        words, starts = _words(values)
        self.words = np.array(words, np.int64)
        self.pointers = self.words.ctypes.data + 8 * np.array(starts, np.int64)  # one an argument
        self.pointers_address = self.pointers.ctypes.data
        self._first = self.words.copy()
        self._move = None if following is call else _words(kernel_values(following, pack))[0] - self._first

    def move_to(self, turn: int) -> None:
        if self._move is not None:
            self.words[:] = self._first + turn * self._move


@final
class Product:
    """The same for a matrix product. Operands of uint16 are bfloat16."""

    def __init__(self, call: Call, following: Call) -> None:
        a, b, out, add, flip_a, flip_b = call.arguments
        assert isinstance(a, Array) and isinstance(b, Array) and isinstance(out, Array)
        if a.dtype != b.dtype or a.dtype not in (out.dtype, np.uint16):
            raise TypeError(f"gemm cannot multiply {a.dtype} and {b.dtype} into {out.dtype}")
        self._compute = _FLOAT64 if out.dtype == np.float64 else _FLOAT32
        if a.dtype == np.float32 and call.precision != "float32":
            self._compute = _TF32
        scalar = np.ctypeslib.as_ctypes_type(out.dtype)
        self._alpha, self._beta = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(1 if add else 0))
        self._sizes = (
            int(bool(flip_b)),
            int(bool(flip_a)),
            out.shape[1],
            len(out),
            a.shape[0 if flip_a else 1],
        )
        self._matrices = [
            (x.address, then.address - x.address, _CUDA_TYPES[x.dtype.name], max(1, x.shape[1]))
            for x, then in zip((a, b, out), following.arguments, strict=False)
            if isinstance(then, Array)
        ]

    def arguments(self, turn: int) -> tuple[Any, ...]:
        """cublasGemmEx's, after the handle. It is column-major, so it computes out' = op(b)' op(a)'."""
        a, b, out = ((start + turn * move, element, width) for start, move, element, width in self._matrices)
        return *self._sizes, self._alpha, *b, *a, self._beta, *out, self._compute, _DEFAULT_ALGORITHM
