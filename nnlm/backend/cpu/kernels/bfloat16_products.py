"""Matrix products in bfloat16. Both operands are rounded as they are copied; sums stay float32."""

from nnlm.backend.cpu.bfloat16 import has_amx
from nnlm.backend.cpu.kernels import amx_tiles, bfloat16_tiles
from nnlm.backend.cpu.kernels.bfloat16_tiles import SIDE, TERMS, TILE_BYTES
from nnlm.backend.cpu.kernels.jit import Floats, Part, inline, kernel
from nnlm.backend.cpu.kernels.products import PANEL_STEP, address_of, even_share, finish_tile, tile_function

_WIDTH = 2 * SIDE  # of a square of the result
_MOST_TILES = 16  # in a strip, so that two of b's stay in the first cache
_BLOCK_BYTES = 512 << 10  # of a's strips, which stay in the second

_unit = amx_tiles if has_amx() else bfloat16_tiles
_begin, _end = tile_function(_unit.begin), tile_function(_unit.end)
_pack_strip, _multiply_strips = tile_function(bfloat16_tiles.pack_strip), tile_function(_unit.multiply_strips)


@inline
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
    _end(out, (0,))
