"""Kernels that treat each frame alone. `Ops` says what each computes."""

import numpy as np

from nnlm.backend.codes import Activation
from nnlm.backend.cpu.kernels.jit import (
    ONE,
    ZERO,
    Floats,
    Ints,
    Part,
    Real,
    add_scaled,
    dot,
    kernel,
    put_scaled,
    share,
    view,
    zero,
)
from nnlm.backend.cpu.kernels.scalar import like, mix32, random_bits, sigmoid, tanh
from nnlm.compiler.library import helper

_LINE = 16  # threads do not write to the same cache line
_GELU_LINEAR, _GELU_CUBIC = 1.5957691216057308, 0.07135481627260025  # gelu(x) = x sigmoid(a x + b x^3)


@view
def _mine(x: Floats, part: Part) -> Floats:
    start, stop = share(len(x), part, _LINE)
    return x[start:stop]


@kernel
def clear(part: Part, x: Ints) -> None:
    zero(_mine(x, part))


@kernel
def total(part: Part, a: Floats, b: Floats | None, out: Floats, add: int) -> None:
    x, y = _mine(a, part), _mine(out, part)
    if b is None:
        put_scaled(y, ONE, x, add)
    else:
        other = _mine(b, part)
        for j in range(len(y)):
            y[j] = y[j] + x[j] + other[j] if add else x[j] + other[j]


@kernel
def product(part: Part, a: Floats, b: Floats, out: Floats, add: int) -> None:
    x, other, y = _mine(a, part), _mine(b, part), _mine(out, part)
    for j in range(len(y)):
        y[j] = y[j] + x[j] * other[j] if add else x[j] * other[j]


@kernel
def clamp(part: Part, x: Floats, limit: Real) -> None:
    y = _mine(x, part)
    for j in range(len(y)):
        y[j] = limit if y[j] > limit else -limit if y[j] < -limit else y[j]


@kernel
def weigh(part: Part, x: Floats, weights: Floats) -> None:
    for i in range(*share(len(x), part)):
        if weights.shape[1] == 1:
            for j in range(x.shape[1]):
                x[i, j] *= weights[i, 0]
        else:
            for j in range(x.shape[1]):
                x[i, j] *= weights[i, j]


@kernel
def column_sums(part: Part, x: Floats, out: Floats) -> None:
    for i in range(*share(len(x), part)):
        add_scaled(out, ONE, x[i])


@kernel
def fold(part: Part, copies: Floats, out: Floats) -> None:
    """Add the parts' copies of a sum to it, and leave them zero for the next."""
    sums = _mine(out, part)
    for i in range(len(copies)):
        copy = _mine(copies[i], part)
        for j in range(len(sums)):
            sums[j] += copy[j]
            copy[j] = 0


@helper
def _gelu_gate(x: Real) -> Real:
    return sigmoid(x * (like(x, _GELU_LINEAR) + like(x, _GELU_CUBIC) * x * x))


@helper
def _biased(row: Floats, bias: Floats | None, j: int) -> Real:
    return ONE * row[j] if bias is None else row[j] + bias[j]


@kernel
def activate(part: Part, x: Floats, bias: Floats | None, kind: int, before: Floats | None) -> None:
    for i in range(*share(len(x), part)):
        row = x[i]
        if kind == Activation.NONE:
            for j in range(len(row)):
                row[j] = _biased(row, bias, j)
        elif kind == Activation.RELU:
            for j in range(len(row)):
                value = _biased(row, bias, j)
                row[j] = ZERO if value < ZERO else value
        elif kind == Activation.SIGMOID:
            for j in range(len(row)):
                row[j] = sigmoid(_biased(row, bias, j))
        elif kind == Activation.TANH:
            for j in range(len(row)):
                row[j] = tanh(_biased(row, bias, j))
        elif before is not None:
            for j in range(len(row)):
                value = _biased(row, bias, j)
                before[i, j], row[j] = value, value * _gelu_gate(value)


@kernel
def activate_backward(part: Part, error: Floats, saved: Floats, kind: int) -> None:
    e, y = _mine(error, part), _mine(saved, part)
    if kind == Activation.RELU:
        for j in range(len(e)):
            e[j] *= ONE if y[j] > ZERO else ZERO
    elif kind == Activation.SIGMOID:
        for j in range(len(e)):
            e[j] *= y[j] * (ONE - y[j])
    elif kind == Activation.TANH:
        for j in range(len(e)):
            e[j] *= ONE - y[j] * y[j]
    elif kind == Activation.GELU:
        for j in range(len(e)):
            gate = _gelu_gate(y[j])
            slope = like(gate, _GELU_LINEAR) + like(gate, 3 * _GELU_CUBIC) * y[j] * y[j]
            e[j] *= gate * (ONE + y[j] * (ONE - gate) * slope)


@kernel
def dropout(
    part: Part,
    x: Floats,
    out: Floats,
    add: int,
    rate: Real,
    random: Ints,
    salt: int,
    first_row: int,
    lanes: int,
    first_lane: int,
    all_lanes: int,
) -> None:
    threshold = np.uint32(np.float64(rate) * 4294967295.0)
    scale, nothing = like(rate, 1) / (like(rate, 1) - rate), like(rate, 0)
    for i in range(*share(len(x), part)):
        frame, lane = divmod(first_row + i, lanes)
        key = np.uint32(random_bits(random, salt, frame * all_lanes + first_lane + lane))
        source, row = x[i], out[i]
        for j in range(len(row)):
            bits = mix32(np.uint32(key + np.uint32(j) * np.uint32(0x9E3779B9)))
            value = source[j] * (scale if bits >= threshold else nothing)
            row[j] = row[j] + value if add else value


@helper
def _mean(row: Floats) -> Real:
    result = ZERO
    for j in range(len(row)):
        result += row[j]
    return result / like(result, len(row))


@kernel
def normalize(
    part: Part, x: Floats, gain: Floats, bias: Floats | None, out: Floats, moments: Floats, epsilon: Real
) -> None:
    for i in range(*share(len(x), part)):
        source, row = x[i], out[i]
        mean = like(epsilon, 0) if bias is None else _mean(source)
        squares = ZERO
        for j in range(len(row)):
            squares += (source[j] - mean) * (source[j] - mean)
        scale = ONE / np.sqrt(squares / like(epsilon, len(row)) + epsilon)
        for j in range(len(row)):
            value = (source[j] - mean) * scale * gain[j]
            row[j] = value if bias is None else value + bias[j]
        moments[i, 0], moments[i, 1] = mean, scale


@kernel
def normalize_backward(
    part: Part, error: Floats, x: Floats, gain: Floats, moments: Floats, centered: int, out: Floats, add: int
) -> None:
    width = gain.dtype.type(len(gain))
    for i in range(*share(len(x), part)):
        e, source, mean, scale = error[i], x[i], moments[i, 0], moments[i, 1]
        shift = dot(e, gain) / width if centered else like(mean, 0)
        slope = like(mean, 0)
        for j in range(len(e)):
            slope += e[j] * gain[j] * (source[j] - mean)
        slope *= scale * scale / width
        row = out[i]
        for j in range(len(e)):
            value = scale * (e[j] * gain[j] - shift - slope * (source[j] - mean))
            row[j] = row[j] + value if add else value


@kernel
def gain_gradient(part: Part, error: Floats, x: Floats, moments: Floats, gradient: Floats) -> None:
    for i in range(*share(len(x), part)):
        mean, scale = moments[i, 0], moments[i, 1]
        for j in range(len(gradient)):
            gradient[j] += error[i, j] * (x[i, j] - mean) * scale
