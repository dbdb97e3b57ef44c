"""Fused programs against the same calls one by one."""

from functools import partial

import numpy as np
import pytest

from nnlm.backend.codes import Activation
from nnlm.backend.cuda import CudaDevice
from nnlm.backend.cuda.fused import member_variants
from nnlm.backend.device import BFLOAT16, FUSED, unrolled
from nnlm.backend.ops import Ops

SLACK = 6  # rows of an array that a call leaves out


class RandomProgram:
    """Calls on rows of a few arrays. Most take the same rows; overlapping ones must not be fused."""

    def __init__(self, device, seed, rows, width, narrow=()):
        self.ops = ops = Ops(device)
        self.seed, self.rows, rng = seed, rows, np.random.default_rng(seed)
        self.arrays = [
            ops.array(rng.normal(size=(rows + SLACK, width)), BFLOAT16 if at in narrow else None)
            for at in range(6)
        ]
        self.weight = ops.array(rng.normal(size=(width, width)) / width)
        self.bias, self.sums = (ops.array(rng.normal(size=width)) for _ in range(2))
        self.moments, self.random = ops.zeros(rows, 2), ops.array([seed, 1], np.int64)

    def temporary(self):
        return self.arrays[:3]

    def results(self):
        return [self.ops.read(each) for each in (*self.arrays[3:], self.sums)]

    def _call(self, choice, add, picked, starts, turn=0):
        ops = self.ops
        a, b, out = (
            self.arrays[at][turn * start :][: self.rows] for at, start in zip(picked, starts, strict=True)
        )
        [
            lambda: ops.clear(out),
            lambda: ops.total(a, None, out, add),
            lambda: ops.total(a, b, out, False),
            lambda: (ops.product(a, b, out, add), ops.clamp(out, 2)),
            lambda: ops.dropout(a, out, add, 0.2, self.random, 3, turn),
            lambda: ops.normalize(a, self.bias, None, out, self.moments, 1),
            lambda: ops.activate(out, self.bias, Activation.TANH, None),
            lambda: ops.column_sums(a, self.sums),
            lambda: (ops.gemm(a, self.weight, out, add), ops.activate(out, self.bias, Activation.RELU, None)),
        ][choice]()

    def ask(self):
        rng = np.random.default_rng(self.seed)

        def draw(shifted):
            starts = [int(rng.random() < shifted) for _ in range(3)]
            return partial(self._call, rng.integers(9), bool(rng.integers(2)), rng.permutation(6)[:3], starts)

        for _ in range(25):
            if rng.random() < 0.1:
                body = [draw(0.7) for _ in range(4)]
                self.ops.repeat(range(4), lambda turn, body=body: [call(turn) for call in body])
            else:
                draw(0.1)(1)


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_give_the_same_fused(device, seed):
    rows, width = [(5, 3), (37, 8), (1031, 4), (70, 260)][seed % 4]
    fused, plain = (RandomProgram(device, seed, rows, width) for _ in range(2))
    calls = fused.ops.plan(fused.ask, temporary=fused.temporary)
    assert any(call.kernel == FUSED for call in unrolled(calls))
    for program in device.compile(calls), device.compile(plain.ops.collect(plain.ask)):
        program(), program()
    for found, expected in zip(fused.results(), plain.results(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-4 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize("seed", range(8))
def test_a_gpu_fuses_calls_on_bfloat16_signals(cuda, seed):
    """A sum in another order can tip a rounding, so the last places may differ."""
    rows, width = [(5, 6), (37, 12), (1031, 8), (30, 264)][seed % 4]
    narrow = range(6) if seed < 4 else (0, 1, 3)
    fused, plain = (RandomProgram(cuda, seed, rows, width, narrow) for _ in range(2))
    cuda.compile(fused.ops.plan(fused.ask, temporary=fused.temporary))()
    plain.ask()
    for found, expected in zip(fused.results(), plain.results(), strict=True):
        np.testing.assert_allclose(found, expected, 2**-7, 2**-8 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.slow
def test_tailored_kernels_give_the_same(cuda):
    device = CudaDevice(cuda.driver, tailor_after=2)
    cases = (1, 37, 8, (0, 1, 3, 4)), (2, 1031, 4)
    pairs = [[RandomProgram(device, *case) for _ in range(2)] for case in cases]
    calls = [call for fused, _ in pairs for call in fused.ops.plan(fused.ask, temporary=fused.temporary)]
    program, loaded = device.compile(calls), device._module.cache_info().currsize
    for _ in range(4):
        program()
    assert device._module.cache_info().currsize == loaded + 1
    for fused, plain in pairs:
        cuda.compile(plain.ops.collect(*[plain.ask] * 4))()
        for found, expected in zip(fused.results(), plain.results(), strict=True):
            np.testing.assert_allclose(found, expected, 1e-3, 1e-4 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("width", "types", "packs"),
    [
        (8, [None] * 3, [4, 4]),
        (8, [BFLOAT16] * 3, [8, 8]),
        (8, [None, BFLOAT16, BFLOAT16], [4, 8]),
        (12, [BFLOAT16] * 3, [4, 4]),
    ],
)
def test_a_gpu_normalizes_several_columns_at_once_whatever_the_moments_alignment(cuda, width, types, packs):
    ops = Ops(cuda)
    x, between, out = (ops.zeros(5, width, dtype=each) for each in types)
    gain, moments = ops.zeros(width), ops.zeros(5, 2)
    (call,) = ops.plan(
        lambda: ops.total(x, x, between, False), lambda: ops.normalize(between, gain, None, out, moments, 1)
    )
    assert [variant.pack for variant in member_variants(call, call)] == packs


def test_rows_too_wide_for_one_block_of_a_gpu(device):
    ops, values = Ops(device), np.random.default_rng(0).normal(size=(3, 4200))
    x, between, sums = ops.array(values), ops.zeros(3, 4200), ops.zeros(4200)
    steps = lambda: ops.product(x, x, between, False), lambda: ops.column_sums(between, sums)
    ops.record(*steps, temporary=lambda: [between])()
    np.testing.assert_allclose(ops.read(sums), (values**2).sum(0), 1e-5)


def chain(ops):
    x, between, out = (ops.zeros(4, 8) for _ in range(3))
    steps = lambda: ops.clear(between), lambda: ops.total(x, None, between, True)
    return between, (*steps, lambda: ops.product(between, x, out, False))


def test_a_temporary_array_is_neither_cleared_nor_kept(cpu):
    ops = Ops(cpu)
    between, steps = chain(ops)
    (call,) = ops.plan(*steps, temporary=lambda: [between])
    assert [member.kernel for member in call.members] == ["total", "product"]
    assert call.unkept == {between.address} and not ops.plan(*steps)[0].unkept


def test_fusion_can_be_switched_off(cpu, monkeypatch):
    monkeypatch.setenv("NNLM_FUSION", "0")
    ops = Ops(cpu)
    assert [call.kernel for call in ops.plan(*chain(ops)[1])] == ["clear", "total", "product"]
