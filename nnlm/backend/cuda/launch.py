"""Turns a recorded call into what the driver takes: checked, packed arguments and a grid, or a product."""

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike

from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.cuda.shapes import Shape
from nnlm.backend.cuda.source import entry_name, pack_sizes
from nnlm.backend.device import Argument, Array, Call
from nnlm.backend.signature import SIGNATURES, KernelParameter, Kind, declared_arguments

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
        elements = {Kind.REALS: real, Kind.SIGNALS: real, **_ELEMENTS}
        return parameter.kind in elements and argument.dtype == elements[parameter.kind]
    if isinstance(argument, float):
        return parameter.kind is Kind.REAL
    return isinstance(argument, int | np.integer | np.bool_) and parameter.kind is Kind.INDEX


def check(call: Call) -> None:
    """A launch checks nothing: a wrong argument would just be misread."""
    parameters = SIGNATURES[call.kernel]
    if len(call.arguments) != len(parameters):
        raise TypeError(f"{call.kernel} takes {len(parameters)} arguments, not {len(call.arguments)}")
    for parameter, argument in declared_arguments(call):
        if not _fits(argument, parameter, call.real):
            kind = f"Optional<{parameter.kind.value}>" if parameter.optional else parameter.kind.value
            given = f"an array of {argument.dtype}" if isinstance(argument, Array) else repr(argument)
            raise TypeError(f"{call.kernel} in {call.real} takes {kind} {parameter.name}, not {given}")


def pack_size(call: Call) -> int:
    if PACK not in pack_sizes(call.kernel, call.real):
        return 1
    for parameter, argument in declared_arguments(call):
        if argument is None:
            continue
        packed = LAYOUTS[call.kernel].is_packed(parameter.name)
        if parameter.by_row and not packed:  # a row's own figures, such as its moments, go one by one
            continue
        if (
            isinstance(argument, Array)
            and parameter.kind in (Kind.REALS, Kind.SIGNALS)
            and argument.address % (4 * PACK)
        ):
            return 1
        columns = argument.shape[-1] if isinstance(argument, Array) else argument
        if packed and columns % PACK:
            return 1
    return PACK


def kernel_values(call: Call, pack: int) -> dict[str, Any]:
    """The arguments as the kernel sees them."""
    values: dict[str, Any] = {}
    for parameter, argument in declared_arguments(call):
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
    """A kernel's launch in any turn of a loop. Its arguments are words, which move on evenly with the turns.

    `first` and `second` are those of the first two turns. `starts` has each argument's first word.
    """

    def __init__(
        self, entry: str, shape: Shape, first: ArrayLike, second: ArrayLike, starts: Sequence[int]
    ) -> None:
        self.entry, self.shape = entry, shape
        self._first = np.array(first, np.int64)
        self._move = None if second is first else np.array(second, np.int64) - self._first
        self.words = self._first.copy()
        self.pointers = self.words.ctypes.data + 8 * np.array(starts, np.int64)
        self.pointers_address = self.pointers.ctypes.data

    def move_to(self, turn: int) -> None:
        if self._move is not None:
            self.words[:] = self._first + turn * self._move


def kernel_launch(call: Call, following: Call) -> Launch:
    """`following` is the same call in the next turn of its loop or, outside a loop, the call itself."""
    check(call)
    pack = pack_size(call) if following is call else min(pack_size(call), pack_size(following))
    values = kernel_values(call, pack)
    first, starts = _words(values)
    second = first if following is call else _words(kernel_values(following, pack))[0]
    shape = LAYOUTS[call.kernel].shape(SimpleNamespace(**values))
    return Launch(entry_name(call.kernel, pack), shape, first, second, starts)


def gemm_arguments(call: Call, following: Call) -> Callable[[int], tuple[Any, ...]]:
    """For any turn, gives cublasGemmEx's arguments after the handle. Operands of uint16 are bfloat16."""
    a, b, out, add, flip_a, flip_b = call.arguments
    assert isinstance(a, Array) and isinstance(b, Array) and isinstance(out, Array)
    if a.dtype != b.dtype or a.dtype not in (out.dtype, np.uint16):
        raise TypeError(f"gemm cannot multiply {a.dtype} and {b.dtype} into {out.dtype}")
    compute = _FLOAT64 if out.dtype == np.float64 else _FLOAT32
    if a.dtype == np.float32 and call.precision != "float32":
        compute = _TF32
    scalar = np.ctypeslib.as_ctypes_type(out.dtype)
    alpha, beta = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(1 if add else 0))
    # cuBLAS is column-major, so it computes out' = op(b)' op(a)'.
    sizes = int(bool(flip_b)), int(bool(flip_a)), out.shape[1], len(out), a.shape[0 if flip_a else 1]
    matrices = [
        (x.address, then.address - x.address, _CUDA_TYPES[x.dtype.name], max(1, x.shape[1]))
        for x, then in zip((a, b, out), following.arguments, strict=False)
        if isinstance(then, Array)
    ]

    def at_turn(turn: int) -> tuple[Any, ...]:
        a, b, out = ((start + turn * move, element, width) for start, move, element, width in matrices)
        return *sizes, alpha, *b, *a, beta, *out, compute, _DEFAULT_ALGORITHM

    return at_turn
