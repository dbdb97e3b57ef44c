"""Matrix products in bfloat16, with AVX-512 or with the AMX unit of recent Xeons. Sums stay float32.

The loops are those of `products`, and `pairs` explains words, squares and strips. Whether an array holds
float32 or bfloat16 is only known when it runs, so that one compiled kernel serves every mix.
"""

# ruff: noqa: RUF005 (Numba joins tuples only with +)

from typing import TypeAlias

import numpy as np

from nnlm.backend.codes import Lines, Operand
from nnlm.backend.cpu.kernels import pairs
from nnlm.backend.cpu.kernels.jit import Part, kernel, share
from nnlm.backend.cpu.kernels.pairs import OWN_LIST_BYTES, ROW_BYTES, SIDE, SQUARE_BYTES, TERMS, TILE_ROWS
from nnlm.backend.cpu.kernels.products import even_share, tile_function
from nnlm.backend.cpu.kernels.vectors import LINE
from nnlm.compiler.library import helper
from nnlm.compiler.target import has_amx

_HAS_AMX = has_amx()
_ROWS, _STRIPS = (2 * SIDE, 2) if _HAS_AMX else (TILE_ROWS, pairs.TILE_VECTORS)  # of a tile
_ROOM = 4 * SQUARE_BYTES  # for a tile on its way out of AMX, or else for a list of what to prefetch
_SUMS_STEP = 2 * ROW_BYTES
_PANELS_AHEAD = 4  # so many of a block's last panels prefetch the next block
_LEAST_LINES = 24  # that a tile prefetches of an operand, if any, since listing them has a fixed cost
_REAL = np.float32(0)

_Numbers: TypeAlias = tuple[int, ...]

_interleave_rows, _round_rows = tile_function(pairs.interleave_rows), tile_function(pairs.round_rows)
_transpose_squares = tile_function(pairs.transpose_squares)
_list_cache_lines = tile_function(pairs.list_cache_lines)
_multiply_tile, _finish_tile = tile_function(pairs.multiply_tile), tile_function(pairs.finish_tile)
_begin_amx, _end_amx = tile_function(pairs.begin_amx), tile_function(pairs.end_amx)
_multiply_on_amx = tile_function(pairs.multiply_on_amx)


@helper
def _address(x: Operand, line: int, term: int) -> int:
    if x.lines == Lines.STRIPS:
        return x.address + line // SIDE * x.step + term // 2 * ROW_BYTES
    row, column = (line, term) if x.lines == Lines.ROWS else (term, line)
    return x.address + row * x.step + column * x.itemsize


@helper
def _pack(x: Operand, line: int, lines: int, k: int, terms: int, strips: int, step: int, turn: bool) -> None:
    """Make strips of so many lines and terms. With `turn`, their squares have a row for each line."""
    if x.lines == Lines.COLUMNS:
        _interleave_rows(_REAL, (_address(x, line, k), x.step, x.itemsize, terms, lines, strips, step))
    for first in range(0, lines, SIDE):
        strip = strips + first // SIDE * step
        if x.lines == Lines.ROWS:
            source = _address(x, line + first, k), x.step, x.itemsize, terms, min(SIDE, lines - first)
            _round_rows(_REAL, source + (strip, ROW_BYTES, SQUARE_BYTES))
        if turn != (x.lines == Lines.ROWS):
            _transpose_squares(_REAL, (strip, -(-terms // TERMS)))


@kernel
def pack_strips(part: Part, b: Operand, lines: int, terms: int, out: Operand) -> None:
    start, stop = share(lines, part, SIDE)
    _pack(b, start, stop - start, 0, terms, _address(out, start, 0), out.step, False)


@helper
def _region(x: Operand, line: int, lines: int, k: int, terms: int, tiles: int) -> _Numbers:
    """Memory for so many tiles to prefetch: its address, step, rows, cache lines a row, and rows a tile."""
    rows, columns = (lines, terms) if x.lines == Lines.ROWS else (terms, lines)
    address = _address(x, line, k)
    count = -(-columns * x.itemsize // LINE) + ((address | x.step) % LINE != 0)
    return (
        address,
        x.step,
        0 if x.lines == Lines.STRIPS else rows,
        count,
        max(-(-rows // tiles), _LEAST_LINES // max(count, 1)),
    )


@helper
def _want(region: _Numbers, tile: int, start: int, end: int) -> int:
    """Add a tile's share of the region to a list of addresses, if there is room. Returns its new end."""
    address, step, rows, count, each = region
    rows = min(each, rows - tile * each)
    if tile < 0 or rows <= 0 or end + 8 * rows * count > start + _ROOM - LINE:
        return end
    _list_cache_lines(_REAL, (end, address + tile * each * step, step, rows, count))
    return end + 8 * rows * count


@helper
def _tile_on_amx(rows: int, columns: int, operands: _Numbers, sums: int, ending: _Numbers) -> None:
    before, before_step, before_size, out, out_step, out_size, bias, relu = ending
    if rows == columns == _ROWS and out_size == 4 and (before == 0 or before == out) and not (bias or relu):
        _multiply_on_amx(_REAL, operands + (out, out_step, before))
        return
    _multiply_on_amx(_REAL, operands + (sums, _SUMS_STEP, 0))
    for i in range(0, rows, TILE_ROWS):
        source = min(TILE_ROWS, rows - i), columns, sums + i * _SUMS_STEP, _SUMS_STEP
        added = before and before + i * before_step, before_step, before_size
        _finish_tile(_REAL, source + added + (out + i * out_step, out_step, out_size, bias, relu))


@kernel
def bfloat16_gemm(
    part: Part, a: Operand, b: Operand, out: Operand, unfinished: Operand,
    inner: int, depth: int, height: int, lower: int, add: int, bias: int, relu: int,
    top: int, bottom: int, left: int, right: int, scratch: int, scratch_step: int,
) -> None:  # fmt: skip
    """As `gemm`, in blocks of `height` rows and `depth` terms. Between those, sums wait in `unfinished`."""
    # From strip to strip, and from row to row, in scratch. The extra line spreads them over the cache.
    step, row_step = depth // 2 * ROW_BYTES + LINE, 2 * depth + LINE
    room = scratch + part[0] * scratch_step
    panel = room + _ROOM
    block = panel + _STRIPS * step
    panels = -(-(right - left) // (_STRIPS * SIDE))
    if _HAS_AMX:
        _begin_amx(_REAL, (room,))
    for first in range(top, bottom, height):
        stop = min(bottom, first + height)
        tiles = -(-(stop - first) // _ROWS)
        for k in range(0, max(inner, 1), depth):
            terms, last = min(depth, inner - k), k + depth >= inner
            squares = -(-terms // TERMS)
            before, target = unfinished if k else out, out if last else unfinished

            # 1. The block of a. AVX-512 reads rows of bfloat16 where they are.
            in_strips = _HAS_AMX or a.lines == Lines.COLUMNS
            in_place = not in_strips and a.itemsize == 2 and terms % 2 == 0
            if in_strips:
                _pack(a, first, stop - first, k, terms, block, step, _HAS_AMX)
            next_i, next_k = (stop, 0) if last else (first, k + depth)
            fetching = max(1, min(panels, _PANELS_AHEAD)) * tiles
            next_a = _region(a, next_i, min(height, bottom - next_i), next_k, terms, fetching)
            j, turn = left, fetching - panels * tiles

            while j < (min(right, stop) if lower else right):
                # 2. The panel of b.
                width = min(SIDE * even_share(-(-(right - j) // SIDE), _STRIPS), right - j)
                at_b, b_step = panel, step
                if b.lines == Lines.STRIPS:
                    at_b, b_step = _address(b, j, k), b.step
                else:
                    _pack(b, j, width, k, terms, panel, step, False)
                next_j = j + width if j + width < right else left
                next_b = _region(b, next_j, _STRIPS * SIDE, k if next_j > j else next_k, terms, tiles)
                shift = bias + 4 * j if last and bias else 0

                # 3. The block's tiles.
                for i in range(first, stop, _ROWS):
                    rows, row = min(_ROWS, stop - i), i - first
                    at_a, a_steps = block + row * row_step, (row_step, 4)
                    if in_strips or a.lines == Lines.STRIPS:
                        strip = block + row // SIDE * step if in_strips else _address(a, i, k)
                        at_a, a_steps = strip + (row if in_strips else i) % SIDE * 4, (4, ROW_BYTES)
                    elif in_place:
                        at_a, a_steps = _address(a, i, k), (a.step, 4)
                    elif j == left:
                        source = _address(a, i, k), a.step, a.itemsize, terms, rows
                        _round_rows(_REAL, source + (at_a, row_step, ROW_BYTES))
                    columns = min(width, i + rows - j) if lower else width
                    if columns <= 0:
                        continue
                    added = _address(before, i, j) if add or k else 0, before.step, before.itemsize
                    stored = _address(target, i, j), target.step, target.itemsize
                    ending = added + stored + (shift, relu if last else 0)
                    if _HAS_AMX:
                        _tile_on_amx(rows, columns, (at_a, step, at_b, b_step, squares), room, ending)
                        continue
                    end = _want(next_b, row // _ROWS, room, room + OWN_LIST_BYTES)
                    end = _want(next_a, turn + row // _ROWS, room, end)
                    operands = (at_a,) + a_steps + (at_b, b_step, -(-terms // 2))
                    _multiply_tile(_REAL, (rows, columns) + operands + (room, end) + ending)
                j, turn = j + width, turn + tiles
    if _HAS_AMX:
        _end_amx(_REAL, (0,))
