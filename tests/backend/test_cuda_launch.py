"""The CUDA device above its driver."""

import ctypes
import inspect
import sys

import numpy as np
import pytest
from cuda_twin import TwinDriver

from nnlm.backend.cuda import CudaDevice, Driver, open_cuda, shapes
from nnlm.backend.device import Call
from nnlm.backend.ops import Ops
from nnlm.backend.ranks import Ranks
from nnlm.errors import InputError, RunError


def test_the_twin_has_the_drivers_methods():
    for name, method in vars(Driver).items():
        if not name.startswith("_"):
            twin = inspect.signature(getattr(TwinDriver, name))
            assert list(twin.parameters) == list(inspect.signature(method).parameters), name


@pytest.mark.parametrize("graphs, launches", [(True, 3), (False, 0)])
def test_a_repeated_program_becomes_a_graph(graphs, launches):
    driver = TwinDriver()
    ops = Ops(CudaDevice(driver, graphs))
    one, out = ops.array([1]), ops.zeros(1)
    program = ops.record(lambda: ops.total(one, None, out, True))
    for _ in range(4):
        program()
    assert (ops.read(out).item(), driver.graph_launches) == (4, launches)


def test_arguments_are_checked_against_the_kernel(cuda):
    ops = Ops(cuda)
    x, ids = ops.zeros(2, 2), ops.zeros(2, dtype=np.int32)
    for kernel, arguments, message in [
        ("gather_rows", (x, ids, 1.0), "takes 4 arguments, not 3"),
        ("gather_rows", (x, ids, 1, x), "Real scale, not 1"),
        ("gather_rows", (x, x, 1.0, x), "Ints ids, not an array of float32"),
        ("gather_rows", (None, ids, 1.0, x), "Reals table, not None"),
        ("total", (x, ids, x, True), "Optional<Signals> b, not an array of int32"),
        ("total", (x, x, x, 1.0), "Index add, not 1.0"),
        ("gemm", (x, ops.zeros(2, 2, dtype=np.float64), x, False, False, False), "float32 and float64"),
    ]:
        with pytest.raises(TypeError, match=message):
            cuda.compile([Call(kernel, arguments, ops.real)])


def test_kernels_stride_over_work_beyond_the_largest_grid(cuda, monkeypatch):
    monkeypatch.setattr(shapes, "MOST_BLOCKS", 2)
    ops, values = Ops(cuda), np.random.default_rng(0).normal(size=(131, 601))
    x, doubled, sums = ops.array(values), ops.zeros(131, 601), ops.zeros(601)
    out, moments = ops.zeros(131, 601), ops.zeros(131, 2)
    ops.gather_rows(x, ops.array(range(131), np.int32), 1.0, doubled)
    ops.total(x, None, doubled, True)
    ops.column_sums(doubled, sums)
    ops.normalize(x, sums, sums, out, moments, 0.0)
    np.testing.assert_allclose(ops.read(sums), 2 * values.sum(0), atol=1e-4)
    np.testing.assert_allclose(ops.read(moments), np.c_[values.mean(1), 1 / values.std(1)], atol=1e-5)


def test_running_out_of_memory_is_a_run_error(cuda):
    with pytest.raises(RunError, match=r"out of memory.*lower batch_size"):
        Ops(cuda).zeros(2**40)


def test_without_cupy_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"needs CuPy.*pip install 'nnlm\[cuda13\]'"):
        open_cuda(0)


def test_a_missing_gpu_is_an_input_error():
    with pytest.raises(InputError, match="or use `device='cpu'`"):
        open_cuda(999)


def test_opening_tries_a_kernel_and_a_product(monkeypatch):
    monkeypatch.setattr("nnlm.backend.cuda.Driver", lambda index, wrap: TwinDriver())
    monkeypatch.setenv("NNLM_CUDA_GRAPHS", "0")
    assert not open_cuda(0).graphs
    monkeypatch.setattr(TwinDriver, "gemm", lambda *arguments: None)
    with pytest.raises(InputError, match="can run its kernels"):
        open_cuda(0)


def test_the_twin_reports_an_overrun_and_recovers():
    ops = Ops(CudaDevice(TwinDriver()))
    table, out = ops.array([[1], [2]]), ops.zeros(1, 1)
    with pytest.raises(AssertionError, match="gather_rows: index 2 is outside"):
        ops.gather_rows(table, ops.array([2], np.int32), 1.0, out)
    ops.gather_rows(table, ops.array([1], np.int32), 1.0, out)
    assert ops.read(out) == 2


@pytest.mark.parametrize(
    ("types", "scalar", "message"),
    [
        ((14, 0, 0), ctypes.c_float, "NOT_SUPPORTED"),
        ((0, 0, 14), ctypes.c_float, "NOT_SUPPORTED"),
        ((14, 14, 14), ctypes.c_uint16, "misread"),
    ],
)
def test_the_twin_refuses_the_products_that_cublas_does(types, scalar, message):
    """Type 14 is bfloat16 and 0 is float32."""
    driver, one = TwinDriver(), ctypes.pointer(scalar(1))
    memories = [driver.allocate(4) for _ in types]
    a, b, c = ((address, element, 1) for (address, _), element in zip(memories, types, strict=True))
    with pytest.raises(AssertionError, match=message):
        driver.gemm(0, 0, 1, 1, 1, one, *a, *b, one, *c, 68, -1)


def test_collectives_of_one_rank_are_captured_and_replayed(cuda):
    """With --gpu this goes through NCCL, which one GPU can test only at size 1."""
    cuda.connect(Ranks())
    ops = Ops(cuda)
    x, out = ops.zeros(3), ops.zeros(3)
    program = ops.record(lambda: ops.all_reduce(x), lambda: ops.all_gather(x, out))
    for value in (1, 2, 3):
        ops.write(x, [value] * 3)
        program()
        assert list(ops.read(out)) == [value] * 3
