"""Multiply-adds on registers alone. Only the compiler imports this."""

import numpy as np

from nnlm.backend.cpu.kernels.products import tile_function
from nnlm.backend.cpu.kernels.vectors import REGISTERS


def _write(code, turns, address):
    """As many independent sums as a product's tile has."""
    count = REGISTERS.tile_rows * REGISTERS.tile_vectors
    places = [code.at(address, i, REGISTERS.bytes) for i in range(count)]
    totals, factor = [code.variable(code.load(place)) for place in places], code.load(address)
    with code.loop(turns):
        for total in totals:
            code.multiply_add(total, factor, factor)
    for total, place in zip(totals, places, strict=True):
        code.store(code.builder.load(total), place)


_repeat = tile_function(_write)
_A_TURN = REGISTERS.tile_rows * REGISTERS.tile_vectors * REGISTERS.bytes // 4


def multiply_adds(x, count):
    _repeat(x, (count // _A_TURN, np.int64(x.ctypes.data)))
