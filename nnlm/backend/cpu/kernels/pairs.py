"""The innermost parts of a product in bfloat16, written as those of `tiles` are. `bfloat16` joins them.

The processor multiplies words, each of which holds a pair of neighboring terms of a sum. A strip has the
words of 16 lines (columns of b, or rows of a), as one vector for each pair. 16 such vectors are a square.
An array comes as its address, its step from row to row, and its itemsize, which is 2 or 4.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import ir

from nnlm.backend.cpu.kernels.tiles import finished, floor_of, shift_of
from nnlm.backend.cpu.kernels.vectors import I32, I64, LINE, VectorCode
from nnlm.compiler.bfloat16 import HALF

SIDE, TERMS, ROW_BYTES = 16, 32, 64  # of a square
SQUARE_BYTES = SIDE * ROW_BYTES
TILE_ROWS, TILE_VECTORS = 8, 3  # 24 independent sums keep two units busy, whose latency is 6 cycles
OWN_LIST_BYTES = 8 * TILE_ROWS * (TILE_VECTORS + 1)
_I8, _HALVES, _WORDS = ir.IntType(8), ir.VectorType(HALF, TERMS), ir.VectorType(I32, SIDE)
_LEFT, _RIGHT = 4, 6  # AMX's tile registers; the first four hold the sums
_ROWS_AHEAD = 8  # that packing prefetches


def _if_narrow(code: VectorCode, itemsize: Any) -> Iterator[bool]:
    return code.both_ways(code.builder.icmp_signed("==", itemsize, I64(2)))


def _halves(code: VectorCode, places: list[tuple[Any, Any]], narrow: bool) -> Any:
    """32 numbers in bfloat16, from two addresses, each with its mask."""
    if narrow:
        kind, name = ir.VectorType(HALF, SIDE), "llvm.masked.load.v16i16.p0"
        first, second = (
            code.intrinsic(name, kind, code.pointer(at, kind), I32(2), mask, kind(None))
            for at, mask in places
        )
        return code.shuffle(first, second, range(TERMS))
    first, second = (code.load(*place) for place in places)
    return code.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)


def _if_below(code: VectorCode, index: Any, stop: Any, count: Any) -> Any:
    return code.builder.select(code.builder.icmp_signed("<", index, stop), count, I64(0))


def interleave_rows(
    code: VectorCode, x: Any, step: Any, itemsize: Any, terms: Any, lines: Any, strips: Any, strip_step: Any
) -> None:
    """Make strips of an array that has a row for each term. Zeros fill them up to whole squares."""
    builder, every_lane = code.builder, code.first_lanes(I64(SIDE))
    whole = builder.udiv(lines, I64(SIDE))
    picks = [k // 2 + k % 2 * SIDE for k in range(TERMS)]
    for narrow in _if_narrow(code, itemsize):
        with code.loop(builder.mul(code.pieces(terms, TERMS), I64(SIDE))) as pair:
            rows = [code.at(I64(k), pair, 2) for k in range(2)]

            def write(strip: Any, masks: list[Any], rows: Any = rows, narrow: bool = narrow) -> None:
                starts = [code.at(code.at(x, row, step), strip, SIDE * (2 if narrow else 4)) for row in rows]
                for start in starts:
                    code.prefetch(code.at(start, _ROWS_AHEAD, step), level=1)
                halves = _halves(code, list(zip(starts, masks, strict=True)), narrow)
                words = builder.bitcast(code.shuffle(halves, halves, picks), code.vector)
                code.store(words, code.at(code.at(strips, strip, strip_step), pair, ROW_BYTES))

            unmasked = _if_below(code, rows[1], terms, whole)
            with code.loop(unmasked) as strip:
                write(strip, [every_lane] * 2)
            with code.loop(builder.sub(code.pieces(lines, SIDE), unmasked)) as later:
                strip = builder.add(unmasked, later)
                left = code.at(lines, strip, -SIDE)
                write(strip, [code.first_lanes(_if_below(code, row, terms, left)) for row in rows])


def round_rows(
    code: VectorCode, x: Any, step: Any, itemsize: Any, terms: Any, lines: Any,
    out: Any, line_step: Any, square_step: Any,
) -> None:  # fmt: skip
    """Copy an array that has a row for each line, 32 terms at a time. The last are filled up with zeros."""
    builder = code.builder
    whole, rest = builder.udiv(terms, I64(TERMS)), builder.urem(terms, I64(TERMS))
    for narrow in _if_narrow(code, itemsize):
        with code.loop(lines) as line:

            def write(square: Any, count: Any, size: int = 2 if narrow else 4) -> None:
                start = code.at(code.at(x, line, step), square, TERMS * size)
                places = [
                    (code.at(start, k, size), code.first_lanes(code.at(count, k, -1))) for k in (0, SIDE)
                ]
                words = builder.bitcast(_halves(code, places, size == 2), code.vector)
                code.store(words, code.at(code.at(out, line, line_step), square, square_step))

            with code.loop(whole) as square:
                write(square, I64(TERMS))
            with builder.if_then(code.is_set(rest)):
                write(whole, rest)


def transpose_squares(code: VectorCode, strip: Any, squares: Any) -> None:
    with code.loop(squares) as square:
        places = [code.at(code.at(strip, square, SQUARE_BYTES), i, ROW_BYTES) for i in range(SIDE)]
        for row, place in zip(code.transposed(list(map(code.load, places))), places, strict=True):
            code.store(row, place)


def _finish(
    code: VectorCode, totals: list[list[Any]], rows: Any, columns: Any, before: Any, before_step: Any,
    before_size: Any, out: Any, out_step: Any, out_size: Any, bias: Any, relu: Any,
) -> None:  # fmt: skip
    """out = the variables `totals`, plus `before` and `bias` unless their address is 0; then perhaps a ReLU.

    Missing rows repeat the last, so they store the same numbers in the same place.
    """
    builder, width = code.builder, len(totals[0])
    masks = [*[None] * (width - 1), code.first_lanes(code.at(columns, width - 1, -SIDE))]

    def places(x: Any, step: Any, narrow: bool) -> Iterator[tuple[Any, Any, Any]]:
        for start, row in zip(code.rows(x, step, I64(0), rows, len(totals)), totals, strict=True):
            for v, total in enumerate(row):
                yield total, code.at(start, v, SIDE * (2 if narrow else 4)), masks[v]

    with builder.if_then(code.is_set(before)):
        for narrow in _if_narrow(code, before_size):
            for total, place, mask in places(before, before_step, narrow):
                builder.store(builder.fadd(builder.load(total), code.load(place, mask, narrow)), total)
    with builder.if_then(code.is_set(builder.or_(bias, relu))):
        floor = floor_of(code, relu)
        for v, column in enumerate(zip(*totals, strict=True)):
            shift = shift_of(code, bias, v * ROW_BYTES, masks[v])
            for total in column:
                builder.store(finished(code, builder.load(total), None, shift, floor), total)
    for narrow in _if_narrow(code, out_size):
        for total, place, mask in places(out, out_step, narrow):
            code.store(builder.load(total), place, mask, narrow)


def _each_shape(code: VectorCode, rows: Any, columns: Any, most_vectors: int) -> Iterator[tuple[int, int]]:
    """Has a `for` loop's body written for each height and width of a tile. The least that fits is run."""
    builder, half = code.builder, TILE_ROWS // 2
    done = builder.append_basic_block()
    choice = builder.switch(code.at(code.pieces(rows, half), code.pieces(columns, SIDE), 2), done)
    for halves, width in product((1, 2), range(1, most_vectors + 1)):
        builder.position_at_end(builder.append_basic_block())
        choice.add_case(I64(halves + 2 * width), builder.block)
        yield halves * half, width
        builder.branch(done)
    builder.position_at_end(done)


def _list_eight(code: VectorCode, out: Any, start: Any, step: Any) -> None:
    builder, kind = code.builder, ir.VectorType(I64, 8)
    starts, steps = (
        code.shuffle(builder.insert_element(kind(None), x, I32(0)), kind(None), [0] * 8)
        for x in (start, step)
    )
    addresses = builder.add(starts, builder.mul(steps, kind(list(range(8)))))
    builder.store(addresses, code.pointer(out, kind), align=8)


def list_cache_lines(code: VectorCode, out: Any, x: Any, step: Any, rows: Any, count: Any) -> None:
    """Write the addresses of so many cache lines of each row. Up to seven more follow them."""
    with code.loop(rows) as row, code.loop(code.pieces(count, 8)) as group:
        place = code.at(out, code.at(code.builder.mul(row, count), group, 8), 8)
        _list_eight(code, place, code.at(code.at(x, row, step), group, 8 * LINE), I64(LINE))


def _add_pair(code: VectorCode, totals: list[list[Any]], lefts: list[Any], rights: list[Any]) -> None:
    """Each word at `lefts` is spread over each vector at `rights`."""
    builder = code.builder
    vectors = [builder.bitcast(code.load(place), _WORDS) for place in rights]
    for place, row in zip(lefts, totals, strict=True):
        word = code.spread(builder.load(code.pointer(place, I32), align=2))
        for total, vector in zip(row, vectors, strict=True):
            operands = builder.load(total), vector, word
            builder.store(code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", code.vector, *operands), total)


def multiply_tile(
    code: VectorCode, rows: Any, columns: Any, a: Any, row_step: Any, pair_step: Any,
    b: Any, strip_step: Any, pairs: Any, wanted: Any, wanted_stop: Any, *ending: Any,
) -> None:  # fmt: skip
    """A tile of sums stays in AVX-512's registers. `ending` is as for `_finish`.

    Meanwhile it prefetches the addresses listed from `wanted` on, at an even pace, as a burst would stall it.
    It writes the list's first OWN_LIST_BYTES itself, for the tile below.
    """
    builder, (*_, out, out_step, out_size, _, _) = code.builder, ending
    for v in range(TILE_VECTORS + 1):  # rows need not start with a cache line
        corner = code.at(code.at(out, TILE_ROWS, out_step), v * SIDE, out_size)
        _list_eight(code, code.at(wanted, v, LINE), corner, out_step)
    count = builder.udiv(builder.sub(wanted_stop, wanted), I64(8))
    pace = builder.udiv(builder.shl(count, I64(16)), builder.or_(pairs, I64(1)))  # in 65,536ths of an address
    for height, width in _each_shape(code, rows, columns, TILE_VECTORS):
        totals = [[code.variable(code.zero) for _ in range(width)] for _ in range(height)]
        starts = code.rows(a, row_step, I64(0), rows, height)
        with code.loop(pairs) as pair:
            entry = code.at(wanted, builder.lshr(builder.mul(pair, pace), I64(16)), 8)
            code.prefetch(builder.load(code.pointer(entry, I64)), level=1)
            rights = [code.at(code.at(b, v, strip_step), pair, ROW_BYTES) for v in range(width)]
            _add_pair(code, totals, [code.at(start, pair, pair_step) for start in starts], rights)
        _finish(code, totals, rows, columns, *ending)


def finish_tile(code: VectorCode, rows: Any, columns: Any, sums: Any, step: Any, *ending: Any) -> None:
    """`_finish` for a tile of sums that AMX has left in memory."""
    for height, width in _each_shape(code, rows, columns, 2):
        starts = code.rows(sums, step, I64(0), rows, height)
        totals = [
            [code.variable(code.load(code.at(at, v, ROW_BYTES))) for v in range(width)] for at in starts
        ]
        _finish(code, totals, rows, columns, *ending)


def _amx(code: VectorCode, name: str, *tiles: int, at: Any = None, step: Any = None) -> None:
    memory = [] if at is None else [code.pointer(at, _I8)] + ([] if step is None else [step])
    code.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *map(_I8, tiles), *memory)


def begin_amx(code: VectorCode, room: Any) -> None:
    """Give all eight tile registers their full size. `room` is 64 bytes to work in."""
    settings = [1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
    kind = ir.VectorType(_I8, len(settings))
    code.builder.store(kind(settings), code.pointer(room, kind), align=1)
    _amx(code, "ldtilecfg", at=room)


def end_amx(code: VectorCode, _: Any) -> None:
    """So that the system need not save the tiles whenever it switches threads."""
    _amx(code, "tilerelease")


def multiply_on_amx(
    code: VectorCode,
    a: Any,
    a_step: Any,
    b: Any,
    b_step: Any,
    squares: Any,
    out: Any,
    out_step: Any,
    add: Any,
) -> None:
    """32 by 32 float32s of `out`, from two strips of each operand. A square of a has a row for each line."""
    quarters = list(product(range(2), range(2)))
    places = [code.at(code.at(out, SIDE * i, out_step), j, ROW_BYTES) for i, j in quarters]
    for adds in code.both_ways(code.is_set(add)):
        for sums, place in enumerate(places):
            if adds:
                _amx(code, "tileloadd64", sums, at=place, step=out_step)
            else:
                _amx(code, "tilezero", sums)
    with code.loop(squares) as square:

        def load(register: int, strip: Any, instruction: str = "tileloadd64") -> None:
            _amx(code, instruction, register, at=code.at(strip, square, SQUARE_BYTES), step=I64(ROW_BYTES))

        for sums, (i, j) in enumerate(quarters):
            if j == 0:  # read once, so it should not push b out of the cache
                load(_LEFT + i, code.at(a, i, a_step), "tileloaddt164")
            if i == 0:
                load(_RIGHT + j, code.at(b, j, b_step))
            _amx(code, "tdpbf16ps", sums, _LEFT + i, _RIGHT + j)
    for sums, place in enumerate(places):
        _amx(code, "tilestored64", sums, at=place, step=out_step)
