"""The ways to lay threads over a kernel's work. The loops in common.cuh walk them."""

import math
from typing import NamedTuple

# The kernels know these.
WARP = 32
STRIP = 16  # the width of a block of `strips`, and its greatest height
TILE = 8  # frames that a thread of the FSMN filter has, or a block of attention
GRADIENT_TAPS = 8  # taps whose gradient it sums
ATTENTION_KEYS = 128  # the most threads in a block of attention, with a key each
FUSED_BLOCK = 128
SHARED_BYTES = 24 << 10  # of a block of the fused kernel
SLOTS = 120  # in its argument, which may have 4 KB

LARGEST_BLOCK = 512  # which leaves a thread 128 registers
MOST_BLOCKS = 65535  # in one direction; loops stride over the rest
_BLOCK = 256
_MOST_SUMMING_BLOCKS = 1024  # enough to fill a GPU; more would only add atomic additions


class Shape(NamedTuple):
    grid: tuple[int, int, int]  # with a 0 if there is no work
    block: tuple[int, int, int]


def _shape(blocks: tuple[float, float, float], across: int, down: int = 1) -> Shape:
    x, y, z = (min(math.ceil(count), MOST_BLOCKS) for count in blocks)
    return Shape((x, y, z), (across, down, 1))


def _whole_warps(threads: float, limit: int) -> int:
    return min(limit, WARP * max(1, math.ceil(threads / WARP)))


def each(count: float) -> Shape:
    """A thread an element, for FOR_EACH."""
    threads = _whole_warps(count, _BLOCK)
    return _shape((count / threads, 1, 1), threads)


def cells(rows: int, columns: int) -> Shape:
    """A thread a cell of a matrix. Narrow rows share a block."""
    across = max(1, min(columns, _BLOCK))
    down = max(1, min(rows, _BLOCK // across))
    return _shape((rows / down, columns / across, 1), across, down)


def blocks(rows: int, columns: float) -> Shape:
    """A block a row, for row_sum and for barriers; a thread takes four columns or more."""
    return _shape((rows, 1, 1), _whole_warps(columns / 4, LARGEST_BLOCK))


def rows(rows: int, columns: float) -> Shape:
    """The same for row_sum alone: rows that need just one warp share a block."""
    across = _whole_warps(columns / 4, LARGEST_BLOCK)
    down = max(1, min(rows, 4)) if across == WARP else 1
    return _shape((rows / down, 1, 1), across, down)


def strips(rows: float, columns: int, sums: int = 1) -> Shape:
    """For add_strip_sums: a block has STRIP columns of one of the sums, and a thread a row or more.

    Blocks that read the same rows are numbered together, so that they run together and share the cache.
    """
    down = min(STRIP, 8 * max(1, math.ceil(rows / 8)))  # a thread at least for each real of the strip
    across = math.ceil(columns / STRIP)
    return _shape((sums, across, min(rows / down, _MOST_SUMMING_BLOCKS / max(1, sums * across))), STRIP, down)


def fused(rows: int, summing: bool = False) -> Shape:
    """A warp a row, or a whole block if the rows are too few to fill a GPU."""
    down = FUSED_BLOCK // WARP if rows >= 1024 else 1
    most = _MOST_SUMMING_BLOCKS if summing else MOST_BLOCKS
    return _shape((min(rows / down, most), 1, 1), FUSED_BLOCK // down, down)
