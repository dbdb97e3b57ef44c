import numpy as np
import pytest
import torch

SHAPES = pytest.mark.parametrize("lanes, width", [(1, 1), (4, 5), (23, 267)])


def leaves(*values):
    return [torch.tensor(each, requires_grad=True) for each in values]


@SHAPES
def test_lstm_cell_and_its_backward(bench, lanes, width):
    (sums, gates), (cells, on_cells) = bench.normal(lanes, 4 * width, scale=2), bench.normal(2 * lanes, width)
    position = np.resize([1, 0, -1, 9], lanes)
    sums, before = leaves(sums, cells[:lanes])
    i, f, g, o = sums.chunk(4, 1)
    cell = f.sigmoid() * before * torch.tensor(position[:, None] > 0) + i.sigmoid() * g.tanh()
    hidden, out = o.sigmoid() * cell.tanh(), bench.garbage(lanes, width)
    bench.ops.lstm_cell(gates, bench.ints(position), on_cells, out)
    bench.check(out, hidden.detach().numpy())
    bench.check(on_cells, torch.cat([before, cell]).detach().numpy())

    (error, on_error), (errors, on_errors) = bench.normal(lanes, width), bench.normal(2 * lanes, width)
    out = bench.garbage(lanes, 4 * width)
    bench.ops.lstm_cell_backward(on_error, gates, bench.ints(position), on_cells, on_errors, out)
    loss = (hidden * torch.tensor(error)).sum() + (torch.cat([before, cell]) * torch.tensor(errors)).sum()
    sum_errors, *cell_errors = torch.autograd.grad(loss, [sums, before, cell])
    bench.check(out, sum_errors.numpy())
    bench.check(on_errors, torch.cat(cell_errors).numpy())


@SHAPES
def test_gru_cell_and_its_backward(bench, lanes, width):
    values, saved = zip(*(bench.normal(lanes, gates * width, scale=2) for gates in (3, 3, 1)), strict=True)
    inputs = sums, recurrent, previous = leaves(*values)
    x, h = sums.chunk(3, 1), recurrent.chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    hidden, out = (1 - update) * (x[2] + reset * h[2]).tanh() + update * previous, bench.garbage(lanes, width)
    bench.ops.gru_cell(*saved, out)
    bench.check(out, hidden.detach().numpy())

    (error, on_error), errors = (
        bench.normal(lanes, width),
        tuple(bench.garbage(*each.shape) for each in saved),
    )
    bench.ops.gru_cell_backward(on_error, *saved, *errors)
    for found, expected in zip(errors, torch.autograd.grad(hidden, inputs, torch.tensor(error)), strict=True):
        bench.check(found, expected.numpy())


def test_cells_saturate(bench):
    ops, out = bench.ops, bench.garbage(1, 2)
    ops.lstm_cell(ops.array([[500, -500] * 4]), bench.ints([1]), ops.array([[500, 500], [0, 0]]), out)
    bench.check(out, np.array([[1, 0]]))
    ops.gru_cell(ops.array([[500, -500] * 3]), ops.zeros(1, 6), ops.array([[3, 3]]), out)
    bench.check(out, np.array([[3, -1]]))
