"""What both devices promise, whatever the operation."""

import gc
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from nnlm.backend.cpu.blas import load_mkl
from nnlm.backend.cpu.jit import KERNELS
from nnlm.backend.cuda.source import declarations
from nnlm.backend.ops import Ops

NAMED = set(re.findall(r'_call\(\s*"(\w+)"', inspect.getsource(Ops)))


def test_every_operation_has_a_kernel_on_both_devices():
    assert set(KERNELS) == {*declarations(), "gemm"} == NAMED


def test_both_devices_name_their_parameters_alike():
    for name, declaration in declarations().items():
        assert ["part", *declaration.parameters] == list(inspect.signature(KERNELS[name]).parameters), name


def test_every_operation_has_a_test():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*_ops.py"))
    assert set(re.findall(r"ops\.(\w+)", tests)) >= NAMED


def test_memory_is_zeroed_and_aligned(device):
    ops = Ops(device)
    ops.array(np.ones((7, 9)))  # freed at once, for the next to reuse
    array = ops.zeros(7, 9)
    assert array.address % 64 == 0 and not ops.read(array).any()


def test_a_source_may_be_reused_at_once(device):
    ops, source = Ops(device), np.zeros(300_001, np.float32)
    arrays = [ops.zeros(len(source)) for _ in range(12)]  # more than CUDA's staging buffers hold
    for k, array in enumerate(arrays):
        source[:] = k
        ops.write(array, source)
    assert all((ops.read(array) == k).all() for k, array in enumerate(arrays))


def test_large_and_empty_arrays_survive_a_round_trip(device):
    ops = Ops(device)
    for values in (np.arange(2_500_001, dtype=np.int32), np.zeros((0, 3), np.int32)):
        np.testing.assert_array_equal(ops.read(ops.array(values, np.int32)), values, strict=True)


def test_empty_work_is_no_error(device):
    ops = Ops(device)
    out = ops.array([1, 2, 3])
    ops.column_sums(ops.zeros(0, 3), out)
    ops.clear(out[:0])
    assert list(ops.read(out)) == [1, 2, 3]


def test_a_program_runs_once_a_call_on_current_data_and_keeps_its_arrays(device):
    ops = Ops(device)
    x, out = ops.zeros(1, 1), ops.zeros(1, 1)
    program = ops.record(
        lambda: ops.gemm(x, ops.array([[10]]), out, True), lambda: ops.total(x, None, out, True)
    )
    gc.collect()
    assert ops.read(out) == 0
    for value in (1, 2, 3, 4):
        ops.write(x, [[value]])
        ops.array([[-1]])  # would take the place of a freed array
        program()
    assert ops.read(out) == 110


@pytest.mark.skipif(not load_mkl(), reason="the extra `mkl` is not in use")
def test_mkl_is_named_and_can_be_switched_off(cpu, monkeypatch):
    """With the extra installed, all other tests of products run on MKL."""
    monkeypatch.setenv("NNLM_MKL", "0")
    assert "MKL" in cpu.description and load_mkl.__wrapped__() is None
