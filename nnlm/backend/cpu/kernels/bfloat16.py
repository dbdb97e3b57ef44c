"""Matrix products in bfloat16. Both operands are rounded as they are copied; sums stay float32.

A tile is 16 rows of 16 words. An operand's word holds two neighbouring terms of the sum. A tile of `a`
has a row for each of its rows, and a tile of `b` has a row for each pair of terms. A strip is the tiles of 16
rows of `a`, or of 16 columns of `b`, end to end. Functions that take `code` are written as those of `tiles`.
"""

from itertools import product
from typing import Any

from llvmlite import ir

from nnlm.backend.cpu.kernels.jit import Floats, Part, kernel
from nnlm.backend.cpu.kernels.products import address_of, even_share, finish_tile, tile_function
from nnlm.backend.cpu.kernels.tiles import PANEL_STEP
from nnlm.backend.cpu.kernels.vectors import I32, I64, VectorCode
from nnlm.compiler.library import helper
from nnlm.compiler.target import has_amx

SIDE, TERMS, ROW_BYTES = 16, 32, 64
TILE_BYTES = SIDE * ROW_BYTES
_I8, _HALVES, _WORDS = ir.IntType(8), ir.VectorType(ir.IntType(16), TERMS), ir.VectorType(I32, SIDE)
_ROWS = 8  # whose sums are in vector registers at once
_HAS_AMX = has_amx()
_LEFT, _RIGHT = 4, 6  # AMX's tile registers; the first four hold the sums
_WIDTH = 2 * SIDE  # of a square of the result
_MOST_TILES = 16  # in a strip, so that two of b's stay in the first cache
_BLOCK_BYTES = 512 << 10  # of a's strips, which stay in the second


def _rounded(code: VectorCode, first: Any, second: Any, interleave: bool) -> Any:
    halves = code.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)
    if interleave:
        halves = code.shuffle(halves, halves, [k // 2 + k % 2 * SIDE for k in range(TERMS)])
    return code.builder.bitcast(halves, code.vector)


def _write_strip(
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
        for turned in code.both_ways(code.is_set(turn)):
            for i, row in enumerate(code.transposed(words) if turned else words):
                code.store(row, code.at(code.at(strip, tile, TILE_BYTES), i, ROW_BYTES))

    with code.loop(code.pieces(inner, TERMS)) as tile:
        terms = code.at(inner, tile, -TERMS)
        full = (builder.icmp_signed(">=", count, I64(n)) for count, n in ((terms, TERMS), (lines, SIDE)))
        for whole in code.both_ways(builder.and_(*full)):
            for is_across in code.both_ways(code.is_set(across)):
                write_tile(tile, terms, is_across, whole)


def _multiply_on_avx(code: VectorCode, a: Any, b: Any, tiles: Any, out: Any, out_step: Any, add: Any) -> None:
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


def _amx(code: VectorCode, name: str, *tiles: int, at: Any = None, step: Any = None) -> None:
    memory = [] if at is None else [code.pointer(at, _I8)] + ([] if step is None else [step])
    code.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *map(_I8, tiles), *memory)


def _begin_amx(code: VectorCode, room: Any) -> None:
    """Give all eight tile registers their full size. `room` is 64 bytes to work in."""
    settings = [1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
    kind = ir.VectorType(_I8, len(settings))
    code.builder.store(kind(settings), code.pointer(room, kind), align=1)
    _amx(code, "ldtilecfg", at=room)


def _end_amx(code: VectorCode, _: Any) -> None:
    """So that the system need not save the tiles whenever it switches threads."""
    _amx(code, "tilerelease")


def _multiply_on_amx(code: VectorCode, a: Any, b: Any, tiles: Any, out: Any, out_step: Any, add: Any) -> None:
    """As `_multiply_on_avx`, on the AMX unit of recent Xeons."""
    quarters = list(product(range(2), range(2)))
    places = [code.at(code.at(out, SIDE * i, out_step), j, ROW_BYTES) for i, j in quarters]
    for adds in code.both_ways(code.is_set(add)):
        for sums, place in enumerate(places):
            if adds:
                _amx(code, "tileloadd64", sums, at=place, step=out_step)
            else:
                _amx(code, "tilezero", sums)
    with code.loop(tiles) as tile:

        def load(register: int, strips: Any, strip: int, instruction: str = "tileloadd64") -> None:
            address = code.at(strips, code.at(tile, strip, tiles), TILE_BYTES)
            _amx(code, instruction, register + strip, at=address, step=I64(ROW_BYTES))

        for sums, (i, j) in enumerate(quarters):
            if j == 0:
                load(_LEFT, a, i, "tileloaddt164")  # read once, so it should not push b out of the cache
            if i == 0:
                load(_RIGHT, b, j)
            _amx(code, "tdpbf16ps", sums, _LEFT + i, _RIGHT + j)
    for sums, place in enumerate(places):
        _amx(code, "tilestored64", sums, at=place, step=out_step)


_begin, _end, _pack_strip = tile_function(_begin_amx), tile_function(_end_amx), tile_function(_write_strip)
_multiply_strips = tile_function(_multiply_on_amx if _HAS_AMX else _multiply_on_avx)


@helper
def _pack(x: Floats, across: int, turn: int, line: int, stop: int, k: int, terms: int, strips: int) -> None:
    """Two strips, of the lines from `line` on and before `stop`."""
    for half in range(2):
        first, strip = line + half * SIDE, strips + half * -(-terms // TERMS) * TILE_BYTES
        corner = address_of(x, k, first) if across else address_of(x, first, k)
        _pack_strip(x, (corner, x.strides[0], stop - first, terms, across, turn, strip))


@kernel
def bfloat16_gemm(
    part: Part, a: Floats, b: Floats, out: Floats, flip_a: int, flip_b: int, add: int, bias: int, relu: int,
    top: int, bottom: int, left: int, right: int, scratch: int, scratch_step: int,
) -> None:  # fmt: skip
    """As `gemm`, for float32 arrays and a sum of at least one term."""
    inner, out_step = b.shape[flip_b], out.strides[0]
    sums = scratch + part[0] * scratch_step
    panel = sums + _WIDTH * PANEL_STEP
    block = panel + 2 * _MOST_TILES * TILE_BYTES
    most_tiles = even_share(-(-inner // TERMS), _MOST_TILES)
    squares = max(1, -(-(bottom - top) // _WIDTH))
    height = _WIDTH * even_share(squares, _BLOCK_BYTES // (2 * most_tiles * TILE_BYTES))

    if _HAS_AMX:
        _begin(out, (sums,))
    for first in range(top, bottom, height):
        for k in range(0, inner, most_tiles * TERMS):
            terms = min(most_tiles * TERMS, inner - k)
            tiles, last = -(-terms // TERMS), k + terms == inner
            for j in range(left, right, _WIDTH):
                _pack(b, 1 - flip_b, flip_b, j, right, k, terms, panel)
                for i in range(first, min(bottom, first + height), _WIDTH):
                    strips = block + (i - first) // SIDE * tiles * TILE_BYTES
                    if j == left:
                        _pack(a, flip_a, flip_a, i, bottom, k, terms, strips)
                    rows, columns, at = min(_WIDTH, bottom - i), min(_WIDTH, right - j), address_of(out, i, j)
                    if rows == columns == _WIDTH and not (last and (bias or relu)):
                        _multiply_strips(out, (strips, panel, tiles, at, out_step, add | k))
                    else:
                        _multiply_strips(out, (strips, panel, tiles, sums, PANEL_STEP, 0))
                        shift, floor = bias + j * out.itemsize if last and bias else 0, relu if last else 0
                        finish_tile(out, (rows, columns, sums, at, out_step, add | k, shift, floor))
    if _HAS_AMX:
        _end(out, (0,))
