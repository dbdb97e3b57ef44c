"""How CPU kernels are declared, compiled to C entry points, and cached on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numba import types
from numba.extending import register_jitable
from numpy.typing import NDArray

from nnlm.backend.cpu.native import unpacker
from nnlm.compiler import compiled

F = TypeVar("F", bound=Callable[..., Any])
Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Real: TypeAlias = Any  # a float of the arrays' precision; a Python literal would widen it to float64
Part: TypeAlias = tuple[int, int]  # which share of a kernel's work to do, and how many there are

# Sums may be reordered so that they vectorize, but NaN and infinity keep their meaning.
# Without the runtime, a kernel cannot allocate, and views cost no reference counts.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "_nrt": False}

KERNELS: dict[str, Callable[..., None]] = {}
SERIAL: set[str] = set()
SUMMING: set[str] = set()


def inline(function: F) -> F:
    """A helper of kernels."""
    register_jitable(forceinline=True, **OPTIONS)(function)
    return function


def view(function: F) -> F:
    """A helper that returns part of an array. Numba allows that only if it inlines the helper itself."""
    return cast(F, numba.njit(inline="always")(function))


def kernel(function: F) -> F:
    """An operation, whose first argument is its Part. Parts run at once and write disjoint memory."""
    KERNELS[function.__name__] = inline(function)
    return function


def serial_kernel(function: F) -> F:
    """An operation that is never divided."""
    SERIAL.add(function.__name__)
    return kernel(function)


def summing_kernel(function: F) -> F:
    """An operation that adds to its last argument, of which each part is given a copy of its own."""
    SUMMING.add(function.__name__)
    return kernel(function)


@inline
def share(count: int, part: Part, unit: int = 1) -> tuple[int, int]:
    """This part's start and stop in range(count), cut at multiples of `unit`."""
    units = (count + unit - 1) // unit
    return units * part[0] // part[1] * unit, min(count, units * (part[0] + 1) // part[1] * unit)


@inline
def zero(row: Floats) -> None:
    for j in range(len(row)):
        row[j] = 0


@view
def sink(out: Floats, i: int, add: int) -> Floats:
    """Row i, ready to be added to."""
    row: Floats = out[i]
    if not add:
        zero(row)
    return row


@inline
def add_scaled(out: Floats, scale: Real, x: Floats) -> None:
    for j in range(len(out)):
        out[j] += scale * x[j]


@inline
def dot(a: Floats, b: Floats) -> Real:
    total = a.dtype.type(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


_body: Any = None
_unpack: Any = None


def _entry(words: Any, turn: int, index: int, count: int) -> None:
    _body((index, count), *_unpack(words, turn))


@functools.cache
def source_digest(module: str) -> str:
    folder = Path(__file__).parent
    shared = [folder.parent / "codes.py", *(folder / f"{name}.py" for name in ("jit", "native", "scalar"))]
    files = [*shared, Path(module)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def entry_point(body: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    """The kernel for these argument types, as a C function of (packed arguments, turn, part, parts).

    Numba notices changes to one file only, so the cache is told of all the source that the kernel may use.
    """
    scope = {**globals(), "_body": body, "_unpack": unpacker(kinds)}
    function = FunctionType(_entry.__code__, scope, body.__name__)
    signature = types.void(types.CPointer(types.int64), types.int64, types.int64, types.int64)
    return compiled(
        numba.cfunc, function, signature, f"{kinds}{source_digest(body.__code__.co_filename)}", **OPTIONS
    )
