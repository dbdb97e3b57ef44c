"""The CPU's tiled products against NumPy, at the sizes where tiles, panels and blocks end."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from nnlm.backend.codes import Activation
from nnlm.backend.cpu import device, products
from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.cpu.team import SCRATCH_BYTES, Replay
from nnlm.backend.device import BFLOAT16, Array, from_bfloat16, to_bfloat16
from nnlm.backend.ops import Ops
from nnlm.compiler.target import enable_bfloat16

SIZES = [1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 47, 48, 49, 64, 97, 130, 257, 513, 600, 1030]
GUARD = 64  # elements around the result, which must stay as they are


def rounded(values):
    return from_bfloat16(to_bfloat16(values.astype(np.float32))).astype(np.float64)


def check(ops, rng, rows, columns, inner, narrow=(False, False, False)):
    """`narrow` says which of a, b and the result are stored in bfloat16."""
    flip_a, flip_b, add, biased, relu = map(bool, rng.integers(2, size=5))
    a, b, before = (rng.normal(size=shape) for shape in [(rows, inner), (inner, columns), (rows, columns)])
    bias = rng.normal(size=columns)
    a, b, before = (rounded(x) if own else x for x, own in zip((a, b, before), narrow, strict=True))

    def placed(values, is_narrow=False):
        """At any alignment, between NaNs."""
        start = GUARD + rng.integers(3)
        guarded = np.r_[np.full(start, np.nan), values.ravel(), np.full(GUARD, np.nan)]
        whole = ops.array(guarded, BFLOAT16 if is_narrow else None)
        return whole, whole[int(start) :].view(*values.shape)

    on_a, on_b = placed(a.T if flip_a else a, narrow[0])[1], placed(b.T if flip_b else b, narrow[1])[1]
    whole, out = placed(before if add else np.full_like(before, np.nan), narrow[2])
    on_bias = placed(bias)[1] if biased else None
    ops.record(
        lambda: ops.gemm(on_a, on_b, out, add, flip_a, flip_b),
        lambda: ops.activate(out, on_bias, Activation.RELU if relu else Activation.NONE, None),
    )()
    if ops.precision == "bfloat16" and (any(narrow) or min(rows, columns, inner) >= 32):
        a, b = rounded(a), rounded(b)
    expected = a @ b + add * before + biased * bias
    tolerance = 8 * np.finfo(ops.real).eps * (1 + inner)
    case = f"{rows=} {columns=} {inner=} {flip_a=} {flip_b=} {add=} {biased=} {relu=}"
    np.testing.assert_allclose(
        ops.read(out), expected.clip(0) if relu else expected, narrow[2] * 2**-8, tolerance, err_msg=case
    )
    assert np.isfinite(ops.read(whole)).sum() == out.size, case


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_random_products(real, threads):
    ops, rng = Ops(CpuDevice(threads), real), np.random.default_rng(threads)
    for _ in range(150):
        check(ops, rng, *map(int, rng.choice(SIZES, 3)))
    for shape in [(5, 40, 0), (40, 5, 0), (0, 5, 5), (5, 0, 5)]:
        check(ops, rng, *shape)


@pytest.fixture(params=["this processor", "a stand-in for AMX"])
def unit(request, monkeypatch):
    """What multiplies in bfloat16."""
    if not enable_bfloat16():
        pytest.skip("this processor cannot multiply in bfloat16")
    if request.param == "this processor":
        return

    def with_stand_in(kernel, *arguments, real_task=products.kernel_task):
        task = real_task(kernel, *arguments)
        module = "amx_stand_in" if kernel == "bfloat16_gemm" else task.function.module
        return task._replace(function=task.function._replace(module=module))

    monkeypatch.setattr(products, "kernel_task", with_stand_in)
    monkeypatch.setattr(products, "has_amx", lambda: True)


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_bfloat16_rounds_the_operands(unit, threads):
    ops, rng = Ops(CpuDevice(threads), precision="bfloat16"), np.random.default_rng(threads)
    for sizes in [[0, *SIZES], [32, 33, *SIZES[14:]]] * 40:
        check(ops, rng, *map(int, rng.choice(sizes, 3)), narrow=rng.integers(2, size=3))


def check_symmetric(ops, rng, rounding):
    for _ in range(30):
        side, inner = map(int, rng.choice(SIZES[:-2] if rounding is np.asarray else SIZES[16:-2], 2))
        x, flip = rng.normal(size=(side, inner)), bool(rng.integers(2))
        whole = ops.array(np.full(side * side + GUARD, np.nan))
        out, on_x = whole.view(side, side), ops.array(x.T if flip else x)
        ops.gemm(on_x, on_x, out, False, flip, not flip)
        tolerance = 8 * np.finfo(ops.real).eps * (1 + inner)
        np.testing.assert_allclose(
            ops.read(out), rounding(x) @ rounding(x).T, 64 * np.finfo(ops.real).eps, tolerance
        )
        assert np.isfinite(ops.read(whole)).sum() == out.size


@pytest.mark.parametrize(("real", "threads"), [("float32", 1), ("float32", 3), ("float64", 2)])
def test_a_matrix_times_its_own_transpose(real, threads):
    check_symmetric(Ops(CpuDevice(threads), real), np.random.default_rng(threads), np.asarray)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_matrix_times_its_own_transpose_in_bfloat16(unit, threads):
    check_symmetric(Ops(CpuDevice(threads), precision="bfloat16"), np.random.default_rng(threads), rounded)


@pytest.mark.parametrize("changing", [False, True])
def test_a_loop_multiplies_by_the_weights_of_the_moment(unit, changing):
    """They are packed before the loop, at each run, unless the loop itself changes them."""
    ops, rng, turns, lanes = Ops(CpuDevice(2), precision="bfloat16"), np.random.default_rng(0), 4, 20
    x = rounded(rng.normal(size=(turns * lanes, 200)))
    on_x, outs = ops.array(x, BFLOAT16), [ops.zeros(*x.shape) for _ in range(2)]
    weights = ops.zeros(200, 200)

    def turn(t):
        rows = slice(t * lanes, (t + 1) * lanes)
        for flip, out in enumerate(outs):
            ops.gemm(on_x[rows], weights, out[rows], False, transpose_b=bool(flip))
        if changing:
            ops.total(weights, weights, weights, False)

    program = ops.record(lambda: ops.repeat(range(turns), turn))
    growth = np.repeat((1 + changing) ** np.arange(turns), lanes)[:, None]
    for w in rng.normal(size=(2, 200, 200)):
        ops.write(weights, w)
        program()
        for out, expected in zip(outs, [x @ rounded(w), x @ rounded(w).T], strict=True):
            np.testing.assert_allclose(ops.read(out), growth * expected, atol=1e-3)


def test_bfloat16_products_do_not_depend_on_addresses(unit):
    ops, rng = Ops(CpuDevice(2), precision="bfloat16"), np.random.default_rng(0)
    values, found = rng.normal(size=(3, 130 * 130)), set()
    for shift in (0, 1, 8):
        a, b, out = (
            ops.array(np.r_[np.zeros(shift), x], kind)[shift:].view(130, 130)
            for x, kind in zip(values, [BFLOAT16, None, None], strict=True)
        )
        ops.gemm(a, b, out, True)
        found.add(ops.read(out).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_threads_share_the_rows_of_a_weight_gradient(precision):
    """Each sums its own, and the copies that they sum in must be clear again for the next product."""
    ops, rng = Ops(CpuDevice(3), precision=precision), np.random.default_rng(0)
    a, b, before = (rounded(rng.normal(size=shape)) for shape in [(1001, 40), (1001, 70), (40, 70)])
    on_a, on_b, out = ops.array(a, BFLOAT16), ops.array(b), ops.array(before)
    for add, expected in [(True, before + a.T @ b), (False, a.T @ b), (True, 2 * a.T @ b)]:
        (call,) = ops.collect(partial(ops.gemm, on_a, on_b, out, add, transpose_a=True))
        assert products.parts_of_sum(call, 3) == 3
        ops.device.compile([call])()
        np.testing.assert_allclose(ops.read(out), expected, atol=1e-3)


def test_many_threads_make_no_copies_of_a_large_gradient():
    """That of 10,000 classes would take 2.6 GB. The program is not run, so its arrays need no memory."""
    ops = Ops(CpuDevice(64))
    unused = ops.zeros(1)
    a, b, out = (
        Array(unused.address, shape, unused.dtype, unused.owner)
        for shape in [(1 << 17, 10_000), (1 << 17, 1024), (10_000, 1024)]
    )
    with patch.object(ops.device, "allocate", wraps=ops.device.allocate) as allocate:
        ops.record(partial(ops.gemm, a, b, out, True, transpose_a=True))
    assert [call.args for call in allocate.call_args_list] == [(64 * SCRATCH_BYTES,)]


def test_float32_products_of_narrow_arrays():
    ops, rng = Ops(CpuDevice(2)), np.random.default_rng(0)
    for _ in range(40):
        check(ops, rng, *map(int, rng.choice([0, *SIZES], 3)), narrow=rng.integers(2, size=3))


def test_a_relu_lets_nan_through(cpu):
    ops = Ops(cpu)
    a, b, out = ops.array([[np.nan], [-1]]), ops.array([[1]]), ops.zeros(2, 1)
    ops.record(lambda: ops.gemm(a, b, out, False), lambda: ops.activate(out, None, Activation.RELU, None))()
    np.testing.assert_array_equal(ops.read(out), [[np.nan], [0]])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_strands_give_the_bits_of_calls_in_order(precision, monkeypatch):
    """Each of the two has a thread, and memory of its own to pack in."""
    tasks, found = [], []
    monkeypatch.setattr(device, "Replay", lambda blocks, *rest: tasks.append(blocks) or Replay(blocks, *rest))
    for threads in (1, 2):
        ops, rng = Ops(CpuDevice(threads), precision=precision), np.random.default_rng(0)
        chains = [(ops.array(rng.normal(size=(100, 150)) / 30), ops.zeros(100, 100)) for _ in range(2)]

        def ask(ops=ops, chains=chains):
            for ops.strand, (x, gram) in [*enumerate(chains)] * 3:
                ops.gemm(x, x, gram, False, transpose_b=True)
                ops.gemm(gram, gram, x.view(100, 100), True)

        ops.record(ask)()
        found.append([ops.read(x) for x, _ in chains])
    np.testing.assert_array_equal(*found)
    assert [len(blocks) for blocks in tasks] == [12, 1]
