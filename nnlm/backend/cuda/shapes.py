"""The ways to lay threads over a kernel's work. The loops in common.cuh walk them."""

import math
from typing import NamedTuple

WARP = 32
_BLOCK = 256
_LARGEST_BLOCK = 1024
MOST_BLOCKS = 65535  # in one direction; loops stride over the rest


class Shape(NamedTuple):
    grid: tuple[int, int, int]  # with a 0 if there is no work
    block: tuple[int, int, int]


def _shape(blocks: tuple[float, float, float], across: int, down: int = 1) -> Shape:
    x, y, z = (min(math.ceil(count), MOST_BLOCKS) for count in blocks)
    return Shape((x, y, z), (across, down, 1))


def _whole_warps(threads: float, limit: int) -> int:
    return min(limit, WARP * max(1, math.ceil(threads / WARP)))


def each(count: int) -> Shape:
    """A thread an element, for FOR_EACH."""
    threads = _whole_warps(count, _BLOCK)
    return _shape((count / threads, 1, 1), threads)


def cells(rows: int, columns: int) -> Shape:
    """A thread a cell of a matrix. Narrow rows share a block."""
    across = _whole_warps(columns, _BLOCK) if columns > WARP // 2 else max(1, columns)
    down = max(1, min(rows, _BLOCK // across))
    return _shape((rows / down, columns / across, 1), across, down)


def rows(rows: int, columns: float) -> Shape:
    """A block a row, so that block_sum sums along it; a thread takes four columns or more."""
    return _shape((rows, 1, 1), _whole_warps(columns / 4, _LARGEST_BLOCK))


def strips(rows: int, columns: int, sums: int = 1) -> Shape:
    """For add_column_sums: a block takes a warp's width of columns, and a thread eight of their rows."""
    down = max(1, min(math.ceil(rows / 8), _BLOCK // WARP))
    return _shape((rows / (8 * down), columns / WARP, sums), WARP, down)
