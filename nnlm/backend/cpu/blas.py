"""Matrix products, as one single-threaded BLAS call a part.

BLAS's own threads are not used: a second pool would spin while the kernels run, and the reverse.
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from importlib import metadata

from numba.extending import get_cython_function_address

from nnlm.backend.cpu.jit import Part, Real, kernel, share
from nnlm.backend.cpu.native import by_reference, call
from nnlm.backend.device import Argument, Array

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
    return int(get_cython_function_address("scipy.linalg.cython_blas", name))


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


def plan_gemm(
    a: Array, b: Array, out: Array, add: bool, flip_a: bool, flip_b: bool, parts: int
) -> Iterator[tuple[Argument, ...]]:
    """Each part's arguments for `gemm`. A part is one block of the result."""
    rows, columns = out.shape
    inner, size = a.shape[0 if flip_a else 1], out.dtype.itemsize
    down, across = _grid(rows, columns, parts)
    for part in range(parts):
        top, bottom = share(rows, (part // across, down), _UNIT if rows >= 8 * _UNIT else 1)
        left, right = share(columns, (part % across, across), _UNIT if columns >= 8 * _UNIT else 1)
        at_a = a.address + size * top * (1 if flip_a else inner)
        at_b = b.address + size * left * (inner if flip_b else 1)
        at_out = out.address + size * (top * columns + left)
        # BLAS is column-major, so it is asked for the transpose: out' = op(b)' op(a)'.
        shape = ord("NT"[flip_b]), ord("NT"[flip_a]), right - left, bottom - top, inner
        yield _routine(size), *shape, 1.0, at_b, b.shape[1], at_a, a.shape[1], float(add), at_out, columns


@kernel
def gemm(
    part: Part, routine: int, flip_a: int, flip_b: int, m: int, n: int, k: int, alpha: Real,
    a: int, lda: int, b: int, ldb: int, beta: Real, c: int, ldc: int,
) -> None:  # fmt: skip
    """BLAS's own arguments, under its names for them."""
    flips = by_reference((flip_a,)), by_reference((flip_b,))
    sizes = by_reference((m,)), by_reference((n,)), by_reference((k,))
    factors = by_reference((alpha,)), a, by_reference((lda,)), b, by_reference((ldb,))
    call((routine, *flips, *sizes, *factors, by_reference((beta,)), c, by_reference((ldc,))))
