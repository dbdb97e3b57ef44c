"""The innermost parts of a matrix product, written for a processor's vectors. `products` puts them together.

Each function writes the code of one part. Its arguments are 64-bit integers: addresses, counts, and steps in
bytes. `sums` is a tile on its way out: TILE_ROWS rows, each with room for TILE_VECTORS vectors.
"""

from itertools import product
from typing import Any

from nnlm.backend.cpu.kernels.vectors import I64, LINE, REGISTERS, VECTOR_BYTES, VectorCode

TILE_ROWS, TILE_VECTORS = REGISTERS.tile_rows, REGISTERS.tile_vectors
PANEL_STEP = TILE_VECTORS * VECTOR_BYTES  # from row to row, in a panel and in `sums`
DOT_ROWS, DOT_COLUMNS = 4, REGISTERS.in_all // 8
# How a tile finds `a`. A whole tile may copy a flipped one meanwhile, to read it faster next time.
STRAIGHT, FLIPPED, FLIPPED_AND_COPIED = range(3)


def finished(code: VectorCode, value: Any, before: Any, shift: Any, floor: Any) -> Any:
    builder = code.builder
    value = builder.fadd(value if before is None else builder.fadd(value, before), shift)
    return builder.select(builder.fcmp_ordered("<", value, floor), floor, value)  # NaN stays


def floor_of(code: VectorCode, relu: Any) -> Any:
    return code.spread(code.builder.select(code.is_set(relu), code.real(0.0), code.real(float("-inf"))))


def shift_of(code: VectorCode, bias: Any, offset: Any, mask: Any = None) -> Any:
    shift = code.variable(code.zero)
    with code.builder.if_then(code.is_set(bias)):
        code.builder.store(code.load(code.at(bias, 1, offset), mask), shift)
    return code.builder.load(shift)


def _finish_from_registers(
    code: VectorCode, totals: list[list[Any]], out: Any, out_step: Any, add: Any, bias: Any, relu: Any
) -> None:
    """`finish_tile` for a whole tile."""
    builder, floor = code.builder, floor_of(code, relu)
    for v, column in enumerate(zip(*totals, strict=True)):
        offset = v * VECTOR_BYTES
        shift = shift_of(code, bias, offset)
        for adds in code.both_ways(code.is_set(add)):
            for i, total in enumerate(column):
                target = code.at(code.at(out, 1, offset), i, out_step)
                before = code.load(target) if adds else None
                code.store(finished(code, builder.load(total), before, shift, floor), target)


def multiply_tile(
    code: VectorCode, rows: Any, vectors: Any, form: Any, a: Any, a_step: Any, b: Any, b_step: Any,
    inner: Any, sums: Any, copy: Any, next_a: Any, next_a_step: Any, next_b: Any, next_b_step: Any,
    *ending: Any,
) -> None:  # fmt: skip
    """sums = a b, or a' b. The tile stays in registers, and each number of a is spread over a row of b.

    Meanwhile it prefetches inner / 2 lines from next_a on, and as many from next_b on. With `sums` of 0, a
    whole tile goes straight out; `ending` is then the last five arguments of `finish_tile`.
    """
    builder = code.builder

    def write_tile(height: int, width: int, layout: int) -> None:
        whole = (height, width) == (TILE_ROWS, TILE_VECTORS)
        totals = [[code.variable(code.zero) for _ in range(width)] for _ in range(height)]
        row_step, inner_step = (a_step, code.itemsize) if layout == STRAIGHT else (code.itemsize, a_step)

        def add_term(k: Any) -> None:
            right = [code.load(code.at(code.at(b, k, b_step), v, VECTOR_BYTES)) for v in range(width)]
            for i, row in enumerate(totals):
                left = code.spread(code.load_one(code.at(code.at(a, i, row_step), k, inner_step)))
                for total, vector in zip(row, right, strict=True):
                    code.multiply_add(total, left, vector)
            if layout == FLIPPED_AND_COPIED:  # last, or LLVM would spread a's numbers from this load, slowly
                code.copy(code.at(a, k, a_step), code.at(copy, k, height * code.itemsize), height)

        for i, offset in product(range(height), range(0, width * VECTOR_BYTES, LINE)):
            code.prefetch(code.at(code.at(ending[0], i, ending[1]), 1, offset), level=1)

        # 1. Terms by fours if there is nothing to prefetch, then by pairs, then the last.
        fours = I64(0)
        if whole and layout != FLIPPED_AND_COPIED:
            prefetches = code.is_set(builder.or_(next_a_step, next_b_step))
            fours = builder.select(prefetches, fours, builder.ashr(inner, I64(2)))
            with code.loop(fours) as four:
                for k in range(4):
                    add_term(code.at(I64(k), four, 4))
        with code.loop(code.at(builder.ashr(inner, I64(1)), fours, -2)) as pair:
            code.prefetch(code.at(next_a, pair, next_a_step))
            code.prefetch(code.at(next_b, pair, next_b_step))
            for k in range(2):
                add_term(code.at(code.at(I64(k), pair, 2), fours, 4))
        with builder.if_then(code.is_set(builder.and_(inner, I64(1)))):
            add_term(builder.sub(inner, I64(1)))

        # 2. The sums leave the registers.
        for by_way_of_sums in code.both_ways(code.is_set(sums)):
            if by_way_of_sums:
                for i, v in product(range(height), range(width)):
                    place = code.at(sums, 1, i * PANEL_STEP + v * VECTOR_BYTES)
                    code.store(builder.load(totals[i][v]), place)
            elif whole:
                _finish_from_registers(code, totals, *ending)

    done = builder.append_basic_block()
    choice = builder.switch(code.at(code.at(form, rows, 3), vectors, 32), done)
    for height, width in product(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
        for layout in range(3 if height == TILE_ROWS else 2):
            builder.position_at_end(builder.append_basic_block())
            choice.add_case(I64(layout + 3 * height + 32 * width), builder.block)
            write_tile(height, width, layout)
            builder.branch(done)
    builder.position_at_end(done)


def dot_tile(
    code: VectorCode, rows: Any, columns: Any, a: Any, a_step: Any, b: Any, b_step: Any, inner: Any, sums: Any
) -> None:
    """sums = a b', as dot products of DOT_ROWS by DOT_COLUMNS rows. Missing rows repeat the last."""
    builder, width = code.builder, DOT_COLUMNS
    lefts, rights = code.rows(a, a_step, I64(0), rows, DOT_ROWS), code.rows(b, b_step, I64(0), columns, width)
    totals = [code.variable(code.zero) for _ in range(DOT_ROWS * width)]

    def add_terms(block: Any, mask: Any) -> None:
        right = [code.load(code.at(start, block, VECTOR_BYTES), mask) for start in rights]
        for i, start in enumerate(lefts):
            left = code.load(code.at(start, block, VECTOR_BYTES), mask)
            for j in range(width):
                code.multiply_add(totals[i * width + j], left, right[j])

    whole, rest = builder.udiv(inner, I64(code.lanes)), builder.urem(inner, I64(code.lanes))
    with code.loop(whole) as block:
        add_terms(block, None)
    with builder.if_then(code.is_set(rest)):
        add_terms(whole, code.first_lanes(rest))
    for first in range(0, len(totals), code.lanes):
        vector = code.sums([builder.load(total) for total in totals[first : first + code.lanes]])
        for lane in range(code.lanes):
            i, j = divmod(first + lane, width)
            target = code.at(sums, 1, i * PANEL_STEP + j * code.itemsize)
            code.store_one(builder.extract_element(vector, I64(lane)), target)


def finish_tile(
    code: VectorCode,
    rows: Any,
    columns: Any,
    sums: Any,
    out: Any,
    out_step: Any,
    add: Any,
    bias: Any,
    relu: Any,
) -> None:
    """out = sums, plus out with `add`, plus the bias unless its address is 0; and then a ReLU if asked."""
    builder, floor = code.builder, floor_of(code, relu)
    for offset, mask in code.each_vector(columns):
        shift = shift_of(code, bias, offset, mask)
        for adds in code.both_ways(code.is_set(add)):
            with code.loop(rows) as i:
                target = code.at(builder.add(out, offset), i, out_step)
                value = code.load(code.at(builder.add(sums, offset), i, PANEL_STEP))
                before = code.load(target, mask) if adds else None
                code.store(finished(code, value, before, shift, floor), target, mask)


def copy_panel(code: VectorCode, inner: Any, columns: Any, b: Any, b_step: Any, panel: Any) -> None:
    """panel = b, with rows as far apart as those of `sums`, and zeros up to a whole vector."""
    builder = code.builder
    with code.loop(inner) as k:
        for offset, mask in code.each_vector(columns):
            value = code.load(code.at(builder.add(b, offset), k, b_step), mask)
            code.store(value, code.at(builder.add(panel, offset), k, PANEL_STEP))


def transpose_panel(code: VectorCode, inner: Any, columns: Any, b: Any, b_step: Any, panel: Any) -> None:
    """The same for panel = b'. It writes whole squares, in which missing columns repeat the last."""
    builder, lanes = code.builder, code.lanes
    with code.loop(code.pieces(columns, lanes)) as v:
        starts = code.rows(b, b_step, builder.mul(v, I64(lanes)), columns, lanes)
        for offset, mask in code.each_vector(inner):
            square = code.transposed([code.load(builder.add(start, offset), mask) for start in starts])
            corner = code.at(code.at(panel, v, VECTOR_BYTES), offset, PANEL_STEP // code.itemsize)
            for k, vector in enumerate(square):
                code.store(vector, code.at(corner, k, PANEL_STEP))


def mirror_square(code: VectorCode, x: Any, step: Any, side: Any, top: Any, left: Any) -> None:
    """Copy a square of vectors from the lower triangle of x to the upper. It may overhang the last row."""
    builder = code.builder
    starts = code.rows(code.at(x, left, code.itemsize), step, top, side, code.lanes)
    corner = code.at(code.at(x, left, step), top, code.itemsize)
    rows, columns = builder.sub(side, top), builder.sub(side, left)
    inside = builder.and_(
        builder.icmp_signed("<", left, top), builder.icmp_signed(">=", rows, I64(code.lanes))
    )
    for whole in code.both_ways(inside):
        square = code.transposed(
            [code.load(at, None if whole else code.first_lanes(columns)) for at in starts]
        )
        for k, vector in enumerate(square):
            on_or_below = code.first_lanes(code.at(builder.sub(left, top), k + 1, 1))
            above = builder.and_(code.first_lanes(rows), builder.not_(on_or_below))
            code.store(vector, code.at(corner, k, step), None if whole else above)
