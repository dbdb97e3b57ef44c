"""Turns a recorded call into what the driver takes: checked, packed arguments and a grid, or a product."""

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike

from nnlm.backend.cuda.launch_table import LAYOUTS
from nnlm.backend.cuda.shapes import Shape
from nnlm.backend.cuda.source import Variant, entry_name, variants
from nnlm.backend.device import BFLOAT16, Argument, Array, Call
from nnlm.backend.signature import SIGNATURES, KernelParameter, Kind, declared_arguments

_ELEMENTS = {Kind.DOUBLES: np.float64, Kind.INTS: np.int32, Kind.LONGS: np.int64}
_CUDA_TYPES = {"float32": 0, "float64": 1, "uint16": 14}  # cudaDataType; bfloat16 is kept as uint16
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1


class PackedArray(NamedTuple):
    """`Signals` of common.cuh. An `Array` is the same without its last word."""

    address: int
    rows: int
    columns: int
    narrow: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns


def _fits(argument: Argument, parameter: KernelParameter, real: np.dtype[Any]) -> bool:
    if argument is None:
        return parameter.optional
    if isinstance(argument, Array):
        if parameter.kind is Kind.SIGNALS and real == np.float32 and argument.dtype == BFLOAT16:
            return True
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


def is_narrow(call: Call) -> bool:
    """Whether the call has a bfloat16 array, and so needs the narrow module."""
    arguments = (x for member in call.unfused() for x in member.arguments)
    return any(isinstance(x, Array) and x.dtype == BFLOAT16 for x in arguments)


def _suits(variant: Variant, call: Call) -> bool:
    for parameter, x in declared_arguments(call):
        packed = LAYOUTS[call.kernel].is_packed(parameter.name)
        if isinstance(x, Array):
            if variant.storage == "NARROW" and parameter.kind is Kind.SIGNALS and x.dtype != BFLOAT16:
                return False
            if parameter.by_row and not packed:  # a row's own figures, such as its moments, go one by one
                continue
            alignment = min(16, variant.pack * x.dtype.itemsize)
            if parameter.kind in (Kind.REALS, Kind.SIGNALS) and x.address % alignment:
                return False
        if packed and x is not None and (x.shape[-1] if isinstance(x, Array) else x) % variant.pack:
            return False
    return True


def best_variant(calls: Sequence[Call], narrow: bool) -> Variant:
    """The fastest form of their kernel that suits all of these calls."""
    *faster, plain = variants(calls[0].kernel, calls[0].real, narrow)
    return next((variant for variant in faster if all(_suits(variant, call) for call in calls)), plain)


def kernel_values(call: Call, pack: int) -> dict[str, Any]:
    """The arguments as the kernel sees them."""
    values: dict[str, Any] = {}
    for parameter, argument in declared_arguments(call):
        unit = pack if LAYOUTS[call.kernel].is_packed(parameter.name) else 1
        if argument is None:
            values[parameter.name] = PackedArray(0, 0, 0)
        elif isinstance(argument, Array):
            rows, *columns = *argument.shape[:-1], argument.shape[-1] // unit
            narrow = argument.dtype == BFLOAT16
            values[parameter.name] = PackedArray(argument.address, rows, math.prod(columns), narrow)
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
    variant = best_variant([call] if following is call else [call, following], is_narrow(call))
    values = kernel_values(call, variant.pack)
    first, starts = _words(values)
    second = first if following is call else _words(kernel_values(following, variant.pack))[0]
    shape = LAYOUTS[call.kernel].shape(SimpleNamespace(**values))
    return Launch(entry_name(call.kernel, variant), shape, first, second, starts)


def gemm_arguments(call: Call, following: Call) -> Callable[[int], tuple[Any, ...]]:
    """For any turn, gives cublasGemmEx's arguments after the handle."""
    a, b, out, add, flip_a, flip_b = call.arguments
    assert isinstance(a, Array) and isinstance(b, Array) and isinstance(out, Array)
    results = (BFLOAT16, np.dtype(np.float32)) if a.dtype == BFLOAT16 else (a.dtype,)
    if a.dtype != b.dtype or out.dtype not in results:
        raise TypeError(f"gemm cannot multiply {a.dtype} and {b.dtype} into {out.dtype}")
    compute = _FLOAT64 if out.dtype == np.float64 else _FLOAT32
    if a.dtype == np.float32 and call.precision != "float32":
        compute = _TF32
    scalar: Any = ctypes.c_double if compute == _FLOAT64 else ctypes.c_float  # also for a bfloat16 result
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
