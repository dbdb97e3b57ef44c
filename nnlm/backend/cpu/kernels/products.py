"""Matrix products. A panel of b, one tile wide, stays in cache while a block of a's rows passes over it."""

# ruff: noqa: RUF005 (Numba joins tuples only with +)

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnlm.backend.cpu.kernels import tiles
from nnlm.backend.cpu.kernels.jit import Floats, Part, kernel
from nnlm.backend.cpu.kernels.tiles import DOT_COLUMNS, DOT_ROWS, PANEL_STEP, TILE_ROWS, TILE_VECTORS
from nnlm.backend.cpu.kernels.vectors import I64, LINE, VECTOR_BYTES, VectorCode
from nnlm.compiler.library import helper

_DEPTH = 512  # the most terms of the sum in a panel
_BLOCK_BYTES = 8192 * VECTOR_BYTES  # of a. It must fit the second cache, which is larger with wider vectors
_THIN = 24  # for so few rows, copying b would cost more than it saves
_PANEL_BYTES = (_DEPTH + 16) * PANEL_STEP


def tile_function(write: Callable[..., None]) -> Any:
    """A function of `tiles` for compiled code, called with an array or a number of its type, and integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        real = getattr(signature.args[0], "dtype", signature.args[0])
        function = cgutils.get_or_insert_function(builder.module, kind, f"{write.__name__}_{real}")
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")  # it needs all the registers
            own = ir.IRBuilder(function.append_basic_block())
            write(VectorCode(own, context.get_value_type(real)), *function.args)
            own.ret_void()
        builder.call(function, arguments)

    return intrinsic(
        lambda _, like, numbers: (types.void(like, types.UniTuple(types.int64, len(numbers))), generate)
    )


_multiply_tile, _dot_tile = tile_function(tiles.multiply_tile), tile_function(tiles.dot_tile)
_copy_panel, _transpose_panel = tile_function(tiles.copy_panel), tile_function(tiles.transpose_panel)
_finish_tile, _mirror_square = tile_function(tiles.finish_tile), tile_function(tiles.mirror_square)


@helper
def address_of(x: Floats, row: int, column: int) -> int:
    return int(np.int64(x.ctypes.data) + row * x.strides[0] + column * x.itemsize)


@helper
def even_share(left: int, most: int) -> int:
    """The size of the next piece, if what is left is cut evenly into as few as possible."""
    return -(-left // -(-left // most))


@helper
def _prefetch_of_a(a: Floats, flip_a: int, at: int, tile: int, terms: int) -> tuple[int, int]:
    """What to prefetch for the tiles that follow. The processor finds long rows by itself."""
    if flip_a:  # two tiles share each line
        return at + LINE + tile % 2 * (terms // 2) * a.strides[0], a.strides[0]
    return at + TILE_ROWS * a.strides[0], 2 * TILE_ROWS * a.itemsize if terms == a.shape[1] else 0


@helper
def _prefetch_of_b(b: Floats, flip_b: int, at: int, tile: int, terms: int) -> tuple[int, int]:
    """This tile's share of the next panel, which starts `at` there."""
    lines = -(-PANEL_STEP // LINE)
    if not flip_b and tile < 2 * lines:
        return at + tile // lines * (terms // 2) * b.strides[0] + tile % lines * LINE, b.strides[0]
    rows = 2 if terms == b.shape[1] else 1  # whole ones follow each other
    if flip_b and tile * rows * b.itemsize < PANEL_STEP:
        return at + tile * rows * b.strides[0], 2 * rows * b.itemsize
    return at, 0


@kernel
def thin_gemm(
    part: Part, a: Floats, b: Floats, out: Floats, add: int, bias: int, relu: int,
    top: int, bottom: int, left: int, right: int, scratch: int, scratch_step: int,
) -> None:  # fmt: skip
    """`gemm` for a b' with few rows, where transposing b would take longer than the product."""
    size, scratch = out.itemsize, scratch + part[0] * scratch_step
    for j in range(left, right, VECTOR_BYTES // size):
        width = min(VECTOR_BYTES // size, right - j)
        for i in range(top, bottom, DOT_ROWS):
            rows = min(DOT_ROWS, bottom - i)
            for c in range(0, width, DOT_COLUMNS):
                from_a, from_b = (address_of(a, i, 0), a.strides[0]), (address_of(b, j + c, 0), b.strides[0])
                _dot_tile(out, (rows, width - c) + from_a + from_b + (a.shape[1], scratch + c * size))
            ending = address_of(out, i, j), out.strides[0], add, bias and bias + j * size, relu
            _finish_tile(out, (rows, width, scratch) + ending)


@kernel
def gemm(
    part: Part, a: Floats, b: Floats, out: Floats, flip_a: int, flip_b: int, lower: int,
    add: int, bias: int, relu: int,
    top: int, bottom: int, left: int, right: int, scratch: int, scratch_step: int,
) -> None:  # fmt: skip
    """out[top:bottom, left:right]. `bias` is an address or 0, and `scratch` that of the first thread's.

    With `lower`, it may leave out what lies above the diagonal.
    """
    inner, size, lanes = b.shape[flip_b], out.itemsize, VECTOR_BYTES // out.itemsize
    sums = scratch + part[0] * scratch_step
    panel = sums + TILE_ROWS * PANEL_STEP
    crowded = not flip_b and b.strides[0] % 2048 == 0  # a panel's rows then share few places in the cache
    depth = even_share(max(inner, 1), _DEPTH // 2 if crowded else _DEPTH)
    block = TILE_ROWS * even_share(
        max(1, -(-(bottom - top) // TILE_ROWS)), _BLOCK_BYTES // (depth * size * TILE_ROWS)
    )
    # Rows that are far apart, or not aligned, crowd the cache.
    b_is_handy = bottom - top <= _THIN or (
        b.strides[0] < 2048 and (b.strides[0] | address_of(b, 0, left)) % VECTOR_BYTES == 0
    )

    for first in range(top, bottom, block):
        for k in range(0, max(inner, 1), depth):
            terms, last = min(depth, inner - k), k + depth >= inner
            j = left
            while j < right:
                # 1. The panel: b[k : k + terms, j : j + width].
                vectors = even_share(-(-(right - j) // lanes), TILE_VECTORS)
                width = min(vectors * lanes, right - j)
                at_b, b_step = panel, PANEL_STEP
                if flip_b:
                    _transpose_panel(out, (terms, width, address_of(b, j, k), b.strides[0], panel))
                elif b_is_handy and width == vectors * lanes:
                    at_b, b_step = address_of(b, k, j), b.strides[0]
                else:
                    _copy_panel(out, (terms, width, address_of(b, k, j), b.strides[0], panel))
                next_j, next_k = (j + width, k) if j + width < right else (left, 0 if last else k + depth)
                next_b = address_of(b, next_j, next_k) if flip_b else address_of(b, next_k, next_j)
                shift = bias + j * size if last and bias else 0

                # 2. The block's tiles. The first panel brings a into the cache.
                for i in range(first, min(bottom, first + block), TILE_ROWS):
                    rows, tile = min(TILE_ROWS, bottom - i), (i - first) // TILE_ROWS
                    columns = min(width, -(-(i + rows - j) // lanes) * lanes) if lower else width
                    if columns <= 0:
                        continue
                    if flip_a:
                        form, at_a = tiles.FLIPPED, address_of(a, k, i)
                    else:
                        form, at_a = tiles.STRAIGHT, address_of(a, i, k)
                    a_step = a.strides[0]
                    ahead_a = _prefetch_of_a(a, flip_a, at_a, tile, terms) if j == left else (sums, 0)
                    ahead_b = _prefetch_of_b(b, flip_b, next_b, tile, terms)
                    copy = panel + _PANEL_BYTES + (i - first) * terms * size
                    if flip_a and rows == TILE_ROWS and j > left:
                        at_a, a_step = copy, TILE_ROWS * size
                    elif flip_a and rows == TILE_ROWS and j + width < right:
                        form = tiles.FLIPPED_AND_COPIED
                    ending = address_of(out, i, j), out.strides[0], add | k, shift, relu if last else 0
                    whole = rows == TILE_ROWS and columns == TILE_VECTORS * lanes
                    operands = at_a, a_step, at_b, b_step, terms, 0 if whole else sums, copy
                    shape = rows, -(-columns // lanes), form
                    _multiply_tile(out, shape + operands + ahead_a + ahead_b + ending)
                    if not whole:
                        _finish_tile(out, (rows, columns, sums) + ending)
                j += width


@kernel
def mirror(part: Part, x: Floats) -> None:
    """Make x symmetric, from its lower triangle."""
    lanes = VECTOR_BYTES // x.itemsize
    for top in range(part[0] * lanes, len(x), part[1] * lanes):
        for left in range(0, top + 1, lanes):
            _mirror_square(x, (address_of(x, 0, 0), x.strides[0], len(x), top, left))
