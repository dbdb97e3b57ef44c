"""The bfloat16 product as it is compiled for AMX, with plain vector code in place of the tile instructions.

That code follows the instructions' definitions, for tiles of 16 rows of 64 bytes. It needs `avx512_bf16`.
"""

import importlib.util
from unittest.mock import patch

from llvmlite import ir

from nnlm.backend.codes import Operand  # noqa: F401 (the compiler looks for it here)
from nnlm.backend.cpu import kernels
from nnlm.backend.cpu.kernels import bfloat16, jit, pairs, products, tiles, vectors
from nnlm.backend.cpu.kernels.vectors import I32, I64

COMPILED_WITH = bfloat16, jit, pairs, products, tiles, vectors


def _terms(code, words):
    """The first and the second bfloat16 of each word, as float32s."""
    builder, kind = code.builder, ir.VectorType(I32, 16)
    bits = builder.bitcast(words, kind)
    return [
        builder.bitcast(x, code.vector)
        for x in (builder.shl(bits, kind(16)), builder.and_(bits, kind(-1 << 16)))
    ]


def _instruction(code, name, *numbers, at=None, step=None):
    if name in ("ldtilecfg", "tilerelease"):
        return
    if not hasattr(code, "tile_registers"):
        code.tile_registers = code.variable(ir.ArrayType(code.vector, 8 * 16)(ir.Undefined))
    first, *others = (code.at(code.builder.ptrtoint(code.tile_registers, I64), n, 1024) for n in numbers)
    with code.loop(I64(16)) as i:
        row = code.at(first, i, 64)
        if name == "tilezero":
            code.store(code.zero, row)
        elif name in ("tileloadd64", "tileloaddt164"):
            code.store(code.load(code.at(at, i, step)), row)
        elif name == "tilestored64":
            code.store(code.load(row), code.at(at, i, step))
        else:
            assert name == "tdpbf16ps"
            with code.loop(I64(16)) as k:
                left = code.spread(code.load_one(code.at(code.at(others[0], i, 64), k, 4)))
                right = code.load(code.at(others[1], k, 64))
                for x, y in zip(_terms(code, left), _terms(code, right), strict=True):
                    code.store(code.fused(x, y, code.load(row)), row)


def _copy_of(module):
    """A compiler's process goes on to compile the real kernels, so their modules must stay as they are."""
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    return copy


_pairs = _copy_of(pairs)
_pairs._amx = _instruction
with (
    patch("nnlm.compiler.target.has_amx", lambda: True),
    patch.object(kernels, "pairs", _pairs),
    patch.dict(jit.KERNELS),
):
    bfloat16_gemm = _copy_of(bfloat16).bfloat16_gemm
