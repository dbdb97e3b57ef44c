"""Kernels that join frames of a lane. `Ops` says what each computes."""

import math

from nnlm.backend.cpu.jit import (
    Floats,
    Ints,
    Part,
    Real,
    add_scaled,
    dot,
    inline,
    kernel,
    share,
    sink,
    summing_kernel,
    zero,
)


@kernel
def tap(part: Part, x: Floats, position: Ints, lag: int, out: Floats, column: int) -> None:
    for i in range(*share(len(x), part)):
        row = out[i, column : column + x.shape[1]]
        zero(row)
        if position[i] >= lag:
            add_scaled(row, x.dtype.type(1), x[i])


@kernel
def tap_backward(
    part: Part, error: Floats, column: int, position: Ints, lag: int, out: Floats, add: int
) -> None:
    for i in range(*share(len(out), part)):
        row = sink(out, i, add)
        if position[i] >= lag:
            add_scaled(row, out.dtype.type(1), error[i, column:])


@kernel
def tap_initial(
    part: Part, initial: Floats, width: int, position: Ints, lag: int, out: Floats, column: int
) -> None:
    for i in range(*share(len(out), part)):
        if 0 <= position[i] < lag:
            first = max(0, initial.shape[1] - (lag - position[i]) * width)
            for j in range(width):
                out[i, column + j] = initial[i % len(initial), first + j]


@inline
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
            row, source = x[frame * lanes + lane], x[(frame + advance[lane]) * lanes + lane]
            for j in range(len(row)):
                row[j] = source[j]


@inline
def _weight(taps: Floats, k: int, j: int) -> Real:
    if taps.ndim == 1:
        return taps[k]
    return taps[k, j]


@inline
def _filter(out: Floats, taps: Floats, x: Floats, first_row: int, step: int) -> None:
    """out += sum of taps[k] * x[first_row + k * step]; four at a time, to load and store out less often."""
    whole = len(taps) - len(taps) % 4
    for k in range(0, whole, 4):
        at, w = first_row + k * step, taps[k : k + 4]
        x0, x1, x2, x3 = x[at], x[at + step], x[at + 2 * step], x[at + 3 * step]
        for j in range(len(out)):
            near = _weight(w, 0, j) * x0[j] + _weight(w, 1, j) * x1[j]
            out[j] += near + _weight(w, 2, j) * x2[j] + _weight(w, 3, j) * x3[j]
    for k in range(whole, len(taps)):
        source, w = x[first_row + k * step], taps[k : k + 1]
        for j in range(len(out)):
            out[j] += _weight(w, 0, j) * source[j]


@inline
def _reach(position: Ints, row: int, step: int, stride: int, first: int, last: int) -> int:
    """One more than the last k in first..last for which row + k * step is in row's sequence."""
    k = first
    while k <= last and row + k * step < len(position) and position[row + k * step] >= k * stride:
        k += 1
    return k


@kernel
def memory(
    part: Part, x: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    for i in range(*share(len(out), part)):
        row, here = sink(out, i, False), i + order * step
        _filter(row, taps[: min(order, position[i] // stride) + 1], x, here, -step)
        ahead = _reach(position, i, step, stride, 1, lookahead)
        _filter(row, taps[order + 1 : order + ahead], x, here + step, step)


@kernel
def memory_backward(
    part: Part, error: Floats, taps: Floats, position: Ints, lanes: int, order: int, stride: int, out: Floats
) -> None:
    step, lookahead = stride * lanes, len(taps) - order - 1
    for target in range(*share(len(out), part)):
        i = target - (len(out) - len(error))  # negative in the history
        first = max(0, -(i // step))
        stop = _reach(position, i, step, stride, first, order)
        _filter(out[target], taps[first:stop], error, i + first * step, step)
        if i >= 0:
            behind = max(0, min(lookahead, position[i] // stride, i // step))
            _filter(out[target], taps[order + 1 : order + 1 + behind], error, i - step, -step)


@inline
def _add_products(gradient: Floats, k: int, a: Floats, b: Floats, count: int) -> None:
    """Add the products of the first one or four rows of a and b to tap k."""
    if gradient.ndim == 1:
        for i in range(count):
            gradient[k] += dot(a[i], b[i])
    elif count == 4:
        for j in range(a.shape[1]):
            gradient[k, j] += a[0, j] * b[0, j] + a[1, j] * b[1, j] + a[2, j] * b[2, j] + a[3, j] * b[3, j]
    else:
        for j in range(a.shape[1]):
            gradient[k, j] += a[0, j] * b[0, j]


@summing_kernel
def memory_gradient(
    part: Part,
    error: Floats,
    x: Floats,
    position: Ints,
    lanes: int,
    order: int,
    stride: int,
    gradient: Floats,
) -> None:
    step, rows = stride * lanes, len(error)
    first, last = share(rows, part, 4)
    for start in range(first, last, 4):
        for k in range(len(gradient)):
            shift = -k if k <= order else k - order
            later, distance = max(shift, 0) * step, abs(shift) * stride
            source = x[(order + shift) * step :]
            stop = min(start + 4, rows - later)
            joined = 0
            for i in range(start, stop):
                joined += position[i + later] >= distance
            if joined == 4:
                _add_products(gradient, k, error[start:], source[start:], 4)
            elif joined:
                for i in range(start, stop):
                    if position[i + later] >= distance:
                        _add_products(gradient, k, error[i:], source[i:], 1)


@kernel
def fofe(part: Part, x: Floats, alphas: Floats, position: Ints, z: Floats) -> None:
    lanes, width = len(z) - len(x), x.shape[1]
    for lane in range(*share(lanes, part)):
        for i in range(lane, len(x), lanes):
            row = sink(z, i + lanes, False)
            for k in range(len(alphas)):
                code = row[k * width : (k + 1) * width]
                add_scaled(code, x.dtype.type(1), x[i])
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
                add_scaled(row, out.dtype.type(1), code)
                if position[i] > 0:
                    add_scaled(error[i, k * width : (k + 1) * width], alphas[k], code)
