"""What both devices promise, whatever the operation."""

import gc
import inspect
import re
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from nnlm.backend.cpu.kernels.jit import KERNELS
from nnlm.backend.cuda.launch_table import LAYOUTS
from nnlm.backend.device import COLLECTIVES
from nnlm.backend.ops import Ops
from nnlm.backend.signature import SIGNATURES

NAMED = set(SIGNATURES) - set(COLLECTIVES)


def test_every_operation_has_a_kernel_on_both_devices():
    assert (
        set(KERNELS) - {"thin_gemm", "bfloat16_gemm", "pack_strips", "mirror", "fused", "fold", "encode"}
        == {*LAYOUTS, "gemm"}
        == NAMED
    )


def test_cpu_kernels_take_the_declared_parameters():
    for name in NAMED - {"gemm"}:  # whose kernel takes one block of the result
        part, *taken = inspect.signature(KERNELS[name]).parameters.values()
        assert part.name == "part"
        assert [(each.name, type(None) in get_args(each.annotation)) for each in taken] == [
            (each.name, each.optional) for each in SIGNATURES[name]
        ], name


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


@pytest.mark.parametrize("frames", [range(0), range(2), range(1, 40), range(39, 0, -2)])
def test_a_loop_is_recorded_once_and_does_what_its_turns_would(device, frames):
    """Large enough for the CPU to share each call among its threads."""
    ops, values = Ops(device), np.random.default_rng(0).normal(0, 0.1, (41 * 64, 128))
    weights, random = ops.array(values[:128]), ops.array([1, 2], np.int64)
    looped, direct = ((ops.array(values), ops.zeros(128)) for _ in range(2))

    def turn(x, sums, frame):
        before, after = x[frame * 64 : frame * 64 + 64], x[frame * 64 + 64 : frame * 64 + 128]
        ops.gemm(before, weights, after, add=True)
        ops.dropout(after, after, False, 0.3, random, 7, frame * 64)
        ops.column_sums(after, sums)

    recording = ops.collect(lambda: ops.repeat(frames, partial(turn, *looped)))
    assert len(recording) <= 6
    device.compile(recording)()
    for frame in frames:
        turn(*direct, frame)
    for found, expected in zip(looped, direct, strict=True):
        np.testing.assert_allclose(ops.read(found), ops.read(expected), 1e-4, 1e-3)


def test_a_loop_of_uneven_turns_is_refused(cpu):
    ops = Ops(cpu)
    x = ops.zeros(20)
    with pytest.raises(RuntimeError, match="differ by more than their rows"):
        ops.record(lambda: ops.repeat(range(4), lambda turn: ops.clear(x[turn * turn :][:1])))
