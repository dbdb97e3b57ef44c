"""The twin looks for races in every launch of every test. These show that it can find them."""

import re

import numpy as np
import pytest
from cuda_twin import TwinDriver

from nnlm.backend.cuda import CudaDevice
from nnlm.backend.cuda.source import source
from nnlm.backend.ops import Ops


def ops_with_a_fault(monkeypatch, kernel, right, wrong):
    text = source(np.dtype(np.float32))
    assert right in text
    other_entry_points = (
        rf'extern "C" __global__ .*\) (?!{kernel}\()\w+\(.*}}\n'  # left out, to build quickly
    )
    text = re.sub(other_entry_points, "", text.replace(right, wrong))
    monkeypatch.setattr("nnlm.backend.cuda.device.source", lambda real, narrow: text)
    return Ops(CudaDevice(TwinDriver()))


def test_a_missing_atomic_is_found(monkeypatch):
    atomic, plain = "atomicAdd(&out(slot, j), scale * x(i, j))", "out(slot, j) += scale * x(i, j)"
    ops = ops_with_a_fault(monkeypatch, "scatter_rows", atomic, plain)
    x, out = ops.zeros(2, 300), ops.zeros(2, 300)
    ops.scatter_rows(x, ops.array([0, 1], np.int32), None, 1.0, out)
    with pytest.raises(AssertionError, match="a race in global memory"):
        ops.scatter_rows(x, ops.array([1, 1], np.int32), None, 1.0, out)


def test_a_missing_barrier_is_found(monkeypatch):
    ops = ops_with_a_fault(
        monkeypatch, "memory_gradient", "__syncthreads();  // the next call reuses sums", ""
    )
    error, x, position = ops.zeros(9, 3), ops.zeros(10, 3), ops.zeros(9, dtype=np.int32)
    with pytest.raises(AssertionError, match="a race in shared memory"):
        ops.memory_gradient(error, x, position, 1, 1, 1, ops.zeros(2, 3))


def test_a_missing_barrier_between_fused_calls_is_found(monkeypatch):
    ops = ops_with_a_fault(monkeypatch, "fused", "__syncthreads(); at +=", "at +=")
    x, out = ops.zeros(1024, 64), ops.zeros(1024, 64)
    program = ops.record(lambda: ops.total(x, None, out, False), lambda: ops.column_sums(out, ops.zeros(64)))
    with pytest.raises(AssertionError, match="a race in"):
        program()
