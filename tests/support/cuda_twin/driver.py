"""The methods of nnlm.backend.cuda.driver.Driver, over host memory, with the GPU's rules enforced."""

import ctypes
import math
import os
from collections import deque
from functools import partial

import numpy as np

from cuda_twin.build import build
from nnlm.backend.device import to_bfloat16

CAPACITY = 8 << 30
GRID_LIMITS, BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
BFLOAT16, TF32 = 14, 77
ELEMENTS = {0: ctypes.c_float, 1: ctypes.c_double, BFLOAT16: ctypes.c_uint16}  # by cudaDataType
# The rows of cublasGemmEx's table for these types: both operands, the result, the compute type, and the
# type of alpha and beta.
SUPPORTED = {
    (0, 0, 68): ctypes.c_float,
    (0, 0, TF32): ctypes.c_float,
    (BFLOAT16, 0, 68): ctypes.c_float,
    (BFLOAT16, BFLOAT16, 68): ctypes.c_float,
    (1, 1, 70): ctypes.c_double,
}


def as_multiplied(x, element, compute):
    if element == BFLOAT16:
        return (x.astype(np.uint32) << 16).view(np.float32)
    if compute == TF32:
        unit = np.uint32(1 << 13)
        return ((x.view(np.uint32) + unit // 2) // unit * unit).view(np.float32)
    return x


def most_disordered(places):
    """An order that the streams allow, in which a step runs only once a later one waits for it."""
    last, needs = {}, []
    for number, place in enumerate(places):
        needs.append({*place.waits_for, last.get(place.stream)} - {None})
        last[place.stream] = number
    order, wanted = {}, list(range(len(places)))
    while wanted:
        if missing := needs[wanted[-1]] - order.keys():
            wanted += sorted(missing)
        else:
            order[wanted.pop()] = None
    return list(order)


def column_major(address, scalar, rows, columns, leading, transposed):
    """op(X), which is [rows, columns], of a matrix stored as BLAS expects."""
    if transposed:
        return column_major(address, scalar, columns, rows, leading, False).T
    assert leading >= max(1, rows), "the leading dimension is too small"
    assert address % ctypes.sizeof(scalar) == 0, "a matrix is not aligned to its elements"
    memory = np.frombuffer((scalar * (leading * columns)).from_address(address), scalar)
    return memory.reshape(columns, leading).T[:rows]


class TwinDriver:
    description = "cuda, host twin"
    capability = 9, 0

    def __init__(self):
        self.graph_launches = 0
        self.bus = str(os.getpid())
        self._kernels = {}
        self._graph = None  # the nodes so far, during capture
        self._uploads = deque()  # made as late as a GPU might, which shows a pinned buffer reused too soon
        self._uploads_done = 0

    def _finish_uploads(self, count=math.inf):
        assert self._graph is None, "waiting during capture"
        while self._uploads and self._uploads_done < count:
            target, pinned = self._uploads.popleft()
            ctypes.memmove(target.address, pinned, target.nbytes)
            self._uploads_done += 1

    def _submit(self, node):
        if self._graph is None:
            self._finish_uploads()
            node()
        else:
            self._graph.append(node)

    def allocate(self, nbytes):
        assert self._graph is None, "allocating during capture"
        if nbytes > CAPACITY:
            raise MemoryError
        memory = np.zeros(nbytes + 256, np.uint8)
        return memory.ctypes.data + -memory.ctypes.data % 256, memory

    def memory_bytes(self):
        return 8 << 30

    def allocate_pinned(self, nbytes):
        return self.allocate(nbytes)

    def upload(self, target, pinned):
        assert self._graph is None, "copying during capture"
        self._uploads.append((target, pinned))

    def download(self, host, source):
        self._finish_uploads()
        ctypes.memmove(host, source.address, source.nbytes)

    def mark(self):
        return partial(self._finish_uploads, self._uploads_done + len(self._uploads))

    def load(self, source):
        library = build(source)
        library.launch.argtypes, library.launch.restype = [ctypes.c_void_p] * 3, ctypes.c_char_p

        def find(name):
            kernel = ctypes.cast(library[f"run_{name}"], ctypes.c_void_p).value
            self._kernels[kernel] = name, library
            return kernel

        return find

    def launch(self, kernel, launch):
        (name, library), (grid, block) = self._kernels[kernel], launch.shape
        within = all(
            0 < n <= limit for n, limit in zip(grid + block, GRID_LIMITS + BLOCK_LIMITS, strict=True)
        )
        assert within and math.prod(block) <= 1024, f"{name}: no GPU launches {launch.shape}"
        words = launch.words.copy()  # as a launch copies its arguments
        offsets = launch.pointers - launch.words.ctypes.data

        def run():
            pointers = (ctypes.c_void_p * len(offsets))(*(words.ctypes.data + offsets).tolist())
            failure = library.launch(kernel, (ctypes.c_uint * 6)(*grid, *block), pointers)
            assert not failure, f"{name}: {failure.decode()}"

        self._submit(run)

    def gemm(self, *arguments):
        op_a, op_b, m, n, k, alpha, a, type_a, lda, b, type_b, ldb, beta, c, type_c, ldc, compute, _ = (
            arguments
        )
        scale = SUPPORTED.get((type_a, type_c, compute)) if type_a == type_b else None
        assert scale and {op_a, op_b} <= {0, 1}, "CUBLAS_STATUS_NOT_SUPPORTED"
        assert type_a != BFLOAT16 or self.capability >= (8, 0), "CUBLAS_STATUS_NOT_SUPPORTED before Ampere"
        assert alpha._type_ is scale and beta._type_ is scale, "alpha and beta would be misread"
        alpha, beta, operand = alpha[0], beta[0], ELEMENTS[type_a]
        a, b = column_major(a, operand, m, k, lda, op_a), column_major(b, operand, k, n, ldb, op_b)
        c = column_major(c, ELEMENTS[type_c], m, n, ldc, False)
        assert not np.may_share_memory(c, a) and not np.may_share_memory(c, b), (
            "the result overlaps an operand"
        )

        def run():
            with np.errstate(all="ignore"):
                product = as_multiplied(a, type_a, compute) @ as_multiplied(b, type_b, compute)
                result = alpha * product + (beta * as_multiplied(c, type_c, None) if beta else 0)
                c[:] = to_bfloat16(result) if type_c == BFLOAT16 else result

        self._submit(run)

    def connect(self, ranks):
        self._ranks = ranks

    def all_reduce(self, x):
        self._submit(partial(self._ranks.sum_in_place, x.address, x.size, x.dtype.char))

    def all_gather(self, x, out):
        self._submit(partial(self._ranks.concatenate, x.address, x.nbytes, out.address))

    def capture(self, steps, places):
        assert self._graph is None, "capturing during capture"
        self._graph = nodes = []
        try:
            for number in most_disordered(places):
                steps[number]()
        finally:
            self._graph = None

        def replay():
            self.graph_launches += 1
            for node in nodes:
                self._submit(node)

        return replay
