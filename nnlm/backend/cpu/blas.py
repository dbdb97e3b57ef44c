"""Matrix products, as one single-threaded BLAS call a part.

BLAS's own threads are not used: a second pool would spin while the kernels run, and the reverse.
"""

import ctypes
import functools
import os
from importlib import metadata

import numpy as np
from numba.extending import get_cython_function_address
from threadpoolctl import threadpool_limits

from nnlm.backend.cpu.jit import Ints, Part, kernel, share
from nnlm.backend.cpu.native import call
from nnlm.backend.device import Array

_MULTIPLY_ADDS_A_PART = 400_000
_UNIT = 16
_MKL_SEQUENTIAL = 1


@functools.cache
def load_mkl() -> ctypes.CDLL | None:
    """Intel's BLAS, if the extra `mkl` is installed and NNLM_MKL is not 0."""
    try:
        files = metadata.files("mkl") if os.environ.get("NNLM_MKL") != "0" else None
        found = [str(file.locate()) for file in files or () if file.name.startswith("libmkl_rt.so")]
        library = ctypes.CDLL(found[0])
    except (metadata.PackageNotFoundError, IndexError, OSError):
        return None
    library.MKL_Set_Threading_Layer(_MKL_SEQUENTIAL)
    return library


@functools.cache
def _routine(itemsize: int) -> int:
    name = "sgemm" if itemsize == 4 else "dgemm"
    if mkl := load_mkl():
        return ctypes.cast(mkl[name], ctypes.c_void_p).value or 0
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    threadpool_limits(1, "blas")
    return int(address)


def _grid(rows: int, columns: int, parts: int) -> tuple[int, int]:
    """How many ways to cut the rows and the columns, so that each part packs little of the operands.

    Rows are favoured, because the kernels before and after divide their work by rows.
    """
    grids = [(down, parts // down) for down in range(1, parts + 1) if parts % down == 0]
    return min(grids, key=lambda grid: 2 * rows / grid[0] + columns / grid[1])


def count_parts(a: Array, out: Array, flip_a: bool, threads: int) -> int:
    return min(threads, max(1, out.size * a.shape[0 if flip_a else 1] // _MULTIPLY_ADDS_A_PART))


def sums_over_rows(rows: int, out: Array, parts: int) -> bool:
    """Whether a' b is better cut along its sum: the copies of a small result cost less than packing twice."""
    return parts > 1 and 2 * parts * out.size < rows * sum(out.shape)


def plan_gemm(a: Array, b: Array, out: Array, add: bool, flip_a: bool, flip_b: bool, parts: int) -> Ints:
    """A row a part: the routine, its 13 pointer arguments, and the ten values that they point to."""
    rows, columns = out.shape
    inner, size = a.shape[0 if flip_a else 1], out.dtype.itemsize
    down, across = _grid(rows, columns, parts)
    plan = np.zeros((parts, 24), np.int64)
    for part, row in enumerate(plan):
        top, bottom = share(rows, (part // across, down), _UNIT if rows >= 8 * _UNIT else 1)
        left, right = share(columns, (part % across, across), _UNIT if columns >= 8 * _UNIT else 1)
        # BLAS is column-major, so it is asked for the transpose: out' = op(b)' op(a)'.
        flips = ord("NT"[flip_b]), ord("NT"[flip_a])
        row[14:22] = *flips, right - left, bottom - top, inner, b.shape[1], a.shape[1], columns
        row[22:].view(out.dtype)[:: 8 // size] = 1, add
        op_b, op_a, n, m, k, ldb, lda, ldc, alpha, beta = row.ctypes.data + 8 * np.arange(14, 24)
        at_a = a.address + size * top * (1 if flip_a else inner)
        at_b = b.address + size * left * (inner if flip_b else 1)
        at_out = out.address + size * (top * columns + left)
        row[:14] = _routine(size), op_b, op_a, n, m, k, alpha, at_b, ldb, at_a, lda, beta, at_out, ldc
    return plan


@kernel
def gemm(part: Part, p: Ints) -> None:
    call((p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11], p[12], p[13]))
