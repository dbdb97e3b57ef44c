"""Turns a recorded call into what the driver takes: checked, packed arguments and a grid, or a product."""

import ctypes
import math
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.cuda import shapes
from nnlm.backend.cuda.source import declarations
from nnlm.backend.device import Argument, Array, Call, Precision

_ELEMENTS = {"Doubles": np.float64, "Ints": np.int32, "Longs": np.int64}
# cudaDataType and cublasComputeType_t. The fast ones keep float32 operands and sums, and round to multiply.
_CUBLAS_TYPES = {"float32": (0, 68), "tf32": (0, 77), "bfloat16": (0, 75), "float64": (1, 70)}
_DEFAULT_ALGORITHM = -1


@final
class PackedArray(ctypes.Structure):
    """`Array` of common.cuh."""

    _fields_ = (("data", ctypes.c_void_p), ("rows", ctypes.c_int64), ("columns", ctypes.c_int64))

    @property
    def size(self) -> int:
        return int(self.rows * self.columns)


class Launch(NamedTuple):
    shape: shapes.Shape
    pointers: "ctypes.Array[ctypes.c_void_p]"  # one an argument
    values: tuple[Any, ...]  # what they point to


def _pack(argument: Argument, kind: str, real: np.dtype[Any]) -> Any:
    """The argument as a C value of this kind, or None if it is of another."""
    if kind.startswith("Optional<"):
        return PackedArray() if argument is None else _pack(argument, kind[len("Optional<") : -1], real)
    if isinstance(argument, Array):
        elements = {"Reals": real, **_ELEMENTS}
        if kind in elements and argument.dtype == elements[kind]:
            return PackedArray(argument.address, len(argument), math.prod(argument.shape[1:]))
    elif isinstance(argument, float):
        if kind == "Real":
            return np.ctypeslib.as_ctypes_type(real)(argument)
    elif isinstance(argument, int | np.integer | np.bool_) and kind == "Index":
        return ctypes.c_int64(int(argument))
    return None


def plan_launch(call: Call) -> Launch:
    shape, extents, parameters = declarations()[call.kernel]
    if len(call.arguments) != len(parameters):
        raise TypeError(f"{call.kernel} takes {len(parameters)} arguments, not {len(call.arguments)}")
    values = {}
    for (name, kind), argument in zip(parameters.items(), call.arguments, strict=True):
        values[name] = _pack(argument, kind, call.real)
        if values[name] is None:
            given = f"an array of {argument.dtype}" if isinstance(argument, Array) else repr(argument)
            raise TypeError(f"{call.kernel} in {call.real} takes {kind} {name}, not {given}")
    names = {name: getattr(value, "value", value) for name, value in values.items()}
    # The text is from our own .cu files. The function is looked up apart, so a parameter cannot hide it.
    threads = eval(f"_shape{extents}", {"_shape": getattr(shapes, shape)}, names)
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values.values()))
    return Launch(threads, pointers, tuple(values.values()))


def plan_gemm(
    a: Array, b: Array, out: Array, add: bool, flip_a: bool, flip_b: bool, precision: Precision = "float32"
) -> tuple[Any, ...]:
    """cublasGemmEx's arguments after the handle. It is column-major, so it computes out' = op(b)' op(a)'."""
    if not a.dtype == b.dtype == out.dtype:
        raise TypeError(f"gemm cannot multiply {a.dtype} and {b.dtype} into {out.dtype}")
    element, compute = _CUBLAS_TYPES[precision if out.dtype == np.float32 else "float64"]
    alpha, beta = (ctypes.pointer(np.ctypeslib.as_ctypes_type(out.dtype)(x)) for x in (1.0, float(add)))
    at_a, at_b, at_out = ((x.address, element, max(1, x.shape[1])) for x in (a, b, out))
    sizes = out.shape[1], len(out), a.shape[0 if flip_a else 1]
    return int(flip_b), int(flip_a), *sizes, alpha, *at_b, *at_a, beta, *at_out, compute, _DEFAULT_ALGORITHM
