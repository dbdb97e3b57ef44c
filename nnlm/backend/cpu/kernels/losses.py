"""Losses with their gradients. `Ops` says what each computes."""

import math

import numpy as np

from nnlm.backend.codes import Status, Summary
from nnlm.backend.cpu.kernels.jit import (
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
    sink,
    zero,
)
from nnlm.backend.cpu.kernels.native import larger
from nnlm.backend.cpu.kernels.scalar import excess, exp, like, log1p_unit, mix64, random_bits
from nnlm.compiler.library import helper


@helper
def _largest(row: Floats, bias: Floats) -> Real:
    """The maximum of row + bias."""
    maximum = row[0] + bias[0]
    for j in range(len(row)):
        maximum = larger((maximum, row[j] + bias[j]))
    return maximum


@helper
def _exponentiate(row: Floats, bias: Floats, shift: Real) -> Real:
    """Replace the row by exp(row + bias - shift), and return its sum."""
    total = ZERO
    for j in range(len(row)):
        row[j] = value = exp(excess(row[j], bias[j], shift))
        total += value
    return total


@kernel
def softmax_loss(
    part: Part, logits: Floats, bias: Floats, targets: Ints, weight: Real, losses: Floats
) -> None:
    for i in range(*share(len(logits), part)):
        row, target = logits[i], targets[i]
        if target < 0:
            zero(row)
            losses[i] = 0
            continue
        # The row may be bfloat16, so nothing that it has held goes into the loss or the target's error.
        maximum = _largest(row, bias)
        margin = -excess(row[target], bias[target], maximum)
        total = _exponentiate(row, bias, maximum)
        losses[i] = weight * (margin + math.log(total))
        scale = weight / total
        for j in range(len(row)):
            row[j] *= scale
        row[target] = scale * exp(-margin) - weight


@kernel
def summarize_logits(part: Part, logits: Floats, bias: Floats, add: int, out: Floats) -> None:
    for i in range(*share(len(logits), part)):
        row, summary = logits[i], sink(out, i, add)
        maximum = _largest(row, bias)
        if add:
            maximum = max(maximum, summary[Summary.MAXIMUM.value])
            summary[Summary.EXP_SUM.value] *= math.exp(summary[Summary.MAXIMUM.value] - maximum)
        summary[Summary.EXP_SUM.value] += _exponentiate(row, bias, maximum)
        summary[Summary.MAXIMUM.value] = maximum


@kernel
def chosen_logits(part: Part, hidden: Floats, table: Floats, bias: Floats, pairs: Ints, out: Floats) -> None:
    for p in range(*share(len(pairs), part)):
        row, symbol = pairs[p, 0], pairs[p, 1]
        out[p] = 0 if symbol < 0 else dot(hidden[row], table[symbol]) + bias[symbol]


@kernel
def log_softmax(part: Part, logits: Floats, bias: Floats) -> None:
    for i in range(*share(len(logits), part)):
        row = logits[i]
        maximum = _largest(row, bias)
        total = like(maximum, 0)
        for j in range(len(row)):
            row[j] = excess(row[j], bias[j], maximum)
            total += exp(row[j])
        shift = math.log(total)
        for j in range(len(row)):
            row[j] -= shift


@kernel
def regression_loss(
    part: Part,
    y: Floats,
    targets: Floats,
    units: Floats,
    squared: int,
    weight: Real,
    losses: Floats,
    slopes: Floats,
    marks: Ints,
) -> None:
    for i in range(*share(len(y), part)):
        for j in range(len(units)):
            missing = math.isnan(targets[i, j])
            error = like(weight, 0) if missing else (y[i, j] - targets[i, j]) * units[j]
            losses[i, j] = weight * (error * error if squared else abs(error))
            slopes[i, j] = weight * units[j] * (error + error if squared else np.sign(error))
            marks[i, j] = -1 if missing else 0


@kernel
def draw_noise(part: Part, cumulative: Floats, random: Ints, salt: int, ids: Ints, even: int) -> None:
    phase = mix64(mix64(random[0]) + np.uint64(salt)) + np.uint64(random[1]) * np.uint64(0x9E3779B97F4A7C15)
    for k in range(*share(len(ids), part)):
        uniform = ((phase if even else random_bits(random, salt, k)) >> np.uint64(11)) * 2.0**-53
        if even:
            uniform = (k + uniform) / len(ids)
        low, high = 0, len(cumulative) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if uniform < cumulative[middle] else (middle + 1, high)
        ids[k] = low


@kernel
def noise_offsets(part: Part, noise: Ints, bias: Floats, baseline: Floats, out: Floats) -> None:
    for k in range(*share(len(noise), part)):
        out[k] = bias[noise[k]] - baseline[noise[k]]


@helper
def _softplus(x: Real) -> tuple[Real, Real]:
    """softplus(x) and its slope, from one exponential."""
    small = exp(-abs(x))
    positive = x > like(x, 0)
    slope = (like(x, 1) if positive else small) / (like(x, 1) + small)
    return (x if positive else like(x, 0)) + log1p_unit(small), slope


@kernel
def nce_loss(
    part: Part,
    scores: Floats,
    offsets: Floats,
    hidden: Floats,
    table: Floats,
    bias: Floats,
    baseline: Floats,
    targets: Ints,
    weight: Real,
    target_errors: Floats,
    losses: Floats,
) -> None:
    for i in range(*share(len(scores), part)):
        row, target = scores[i], targets[i]
        if target < 0:
            zero(row)
            target_errors[i] = losses[i] = 0
            continue
        total, slope = _softplus(baseline[target] - bias[target] - dot(hidden[i], table[target]))
        target_errors[i] = -weight * slope
        for k in range(len(row)):
            loss, slope = _softplus(row[k] + offsets[k])
            total += loss
            row[k] = weight * slope
        losses[i] = weight * total


@kernel
def nce_target_backward(
    part: Part, target_errors: Floats, targets: Ints, hidden: Floats, table: Floats, out: Floats, rows: Floats
) -> None:
    for i in range(*share(len(targets), part)):
        if targets[i] >= 0:
            add_scaled(out[i], target_errors[i], table[targets[i]])
            put_scaled(rows[i], target_errors[i], hidden[i], False)
        else:
            zero(rows[i])


@kernel
def tally(part: Part, losses: Floats, targets: Ints, status: Floats) -> None:
    for i in range(len(losses)):
        status[Status.LOSS.value] += losses[i]
        status[Status.COUNT.value] += targets[i] >= 0
