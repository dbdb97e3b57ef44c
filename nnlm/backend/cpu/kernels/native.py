"""What Numba has no Python spelling for: atomics, raw calls, arrays on the stack and the bits of floats."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _native(result: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from compiled code, with its arguments in one tuple.

    Without a result type, the result has the first argument's.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *cgutils.unpack_tuple(builder, values[0]))

            return (result or arguments[0])(arguments), generate

        return intrinsic(resolve)

    return decorate


@_native(types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _I64.as_pointer()), "acquire", 8)


@_native(types.int64)
def atomic_increment(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, _I64.as_pointer()), _I64(1), "acq_rel")


@_native(types.int64)
def atomic_raise(builder: Any, address: Any, value: Any) -> Any:
    """Store the larger of the two, and return what was there."""
    return builder.atomic_rmw("max", builder.inttoptr(address, _I64.as_pointer()), value, "acq_rel")


@_native(types.int64)
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Call a C function whose arguments are all pointers or 64-bit integers."""
    signature = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)
    return _I64(0)


@_native(types.int64)
def swap_float_mode(builder: Any, mode: Any) -> Any:
    """Set x86's floating-point control word and return the old one. Other processors need no change."""
    if not _X86:
        return mode
    word = cgutils.alloca_once(builder, _I32)
    pointer = builder.bitcast(word, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse.stmxcsr"), [pointer])
    previous = builder.load(word)
    builder.store(builder.trunc(mode, _I32), word)
    builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse.ldmxcsr"), [pointer])
    return builder.zext(previous, _I64)


@_native(types.float32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@_native()
def larger(builder: Any, a: Any, b: Any) -> Any:
    """A maximum that LLVM will vectorize as a reduction. With a NaN, it gives either value."""
    flags = ("nnan", "nsz")
    return builder.select(builder.fcmp_ordered(">", a, b, flags=flags), a, b, flags=flags)


def _stack_array(_: Any, like: Any, count: Any) -> Any:
    kind = types.Array(like.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = builder.alloca(context.get_data_type(kind.dtype), values[1])
        data.align = 64
        array, itemsize = context.make_array(kind)(context, builder), _I64(kind.dtype.bitwidth // 8)
        return populate_array(array, data, [values[1]], [itemsize], itemsize, meminfo=None)._getvalue()

    return kind(like, types.int64), generate


# stack_array(like, count) is an unset vector of like's type. It lasts until the calling function returns.
stack_array: Any = intrinsic(_stack_array)
