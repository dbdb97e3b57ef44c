"""What the CUDA device does to a recorded program: branches, packs in loops, and bfloat16 operands."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nnlm.backend.cuda import CudaDevice
from nnlm.backend.cuda.driver import check_supported
from nnlm.backend.cuda.programs import place_in_streams
from nnlm.backend.device import BFLOAT16, Loop, unrolled
from nnlm.backend.ops import Ops
from nnlm.backend.ranks import Ranks
from nnlm.errors import InputError


def as_bfloat16(values):
    return torch.tensor(values, dtype=torch.float32).bfloat16().double().numpy()


def test_only_calls_that_share_no_written_memory_run_side_by_side(cpu):
    ops = Ops(cpu)
    x, y = ops.zeros(8), ops.zeros(8)

    def program():
        ops.total(x[:4], None, y[:4], False)
        ops.total(x[:4], None, y[4:], False)  # reads the same, and writes elsewhere
        ops.total(y, None, x, False)

    assert place_in_streams(ops.collect(program)) == [(0, []), (1, []), (1, [0])]


@pytest.mark.parametrize("seed", range(5))
def test_a_graph_of_random_calls_and_loops_gives_the_result_of_their_order(cuda, seed):
    rng, ops = np.random.default_rng(seed), Ops(cuda)
    expected = rng.integers(-3, 4, (3, 24, 6)).astype(np.float32)  # rows of 6 are aligned only by turns
    arrays = [ops.array(values) for values in expected]
    moves = [(*rng.permutation(3)[:2], *rng.integers(17, size=2), rng.choice([1, 4])) for _ in range(40)]

    def program():
        for source, target, start, place, turns in moves:
            rows, out = arrays[source][start:], arrays[target][place:]
            ops.repeat(
                range(turns), lambda t, a=rows, b=out: ops.total(a[t : t + 2], None, b[t : t + 2], True)
            )

    replay = ops.record(program)
    for _ in range(3):
        replay()
        for source, target, start, place, turns in moves:
            for t in range(turns):
                expected[target, place + t :][:2] += expected[source, start + t :][:2]
    np.testing.assert_array_equal([ops.read(array) for array in arrays], expected)


def test_one_rank_exchanges_with_itself_inside_a_graph(cuda):
    """On a GPU this goes through NCCL, which otherwise needs several cards."""
    device = CudaDevice(cuda.driver)
    device.connect(Ranks())
    ops, values = Ops(device), np.arange(1000, dtype=np.float32)
    ones, x, gathered = ops.array(np.ones(1000)), ops.array(values), ops.zeros(1000)
    program = ops.record(
        lambda: ops.total(ones, None, x, add=True),
        lambda: ops.all_reduce(x),
        lambda: ops.all_gather(x, gathered),
    )
    for run in range(1, 4):
        program()
        np.testing.assert_array_equal(ops.read(gathered), values + run)


@pytest.mark.parametrize("count", [1001, 1000])
def test_rounding_to_bfloat16_is_pytorchs(cuda, count):
    values = np.random.default_rng(0).normal(size=count).astype(np.float32)
    values[:7] = np.nan, np.inf, -np.inf, 0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38  # two ties, and an overflow
    ops = Ops(cuda)
    out = ops.zeros(count, dtype=BFLOAT16)
    ops.total(ops.array(values), None, out, False)
    np.testing.assert_array_equal(ops.read(out), as_bfloat16(values))


@pytest.mark.parametrize("width", [7, 64])
def test_bfloat16_products_round_their_operands_again_when_they_change(cuda, width, monkeypatch):
    monkeypatch.setattr("nnlm.backend.cuda.programs.LEAST_TO_ROUND", width**2 * (width + 1))
    ops = Ops(cuda, precision="bfloat16")
    a, b = np.random.default_rng(0).normal(size=(2, width + 1, width)).astype(np.float32)
    on_a, on_b = ops.array(a), ops.array(b)
    first, second = ops.zeros(width + 1, width), ops.zeros(width, width)
    program = ops.record(
        lambda: ops.gemm(on_a, on_b[1:], first, add=False),
        lambda: ops.total(on_b[:1], None, on_a[2:3], add=True),
        lambda: ops.gemm(on_a, on_b, second, add=False, transpose_a=True),
    )
    for _ in range(3):
        program()
        np.testing.assert_allclose(ops.read(first), as_bfloat16(a) @ as_bfloat16(b[1:]), atol=1e-4)
        a[2] += b[0]
        np.testing.assert_allclose(ops.read(second), as_bfloat16(a).T @ as_bfloat16(b), atol=1e-4)


@pytest.mark.parametrize("frames", [range(5), range(4, -1, -1)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_rounds_only_what_it_changes_and_the_rest_is_rounded_once(cuda, frames, fused):
    ops, rng = Ops(cuda, precision="bfloat16"), np.random.default_rng(0)
    x, weights, state = (rng.normal(0, 0.3, (rows, 8)).astype(np.float32) for rows in (10, 8, 2))
    on_x, on_weights, on_state, out = *map(ops.array, (x, weights, state)), ops.zeros(10, 8, dtype=BFLOAT16)

    def frame(t):
        ops.gemm(on_x[2 * t :][:2], on_weights, out[2 * t :][:2], False)
        ops.gemm(on_state, on_weights, out[2 * t :][:2], True)
        ops.total(out[2 * t :][:2], None, on_state, True)

    steps = lambda: ops.repeat(frames, frame), lambda: ops.gemm(out, on_weights, on_x, False)
    calls = cuda.launches((ops.plan if fused else ops.collect)(*steps))
    members = [member for call in unrolled(calls) for member in call.unfused()]
    rounded = [member.arguments[0].owner for member in members if member.kernel == "total"]
    assert [rounded.count(each.owner) for each in (on_weights, on_x, on_state)] == [1, 1, 5]
    program = cuda.compile(calls)
    for _ in range(3):
        program()
        expected = np.empty((5, 2, 8))
        for t in frames:
            own = as_bfloat16(as_bfloat16(x[2 * t :][:2]) @ as_bfloat16(weights))
            expected[t] = as_bfloat16(own + as_bfloat16(state) @ as_bfloat16(weights))
            state = state + expected[t]
        np.testing.assert_allclose(ops.read(out), expected.reshape(10, 8), 2**-7, 1e-3)
        x, weights = ops.read(on_x), -weights
        ops.write(on_weights, weights)


def test_rounding_in_a_loop_joins_the_launch_before_it_and_small_float32_products_need_none(cuda):
    ops = Ops(cuda, precision="bfloat16")
    x, y, weights, narrow = ops.zeros(2, 8), ops.zeros(2, 8), ops.zeros(8, 8), ops.zeros(2, 8, dtype=BFLOAT16)

    def frame(_):
        ops.gemm(x, weights, y, False)
        ops.total(y, narrow, x, False)
        ops.gemm(x, weights, narrow, False)

    (loop,) = (item for item in ops.plan(lambda: ops.repeat(range(5), frame)) if isinstance(item, Loop))
    assert [call.kernel for call in loop.first] == ["gemm", "fused", "gemm"]
    assert loop.first[0].arguments[:2] == (x, weights)


def test_a_card_before_ampere_computes_in_float32(cuda):
    device = CudaDevice(cuda.driver)
    device.driver = SimpleNamespace(capability=(7, 5))
    assert [device.has(precision) for precision in ("float32", "tf32", "bfloat16")] == [True, False, False]
    assert cuda.has("bfloat16")


def test_a_card_that_cuda_13_dropped_is_sent_to_cuda_12():
    check_supported("V100", (7, 0), 12)
    check_supported("T4", (7, 5), 13)
    with pytest.raises(InputError, match=r"V100 .* 7.0.*cuda12"):
        check_supported("V100", (7, 0), 13)
