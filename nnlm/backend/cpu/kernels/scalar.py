"""Functions of one number, written so that loops over them vectorize. float64 uses the C library."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from nnlm.backend.cpu.kernels.jit import Ints, Real
from nnlm.backend.cpu.kernels.native import float_from_bits
from nnlm.compiler.codegen import OPTIONS
from nnlm.compiler.library import helper

f32, u32, u64 = np.float32, np.uint32, np.uint64


def like(x: Real, value: float) -> Real:
    """A constant of x's precision."""
    return type(x)(value)


def exp(x: Real) -> Real:
    return math.exp(x)


def log(x: Real) -> Real:
    """For a finite x that is positive and not denormal."""
    return math.log(x)


def log1p_unit(x: Real) -> Real:
    """log(1 + x) for x in [0, 1]."""
    return math.log1p(x)


def excess(a: Real, b: Real, limit: Real) -> Real:
    """a + b - limit, in that order, so that it is exactly zero where the limit is that sum."""
    return a + b - limit


def _exp32(x: Real) -> Real:
    x = f32(-87) if x < f32(-87) else x  # comparisons, so that NaN gets through
    x = f32(88) if x > f32(88) else x
    power = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # ln 2 in two parts; |r| < 0.35
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    return series * float_from_bits((np.int32((np.int32(power) + 127) << 23),))


def _log1p_unit32(x: Real) -> Real:
    t = x / (f32(2) + x)  # log(1 + x) = 2 atanh(t), and t <= 1/3
    s = t * t
    tail = f32(2 / 7) + s * (f32(2 / 9) + s * (f32(2 / 11) + s * f32(2 / 13)))
    return t * (f32(2) + s * (f32(2 / 3) + s * (f32(2 / 5) + s * tail)))


def _log32(x: Real) -> Real:
    bits = f32(x).view(np.int32)
    fraction = float_from_bits((np.int32(bits & 0x7FFFFF | 127 << 23),)) - f32(1)
    power = f32(np.int32((bits >> 23) - 127))
    return power * f32(0.693359375) + (log1p_unit(fraction) - power * f32(2.12194440e-4))


def _like(x: Any, value: Any) -> Any:
    return (lambda x, value: np.float64(value)) if x == types.float64 else (lambda x, value: f32(value))


_EXACT = {**OPTIONS, "fastmath": {"contract"}, "forceinline": True}
overload(like, _EXACT, strict=False)(_like)
overload(excess, _EXACT, strict=False)(lambda a, b, limit: excess)
overload(exp, _EXACT, strict=False)(lambda x: _exp32 if x == types.float32 else exp)
overload(log, _EXACT, strict=False)(lambda x: _log32 if x == types.float32 else log)
overload(log1p_unit, _EXACT, strict=False)(lambda x: _log1p_unit32 if x == types.float32 else log1p_unit)


@helper
def sigmoid(x: Real) -> Real:
    return like(x, 1) / (like(x, 1) + exp(-x))


@helper
def tanh(x: Real) -> Real:
    if abs(x) < like(x, 1e-2):  # the formula below cancels near zero
        s = x * x
        return x * (like(x, 1) - s * (like(x, 1 / 3) - s * (like(x, 2 / 15) - s * like(x, 17 / 315))))
    return like(x, 1) - like(x, 2) / (like(x, 1) + exp(x + x))


@helper
def mix64(x: Any) -> Any:
    """SplitMix64's output function."""
    x = u64(x) + u64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


@helper
def mix32(x: Any) -> Any:
    """MurmurHash3's finalizer, less its last shift, which changes only the low bits."""
    x = u32(u32(x ^ (x >> u32(16))) * u32(0x85EBCA6B))
    return u32(u32(x ^ (x >> u32(13))) * u32(0xC2B2AE35))


@helper
def random_bits(random: Ints, salt: int, index: int) -> Any:
    """64 bits that depend only on random = [seed, step], salt and index."""
    return mix64(mix64(mix64(mix64(random[0]) + u64(random[1])) + u64(salt)) + u64(index))
