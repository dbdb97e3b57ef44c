"""bfloat16 for compiled code: an element type that is 16 bits in memory, and a float32 once it is loaded.

So one kernel serves arrays of either type. Numba treats booleans alike, as bytes in memory and bits outside.
"""

from typing import Any, final

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

from nnlm.compiler.target import host

HALF, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()


@final
class _LlvmBfloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def widened(builder: Any, halves: Any) -> Any:
    """The float32 of a 16-bit integer's bits, or of a vector's."""
    words = _shaped(_WORD, halves)
    return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), _shaped(_FLOAT, halves))


def rounded(builder: Any, x: Any) -> Any:
    """The bits of the nearest bfloat16, or of the even one of two. NaN stays NaN."""
    halves, words = _shaped(HALF, x), _shaped(_WORD, x)
    if host().has("avx512bf16"):
        return builder.bitcast(builder.fptrunc(x, _shaped(_LlvmBfloat(), x)), halves)
    bits = builder.bitcast(x, words)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    upper = builder.lshr(builder.add(builder.add(bits, odd), words(0x7FFF)), words(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), words(0x7FC0), upper), halves)


@final
class _Bfloat16(types.Type):  # type: ignore[misc]
    bitwidth = 16

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return {types.float32: Conversion.promote, types.float64: Conversion.safe}.get(other)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return other if isinstance(other, types.Float) else None


bfloat16 = _Bfloat16("bfloat16")


@final
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOAT)

    def get_data_type(self) -> Any:
        return HALF

    def as_data(self, builder: Any, value: Any) -> Any:
        return rounded(builder, value)

    def from_data(self, builder: Any, value: Any) -> Any:
        return widened(builder, value)


def _cast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    source, target = (types.float32 if kind == bfloat16 else kind for kind in (source, target))
    return context.cast(builder, value, source, target)


register_model(_Bfloat16)(_Model)
lower_cast(_Bfloat16, types.Float)(_cast)
lower_cast(types.Number, _Bfloat16)(_cast)
