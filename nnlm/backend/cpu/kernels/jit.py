"""How CPU kernels are declared, and what they share."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import helper

F = TypeVar("F", bound=Callable[..., Any])
Floats: TypeAlias = NDArray[Any]  # where `Ops` allows bfloat16, each store rounds, so store only results
Ints: TypeAlias = NDArray[Any]
Real: TypeAlias = Any  # a float of the arrays' precision; a Python literal would widen it to float64
Part: TypeAlias = tuple[int, int]  # which share of a kernel's work to do, and how many there are

ZERO: Real = np.float32(0)
ONE: Real = np.float32(1)

KERNELS: dict[str, Callable[..., None]] = {}


def view(function: F) -> F:
    """Mark a helper that returns part of an array. Numba allows that only if it inlines it itself."""
    return cast(F, numba.njit(inline="always")(function))


def kernel(function: F) -> F:
    """Mark an operation, whose first argument is its Part. Parts run at once and write disjoint memory."""
    KERNELS[function.__name__] = function
    return function


@helper
def share(count: int, part: Part, unit: int = 1) -> tuple[int, int]:
    """This part's start and stop in range(count), cut at multiples of `unit`."""
    if part[1] == 1:  # as in a fused call, where dividing would take as long as the few rows do
        return 0, count
    units = (count + unit - 1) // unit
    return units * part[0] // part[1] * unit, min(count, units * (part[0] + 1) // part[1] * unit)


@helper
def zero(row: Floats) -> None:
    for j in range(len(row)):
        row[j] = 0


@helper
def copy(out: Floats, x: Floats) -> None:
    for j in range(len(out)):
        out[j] = x[j]


@view
def sink(out: Floats, i: int, add: int) -> Floats:
    """Row i, ready to be added to."""
    row: Floats = out[i]
    if not add:
        zero(row)
    return row


@helper
def add_scaled(out: Floats, scale: Real, x: Floats) -> None:
    for j in range(len(out)):
        out[j] += scale * x[j]


@helper
def put_scaled(out: Floats, scale: Real, x: Floats, add: int) -> None:
    for j in range(len(out)):
        out[j] = out[j] + scale * x[j] if add else scale * x[j]


@helper
def dot(a: Floats, b: Floats) -> Real:
    total = ZERO
    for j in range(len(a)):
        total += a[j] * b[j]
    return total
