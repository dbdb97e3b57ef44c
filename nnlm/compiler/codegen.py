"""From a Python function to object code that needs nothing of Numba."""

import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable
from numba.np.arrayobj import populate_array

from nnlm.compiler.bfloat16 import bfloat16
from nnlm.compiler.library import ENTRY, HELPERS, NONE, PART, prefetch
from nnlm.compiler.target import Target, host

# Sums may be reordered so that they vectorize, but NaN and infinity keep their meaning.
# Without the runtime, a function cannot allocate, and views cost no reference counts.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "_nrt": False}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

_I64 = ir.IntType(64)


def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for_reading, for_long, as_data = map(ir.IntType(32), (0, 3, 1))
        arguments = builder.inttoptr(values[0], cgutils.voidptr_t), for_reading, for_long, as_data
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments)

    return types.void(address), generate


_prefetch_address = intrinsic(_prefetch)


def _prefetch_row(array: Any, row: Any) -> None:
    _prefetch_address(np.int64(array.ctypes.data) + row * array.strides[0])


overload(prefetch, jit_options=OPTIONS | {"forceinline": True}, strict=False)(
    lambda array, row: _prefetch_row
)


def _type_of(kind: str, module: ModuleType) -> Any:
    name, *members = kind.split()
    if members:
        return types.BaseTuple.from_types([_type_of(each, module) for each in members], getattr(module, name))
    if kind in (NONE, PART):
        return types.none if kind == NONE else types.UniTuple(types.int64, 2)
    element, _, dimensions = kind.partition("/")
    scalar = bfloat16 if element == "uint16" else getattr(types, element)
    return types.Array(scalar, int(dimensions), "C") if dimensions else scalar


def _unpacker(kinds: Sequence[Any]) -> Any:
    """A compiled function that makes arguments of these types from those of the entry point."""
    result = types.Tuple(kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, turn, *part = values
        words, offsets = builder.inttoptr(address, _I64.as_pointer()), itertools.count()

        def word() -> Any:
            start, stride = (builder.load(builder.gep(words, [_I64(next(offsets))])) for _ in range(2))
            return builder.add(start, builder.mul(turn, stride))

        def read(kind: Any) -> Any:
            if kind == types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.BaseNamedTuple):
                return context.make_tuple(builder, kind, list(map(read, kind)))
            if isinstance(kind, types.UniTuple):
                return context.make_tuple(builder, kind, part)
            if isinstance(kind, types.Float):
                return context.cast(builder, builder.bitcast(word(), ir.DoubleType()), types.float64, kind)
            if not isinstance(kind, types.Array):
                return word()
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(word(), array.data.type)
            shape = [word() for _ in range(kind.ndim)]
            itemsize = _I64(kind.dtype.bitwidth // 8)
            strides = [*(builder.mul(width, itemsize) for width in shape[1:]), itemsize]
            populate_array(array, data, shape, strides, itemsize, meminfo=None)
            return array._getvalue()

        return context.make_tuple(builder, result, [read(kind) for kind in kinds])

    return intrinsic(lambda _, words, turn, part, parts: (result(words, turn, part, parts), generate))


def _entry_point(compiled: Any) -> Any:
    """A module with a C function that calls Numba's, and drops its result and status."""
    module = ir.Module()
    inner = compiled.target_context.declare_function(module, compiled.fndesc)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I64] * 4), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    builder.call(inner, [*(builder.alloca(each.type.pointee) for each in inner.args[:2]), *entry.args])
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def _optimize(module: Any, target: Target) -> None:
    machine = target.machine()
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


def optimized(module_name: str, name: str, kinds: Sequence[str], target: Target) -> Any:
    source = importlib.import_module(module_name)
    # LLVM overrates the cost of rounding to bfloat16, and would choose vectors of four. 0 lets it choose.
    rounds = target.has("avx512bf16") and any(kind.startswith("uint16") for kind in kinds)
    llvm.set_option("", f"-force-vector-width={16 * rounds}")
    while HELPERS:
        register_jitable(forceinline=True, **OPTIONS)(HELPERS.pop())
    body = numba.njit(getattr(source, name), forceinline=True, **OPTIONS, **_NO_WRAPPERS)
    unpack = _unpacker([_type_of(kind, source) for kind in kinds])

    def start(words: int, turn: int, part: int, parts: int) -> None:
        body(*unpack(words, turn, part, parts))

    signature = types.void(*[types.int64] * 4)
    (compiled,) = numba.njit(signature, **OPTIONS, **_NO_WRAPPERS)(start).overloads.values()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.link_in(_entry_point(compiled))
    for value in (*module.functions, *module.global_variables):
        if value.name != ENTRY and not value.is_declaration:
            value.linkage = "internal"  # so that all that is unused goes
    _optimize(module, target)
    return module


def object_code(module_name: str, name: str, kinds: Sequence[str]) -> bytes:
    code: bytes = host().machine().emit_object(optimized(module_name, name, kinds, host()))
    return code
