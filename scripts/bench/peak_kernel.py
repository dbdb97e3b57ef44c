"""Multiply-adds on registers alone. Only the compiler imports this."""

import numpy as np
from llvmlite import ir

from nnlm.backend.cpu.kernels.products import tile_function
from nnlm.backend.cpu.kernels.vectors import I32, REGISTERS


def _write(code, turns, address, multiply_add):
    """As many independent sums as a product's tile has."""
    count = REGISTERS.tile_rows * REGISTERS.tile_vectors
    places = [code.at(address, i, REGISTERS.bytes) for i in range(count)]
    totals, factor = [code.variable(code.load(place)) for place in places], code.load(address)
    with code.loop(turns):
        for total in totals:
            multiply_add(total, factor)
    for total, place in zip(totals, places, strict=True):
        code.store(code.builder.load(total), place)


def _write_float32(code, turns, address):
    _write(code, turns, address, lambda total, factor: code.multiply_add(total, factor, factor))


def _write_bfloat16(code, turns, address):
    def add_two_products(total, factor):
        pairs = code.builder.bitcast(factor, ir.VectorType(I32, 16))
        operands = code.builder.load(total), pairs, pairs
        code.builder.store(code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", code.vector, *operands), total)

    _write(code, turns, address, add_two_products)


_repeat, _repeat_bfloat16 = tile_function(_write_float32), tile_function(_write_bfloat16)
_A_TURN = REGISTERS.tile_rows * REGISTERS.tile_vectors * REGISTERS.bytes // 4


def multiply_adds(x, count):
    _repeat(x, (count // _A_TURN, np.int64(x.ctypes.data)))


def bfloat16_multiply_adds(x, count):
    _repeat_bfloat16(x, (count // (2 * _A_TURN), np.int64(x.ctypes.data)))
