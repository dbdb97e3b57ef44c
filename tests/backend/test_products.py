"""The CPU's tiled products against NumPy, at the sizes where tiles, panels and blocks end."""

import numpy as np
import pytest

from nnlm.backend.codes import Activation
from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.device import BFLOAT16, from_bfloat16, to_bfloat16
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
    if ops.precision == "bfloat16" and min(rows, columns, inner) >= 32:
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


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_bfloat16_rounds_the_operands(threads):
    if not enable_bfloat16():
        pytest.skip("this processor cannot multiply in bfloat16")
    ops, rng = Ops(CpuDevice(threads), precision="bfloat16"), np.random.default_rng(threads)
    for _ in range(60):
        check(ops, rng, *map(int, rng.choice([32, 33, *SIZES[14:]], 3)), narrow=rng.integers(2, size=3))


def test_float32_products_of_narrow_arrays():
    ops, rng = Ops(CpuDevice(2)), np.random.default_rng(0)
    for _ in range(40):
        check(ops, rng, *map(int, rng.choice([0, *SIZES], 3)), narrow=rng.integers(2, size=3))


def test_a_relu_lets_nan_through(cpu):
    ops = Ops(cpu)
    a, b, out = ops.array([[np.nan], [-1]]), ops.array([[1]]), ops.zeros(2, 1)
    ops.record(lambda: ops.gemm(a, b, out, False), lambda: ops.activate(out, None, Activation.RELU, None))()
    np.testing.assert_array_equal(ops.read(out), [[np.nan], [0]])
