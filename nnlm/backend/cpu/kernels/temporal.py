"""Kernels that join frames of a lane. `Ops` says what each computes."""

import math

from nnlm.backend.cpu.kernels.jit import (
    ONE,
    Floats,
    Ints,
    Part,
    Real,
    add_scaled,
    copy,
    kernel,
    put_scaled,
    share,
    sink,
    zero,
)
from nnlm.compiler.library import helper


@kernel
def tap(part: Part, x: Floats, position: Ints, lag: int, out: Floats, column: int) -> None:
    for i in range(*share(len(x), part)):
        row = out[i, column : column + x.shape[1]]
        if position[i] >= lag:
            copy(row, x[i])
        else:
            zero(row)


@kernel
def tap_backward(
    part: Part, error: Floats, column: int, position: Ints, lag: int, out: Floats, add: int
) -> None:
    for i in range(*share(len(out), part)):
        if position[i] >= lag:
            put_scaled(out[i], ONE, error[i, column:], add)
        elif not add:
            zero(out[i])


@kernel
def tap_initial(
    part: Part, initial: Floats, width: int, position: Ints, lag: int, out: Floats, column: int
) -> None:
    for i in range(*share(len(out), part)):
        if 0 <= position[i] < lag:
            first = max(0, initial.shape[1] - (lag - position[i]) * width)
            for j in range(width):
                out[i, column + j] = initial[i % len(initial), first + j]


@helper
def _taught(truth: Real, position: int, frames: int) -> bool:
    return 0 <= position < frames and not math.isnan(truth)


@kernel
def teach(part: Part, x: Floats, truth: Floats, position: Ints, frames: int, out: Floats) -> None:
    for i in range(*share(len(out), part)):
        for j in range(out.shape[1]):
            out[i, j] = truth[i, j] if _taught(truth[i, j], position[i], frames) else x[i, j]


@kernel
def teach_backward(
    part: Part, error: Floats, truth: Floats, position: Ints, frames: int, out: Floats, add: int
) -> None:
    for i in range(*share(len(out), part)):
        row = sink(out, i, add)
        for j in range(len(row)):
            if not _taught(truth[i, j], position[i], frames):
                row[j] += error[i, j]


@kernel
def carry(part: Part, x: Floats, history: int, advance: Ints) -> None:
    lanes = len(advance)
    for lane in range(*share(lanes, part)):
        for frame in range(history):
            copy(x[frame * lanes + lane], x[(frame + advance[lane]) * lanes + lane])


@kernel
def fofe(part: Part, x: Floats, alphas: Floats, position: Ints, z: Floats) -> None:
    lanes, width = len(z) - len(x), x.shape[1]
    for lane in range(*share(lanes, part)):
        for i in range(lane, len(x), lanes):
            row = sink(z, i + lanes, False)
            for k in range(len(alphas)):
                code = row[k * width : (k + 1) * width]
                add_scaled(code, ONE, x[i])
                if position[i] > 0:
                    add_scaled(code, alphas[k], z[i, k * width :])


@kernel
def fofe_backward(part: Part, error: Floats, alphas: Floats, position: Ints, out: Floats, add: int) -> None:
    lanes, width = len(error) - len(out), out.shape[1]
    for lane in range(*share(lanes, part)):
        for i in range(len(out) - lanes + lane, -1, -lanes):
            row = sink(out, i, add)
            for k in range(len(alphas)):
                code = error[i + lanes, k * width :]
                add_scaled(row, ONE, code)
                if position[i] > 0:
                    add_scaled(error[i, k * width : (k + 1) * width], alphas[k], code)
