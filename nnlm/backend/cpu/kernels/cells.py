"""One frame of a gated recurrent cell, after its matrix products. `Ops` says what each computes."""

from nnlm.backend.cpu.kernels.jit import Floats, Ints, Part, kernel, share, view
from nnlm.backend.cpu.kernels.scalar import sigmoid, tanh


@view
def _gate(gates: Floats, row: int, index: int, width: int) -> Floats:
    return gates[row, index * width : (index + 1) * width]


@kernel
def lstm_cell(
    part: Part, gates: Floats, position: Ints, last_cell: Floats, cell: Floats, out: Floats
) -> None:
    lanes, width = out.shape
    for i in range(*share(lanes, part)):
        enter, forget = _gate(gates, i, 0, width), _gate(gates, i, 1, width)
        fresh, leave = _gate(gates, i, 2, width), _gate(gates, i, 3, width)
        before, now, h = last_cell[i], cell[i], out[i]
        for j in range(2 * width):
            gates[i, j] = sigmoid(gates[i, j])
        for j in range(width):
            fresh[j] = tanh(fresh[j])
            now[j] = enter[j] * fresh[j]
        if position[i] > 0:
            for j in range(width):
                now[j] += forget[j] * before[j]
        for j in range(width):
            leave[j] = sigmoid(leave[j])
            h[j] = leave[j] * tanh(now[j])


@kernel
def lstm_cell_backward(
    part: Part,
    error: Floats,
    gates: Floats,
    position: Ints,
    last_cell: Floats,
    cell: Floats,
    last_cell_error: Floats,
    cell_error: Floats,
    out: Floats,
) -> None:
    lanes, width = error.shape
    one = error.dtype.type(1)
    for i in range(*share(lanes, part)):
        enter, forget = _gate(gates, i, 0, width), _gate(gates, i, 1, width)
        fresh, leave = _gate(gates, i, 2, width), _gate(gates, i, 3, width)
        d_enter, d_forget = _gate(out, i, 0, width), _gate(out, i, 1, width)
        d_fresh, d_leave = _gate(out, i, 2, width), _gate(out, i, 3, width)
        before, now, d_before, d_now = last_cell[i], cell[i], last_cell_error[i], cell_error[i]
        for j in range(width):
            squashed, through = tanh(now[j]), error[i, j] * leave[j]
            d_leave[j] = through * squashed * (one - leave[j])
            d_now[j] += through * (one - squashed * squashed)
        for j in range(width):
            d_enter[j] = d_now[j] * fresh[j] * enter[j] * (one - enter[j])
            d_fresh[j] = d_now[j] * enter[j] * (one - fresh[j] * fresh[j])
        kept = one if position[i] > 0 else one - one
        for j in range(width):
            through = kept * d_now[j] * forget[j]
            d_forget[j] = through * before[j] * (one - forget[j])
            d_before[j] += through


@kernel
def gru_cell(part: Part, gates: Floats, recurrent: Floats, previous: Floats, out: Floats) -> None:
    lanes, width = out.shape
    for i in range(*share(lanes, part)):
        reset, keep, fresh = _gate(gates, i, 0, width), _gate(gates, i, 1, width), _gate(gates, i, 2, width)
        recalled = _gate(recurrent, i, 2, width)
        for j in range(2 * width):
            gates[i, j] = sigmoid(gates[i, j] + recurrent[i, j])
        for j in range(width):
            fresh[j] = tanh(fresh[j] + reset[j] * recalled[j])
        for j in range(width):
            out[i, j] = fresh[j] + keep[j] * (previous[i, j] - fresh[j])


@kernel
def gru_cell_backward(
    part: Part,
    error: Floats,
    gates: Floats,
    recurrent: Floats,
    previous: Floats,
    gate_errors: Floats,
    recurrent_errors: Floats,
    previous_error: Floats,
) -> None:
    lanes, width = error.shape
    one = error.dtype.type(1)
    for i in range(*share(lanes, part)):
        reset, keep, fresh = _gate(gates, i, 0, width), _gate(gates, i, 1, width), _gate(gates, i, 2, width)
        d_reset, d_keep = _gate(gate_errors, i, 0, width), _gate(gate_errors, i, 1, width)
        d_fresh, d_recalled = _gate(gate_errors, i, 2, width), _gate(recurrent_errors, i, 2, width)
        recalled = _gate(recurrent, i, 2, width)
        for j in range(width):
            previous_error[i, j] = error[i, j] * keep[j]
            through = error[i, j] * (one - keep[j])
            d_keep[j] = through * keep[j] * (previous[i, j] - fresh[j])
            d_fresh[j] = through * (one - fresh[j] * fresh[j])
        for j in range(width):
            d_recalled[j] = d_fresh[j] * reset[j]
            d_reset[j] = d_recalled[j] * recalled[j] * (one - reset[j])
        for j in range(2 * width):
            recurrent_errors[i, j] = gate_errors[i, j]
