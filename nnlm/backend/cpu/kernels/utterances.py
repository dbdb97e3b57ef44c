"""Kernels that see a lane as one utterance of lengths[lane] frames. `Ops` says what each computes."""

import math

import numpy as np

from nnlm.backend.cpu.kernels.jit import (
    ONE,
    Floats,
    Ints,
    Part,
    Real,
    add_scaled,
    kernel,
    share,
    sink,
    zero,
)
from nnlm.backend.cpu.kernels.scalar import exp, random_bits
from nnlm.compiler.library import helper


@kernel
def reverse(part: Part, x: Floats, lengths: Ints, out: Floats, add: int) -> None:
    lanes = len(lengths)
    for i in range(*share(len(out), part)):
        row, mirror = sink(out, i, add), lengths[i % lanes] - 1 - i // lanes
        if mirror >= 0:
            add_scaled(row, ONE, x[mirror * lanes + i % lanes])


@helper
def _band(random: Ints, salt: int, index: int, widest: int, extent: int) -> tuple[int, int]:
    bits = random_bits(random, salt, index)
    width = np.int64(bits >> np.uint64(32)) % (min(widest, extent) + 1)
    start = np.int64(bits & np.uint64(0xFFFFFFFF)) % (extent - width + 1)
    return int(start), int(start + width)


@kernel
def mask_bands(
    part: Part,
    x: Floats,
    lengths: Ints,
    first_frame: int,
    shape: Ints,
    random: Ints,
    salt: int,
    first_lane: int,
) -> None:
    times, longest, percent, bands, widest, bins = shape
    lanes = len(lengths)
    for i in range(*share(len(x), part)):
        lane, frame = i % lanes, first_frame + i // lanes
        index = (first_lane + lane) * (times + bands)
        for k in range(times):
            start, stop = _band(
                random, salt, index + k, min(longest, lengths[lane] * percent // 100), lengths[lane]
            )
            if start <= frame < stop:
                zero(x[i])
        for k in range(bands):
            start, stop = _band(random, salt, index + times + k, widest, bins)
            for column in range(0, x.shape[1], bins):
                zero(x[i, column + start : column + stop])


@helper
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high if low == -np.inf else high + math.log1p(math.exp(low - high))


@helper
def _label(targets: Ints, lanes: int, state: int) -> int:
    """Even states are blanks, and odd ones the labels."""
    return targets[state // 2 * lanes] if state % 2 else 0


@helper
def _may_skip_to(targets: Ints, lanes: int, state: int) -> bool:
    return state % 2 == 1 and state > 1 and _label(targets, lanes, state) != _label(targets, lanes, state - 2)


@helper
def _states(targets: Ints, lanes: int, frames: int) -> int:
    """The number of CTC states, or 0 if the utterance does not count."""
    labels = 0
    for t in range(frames):
        if targets[t * lanes] < 0:
            return 0
        labels += targets[t * lanes] > 0
    return 2 * labels + 1 if frames else 0


@kernel
def ctc_forward(
    part: Part,
    log_probs: Floats,
    targets: Ints,
    lengths: Ints,
    weight: Real,
    alphas: Floats,
    losses: Floats,
    marks: Ints,
) -> None:
    lanes = len(lengths)
    for lane in range(part[0], lanes, part[1]):
        own, frames = targets[lane:], lengths[lane]
        states, total = _states(own, lanes, frames), -np.inf
        for t in range(frames if states else 0):
            i = t * lanes + lane
            for s in range(states):
                if t == 0:
                    paths = 0.0 if s < 2 else -np.inf
                else:
                    paths = _log_add(alphas[i - lanes, s], alphas[i - lanes, s - 1] if s else -np.inf)
                    if _may_skip_to(own, lanes, s):
                        paths = _log_add(paths, alphas[i - lanes, s - 2])
                alphas[i, s] = paths + log_probs[i, _label(own, lanes, s)]
            total = _log_add(alphas[i, states - 1], alphas[i, states - 2] if states > 1 else -np.inf)
        for i in range(lane, len(losses), lanes):
            counts = total != -np.inf and i // lanes < frames
            losses[i] = -weight * total / frames if counts else 0
            marks[i] = 0 if counts else -1


@kernel
def ctc_backward(
    part: Part,
    log_probs: Floats,
    targets: Ints,
    lengths: Ints,
    weight: Real,
    alphas: Floats,
    marks: Ints,
    betas: Floats,
) -> None:
    lanes = len(lengths)
    for lane in range(part[0], lanes, part[1]):
        own, frames = targets[lane:], lengths[lane] if marks[lane] == 0 else 0
        for i in range(frames * lanes + lane, len(log_probs), lanes):
            zero(log_probs[i])
        states, total = _states(own, lanes, frames), 0.0
        for t in range(frames - 1, -1, -1):
            row, alpha = log_probs[t * lanes + lane], alphas[t * lanes + lane]
            beta, later = betas[t % 2 * lanes + lane], betas[(t + 1) % 2 * lanes + lane]
            if t == frames - 1:
                total = _log_add(alpha[states - 1], alpha[states - 2] if states > 1 else -np.inf)
            for s in range(states):
                if t == frames - 1:
                    paths = 0.0 if s >= states - 2 else -np.inf
                else:
                    paths = _log_add(later[s], later[s + 1] if s + 1 < states else -np.inf)
                    if s + 2 < states and _may_skip_to(own, lanes, s + 2):
                        paths = _log_add(paths, later[s + 2])
                beta[s] = paths + row[_label(own, lanes, s)]
                alpha[s] = math.exp(alpha[s] + paths - total)  # now the state's posterior
            for j in range(len(row)):
                row[j] = weight * exp(row[j])
            for s in range(states):
                row[_label(own, lanes, s)] -= weight * alpha[s]


@helper
def _rival(log_probs: Floats, label: int, none: int) -> float:
    """The highest log-probability of a keyword other than the label."""
    highest = -3e38
    for j in range(len(log_probs)):
        if j != label and j != none:
            highest = max(highest, log_probs[j])
    return highest


@kernel
def pool_targets(
    part: Part,
    log_probs: Floats,
    targets: Ints,
    lanes: int,
    earliest: int,
    none: int,
    keep_none: int,
    chosen: Ints,
) -> None:
    for lane in range(part[0], lanes, part[1]):
        # 1. The rows where the label is likeliest, and where another keyword is.
        label, best, worst, highest_rival = -1, -1, -1, 0.0
        for i in range(lane, len(targets), lanes):
            chosen[i] = none if keep_none and targets[i] == none else -1
            if targets[i] >= 0:
                label = targets[i]
                if best < earliest * lanes or log_probs[i, label] > log_probs[best, label]:
                    best = i
                rival = _rival(log_probs[i], label, none)
                if worst < 0 or rival > highest_rival:
                    worst, highest_rival = i, rival
        # 2. Their targets.
        if label == none:
            chosen[worst] = none
        elif label >= 0:
            if log_probs.shape[1] > 2:
                chosen[worst] = label if log_probs[worst, label] > log_probs[worst, none] else none
            chosen[best] = label
