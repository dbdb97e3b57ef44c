"""Clipping and optimizer steps. `Ops` says what each computes."""

import math

import numpy as np

from nnlm.backend.codes import Method, Piece, Rule, Status
from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, Real, dot, kernel, share, zero
from nnlm.compiler.library import helper

_START, _STOP, _PARAMETER = (code.value for code in Piece)
_RATE_SCALE, _MOMENTUM, _DECAY, _MAX_VALUE, _MAX_NORM, _GROUP, _SQUARES, _SCALE = (
    code.value for code in Rule
)
_LOSS, _COUNT, _TOTAL_LOSS, _TOTAL_COUNT, _UPDATES, _ACTIVE, _FAILED_AT = (code.value for code in Status)


@kernel
def square_sums(part: Part, gradient: Floats, pieces: Ints, sums: Floats) -> None:
    for p in range(*share(len(pieces), part)):
        piece = gradient[pieces[p, _START] : pieces[p, _STOP]]
        sums[p] = dot(piece, piece)


@kernel
def plan_update(part: Part, sums: Floats, pieces: Ints, rules: Floats, random: Ints, status: Floats) -> None:
    count, everything = status[_COUNT], status[_LOSS]
    for i in range(len(rules)):
        rules[i, _SQUARES] = 0
    for p in range(len(pieces)):
        rules[int(rules[pieces[p, _PARAMETER], _GROUP]), _SQUARES] += sums[p]
        everything += sums[p]
    if not math.isfinite(everything) and not status[_FAILED_AT]:
        status[_FAILED_AT] = random[1] + 1
    status[_ACTIVE] = count > 0 and not status[_FAILED_AT]
    status[_UPDATES] += status[_ACTIVE]
    status[_TOTAL_LOSS] += status[_LOSS]
    status[_TOTAL_COUNT] += count
    status[_LOSS] = status[_COUNT] = 0
    for i in range(len(rules)):
        rule, scale = rules[i], 1 / max(count, 1)
        norm = math.sqrt(rules[int(rule[_GROUP]), _SQUARES]) * scale
        rule[_SCALE] = scale * rule[_MAX_NORM] / norm if 0 < rule[_MAX_NORM] < norm else scale


@helper
def _coefficients(real: Real, method: int, rule: Floats, control: Floats, status: Floats) -> tuple[Real, ...]:
    rate, momentum, decay = control[0] * rule[_RATE_SCALE], rule[_MOMENTUM], rule[_DECAY]
    beta, epsilon = control[1], control[2]
    if method == Method.ADAMW:  # fold both bias corrections into the rate and epsilon
        updates = max(status[_UPDATES], 1)
        root = math.sqrt(1 - beta**updates)
        rate, decay, epsilon = rate * root / (1 - momentum**updates), rate * decay, epsilon * root
    limit = rule[_MAX_VALUE] if rule[_MAX_VALUE] else np.inf
    clipping = real(rule[_SCALE]), real(limit)
    moments = real(momentum), real(1 - momentum), real(beta), real(1 - beta)
    return (*clipping, real(rate), real(decay), real(epsilon), *moments)


@helper
def _rprop(
    values: Floats, gradient: Floats, last: Floats, steps: Floats, rate: Real, control: Floats
) -> None:
    """Without backtracking: a weight whose gradient changes sign shortens its step, and waits a turn."""
    for j in range(len(values)):
        agreement = np.sign(gradient[j]) * last[j]
        factor = control[1] if agreement > 0 else control[2] if agreement < 0 else 1
        steps[j] = min(max((steps[j] if steps[j] else 1) * factor, control[3]), control[4])
        last[j] = 0 if agreement < 0 else np.sign(gradient[j])
        values[j] -= rate * steps[j] * last[j]


@helper
def _step(
    method: int,
    values: Floats,
    gradient: Floats,
    first: Floats,
    second: Floats,
    numbers: tuple[Real, ...],
    control: Floats,
) -> None:
    scale, limit, rate, decay, epsilon, momentum, first_gain, beta, second_gain = numbers
    if method == Method.ADAMW:
        for j in range(len(values)):
            g = min(max(gradient[j] * scale, -limit), limit)
            mean = first[j] = momentum * first[j] + first_gain * g
            square = second[j] = beta * second[j] + second_gain * g * g
            values[j] -= decay * values[j] + rate * mean / (np.sqrt(square) + epsilon)
    elif method == Method.RPROP:
        _rprop(values, gradient, first, second, rate, control)
    elif momentum:
        for j in range(len(values)):
            g = min(max(gradient[j] * scale, -limit), limit)
            velocity = first[j] = momentum * first[j] + g + decay * values[j]
            values[j] -= rate * velocity
    else:
        for j in range(len(values)):
            values[j] -= rate * (min(max(gradient[j] * scale, -limit), limit) + decay * values[j])


@kernel
def update_dense(
    part: Part,
    method: int,
    values: Floats,
    gradient: Floats,
    first: Floats,
    second: Floats,
    pieces: Ints,
    rules: Floats,
    control: Floats,
    status: Floats,
) -> None:
    for p in range(*share(len(pieces), part)):
        run = slice(pieces[p, _START], pieces[p, _STOP])
        if status[_ACTIVE]:
            numbers = _coefficients(values.dtype.type, method, rules[pieces[p, _PARAMETER]], control, status)
            _step(method, values[run], gradient[run], first[run], second[run], numbers, control)
        zero(gradient[run])


@kernel
def update_rows(
    part: Part,
    method: int,
    values: Floats,
    gradient: Floats,
    first: Floats,
    second: Floats,
    slot_of: Ints,
    claimed: Ints,
    count: Ints,
    rule: Floats,
    control: Floats,
    status: Floats,
) -> None:
    numbers = _coefficients(values.dtype.type, method, rule, control, status)
    for slot in range(*share(count[0], part)):
        row = claimed[slot]
        if status[_ACTIVE]:
            _step(method, values[row], gradient[slot], first[row], second[row], numbers, control)
        zero(gradient[slot])
        slot_of[row] = -1


@kernel
def nesterov(
    part: Part, gradient: Floats, velocity: Floats, rule: Floats, status: Floats, out: Floats
) -> None:
    real = gradient.dtype.type
    scale, momentum = real(rule[_SCALE]), real(rule[_MOMENTUM])
    limit = real(rule[_MAX_VALUE] if rule[_MAX_VALUE] else np.inf)
    start, stop = share(len(out) if status[_ACTIVE] else 0, part, 16)
    source, kept, result = gradient[start:stop], velocity[start:stop], out[start:stop]
    for j in range(len(result)):
        g = min(max(source[j] * scale, -limit), limit)
        kept[j] = momentum * kept[j] + g
        result[j] = g + momentum * kept[j]


@kernel
def newton_schulz(part: Part, gram: Floats, squares: Floats | None, factor: Floats) -> None:
    real, total = gram.dtype.type, 1.0
    if squares is not None:
        total = 1e-24  # keeps the fifth power below within float32
        for p in range(len(squares)):
            total += squares[p]
    scale = total**-0.25
    a, b, c = real(3.4445 * scale), real(-4.775 * scale**3), real(2.0315 * scale**5)
    for i in range(*share(len(gram), part)):
        source, row = gram[i], factor[i]
        for j in range(len(row)):
            row[j] = b * source[j] + c * row[j]
        row[i] += a
