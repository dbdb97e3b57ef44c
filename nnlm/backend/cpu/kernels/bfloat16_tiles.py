"""The innermost parts of a bfloat16 product, written as those of `tiles` are.

A tile is 16 rows of 16 words. An operand's word holds two neighbouring terms of the sum. A tile of `a`
has a row for each of its rows, and a tile of `b` has a row for each pair of terms. A strip is the tiles of 16
rows of `a`, or of 16 columns of `b`, end to end.
"""

from itertools import product
from typing import Any

from llvmlite import ir

from nnlm.backend.cpu.kernels.vectors import I32, I64, VectorCode

SIDE, TERMS, ROW_BYTES = 16, 32, 64
TILE_BYTES = SIDE * ROW_BYTES
_HALVES, _WORDS = ir.VectorType(ir.IntType(16), TERMS), ir.VectorType(I32, SIDE)
_ROWS = 8  # whose sums are in registers at once


def begin(code: VectorCode, _: Any) -> None:
    """Vector registers need no setting up, unlike AMX's."""


end = begin


def _rounded(code: VectorCode, first: Any, second: Any, interleave: bool) -> Any:
    halves = code.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)
    if interleave:
        halves = code.shuffle(halves, halves, [k // 2 + k % 2 * SIDE for k in range(TERMS)])
    return code.builder.bitcast(halves, code.vector)


def pack_strip(
    code: VectorCode, source: Any, step: Any, lines: Any, inner: Any, across: Any, turn: Any, strip: Any
) -> None:
    """Round `lines` rows or columns, 16 at most, into a strip. What is missing is zero.

    With `across`, a sum's terms lie in successive rows of the source. With `turn`, each tile is transposed.
    """
    builder = code.builder

    def load(corner: Any, row: int, column: int, rows: Any, columns: Any, whole: bool) -> Any:
        address = code.at(code.at(corner, row, step), column, code.itemsize)
        if whole:
            return code.load(address)
        count = builder.select(builder.icmp_signed("<", I64(row), rows), columns, I64(0))
        return code.load(address, code.first_lanes(builder.sub(count, I64(column))))

    def write_tile(tile: Any, terms: Any, is_across: bool, whole: bool) -> None:
        corner = code.at(source, tile, builder.mul(step, I64(TERMS)) if is_across else TERMS * code.itemsize)
        shape, words = (terms, lines) if is_across else (lines, terms), []
        for i in range(SIDE):
            places = [(2 * i, 0), (2 * i + 1, 0)] if is_across else [(i, 0), (i, SIDE)]
            first, second = (load(corner, *place, *shape, whole) for place in places)
            words.append(_rounded(code, first, second, is_across))
        with builder.if_else(code.is_set(turn)) as branches:
            for turned, branch in zip((True, False), branches, strict=True):
                with branch:
                    for i, row in enumerate(code.transposed(words) if turned else words):
                        code.store(row, code.at(code.at(strip, tile, TILE_BYTES), i, ROW_BYTES))

    with code.loop(code.pieces(inner, TERMS)) as tile:
        terms = code.at(inner, tile, -TERMS)
        full = (builder.icmp_signed(">=", count, I64(n)) for count, n in ((terms, TERMS), (lines, SIDE)))
        with builder.if_else(builder.and_(*full)) as sizes:
            for whole, size in zip((True, False), sizes, strict=True):
                with size, builder.if_else(code.is_set(across)) as forms:
                    for is_across, form in zip((True, False), forms, strict=True):
                        with form:
                            write_tile(tile, terms, is_across, whole)


def multiply_strips(code: VectorCode, a: Any, b: Any, tiles: Any, out: Any, out_step: Any, add: Any) -> None:
    """32 by 32 numbers of `out`, from two strips of `a` and two of `b`, each of so many `tiles`."""
    builder, strip_bytes = code.builder, code.builder.mul(tiles, I64(TILE_BYTES))
    sums = {place: code.variable(code.zero) for place in product(range(_ROWS), range(2))}

    def add_pair_of_terms(left: Any, right: Any) -> None:
        columns = [builder.bitcast(code.load(code.at(right, j, strip_bytes)), _WORDS) for j in range(2)]
        for (i, j), total in sums.items():
            word = code.spread(builder.load(code.pointer(code.at(left, i, ROW_BYTES), I32)))
            operands = builder.load(total), columns[j], word
            builder.store(code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", code.vector, *operands), total)

    with code.loop(I64(2)) as strip, code.loop(I64(SIDE // _ROWS)) as group:
        rows = code.at(code.at(a, strip, strip_bytes), group, _ROWS * ROW_BYTES)
        corner = code.at(out, code.at(builder.mul(strip, I64(SIDE)), group, _ROWS), out_step)
        places = {(i, j): code.at(code.at(corner, i, out_step), j, ROW_BYTES) for i, j in sums}
        for place, total in sums.items():
            code.prefetch(places[place], 1)
            builder.store(code.zero, total)
        with code.loop(tiles) as tile, code.loop(I64(SIDE)) as pair:
            left, right = (code.at(each, tile, TILE_BYTES) for each in (rows, b))
            add_pair_of_terms(code.at(left, pair, code.itemsize), code.at(right, pair, ROW_BYTES))
        with builder.if_then(code.is_set(add)):
            for place, total in sums.items():
                builder.store(builder.fadd(builder.load(total), code.load(places[place])), total)
        for place, total in sums.items():
            code.store(builder.load(total), places[place])
