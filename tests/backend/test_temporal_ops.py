import numpy as np
import pytest

ADD = pytest.mark.parametrize("add", [False, True])
SHAPES = pytest.mark.parametrize(
    "frames, lanes, width", [(1, 1, 1), (4, 3, 5), (23, 5, 267), (4, 3, 12), (9, 5, 24)]
)


def positions(bench, frames, lanes, restarts=0.15):
    """Lanes that start in mid-sequence, start new ones, and end in holes; flat, and on the device."""
    position = np.empty((frames, lanes), int)
    position[0] = (7 - 3 * np.arange(lanes)) % 9
    for t in range(1, frames):
        position[t] = np.where(bench.rng.random(lanes) < restarts, 0, position[t - 1] + 1)
    position[frames // 2 :, 1::3] = -1
    return position.ravel(), bench.ints(position.ravel())


@ADD
@SHAPES
@pytest.mark.parametrize("lag, column, spare", [(0, 3, 5), (2, 3, 5), (2, 4, 8), (2, 3, 8), (1, 8, 8)])
def test_tap_and_its_backward(bench, lag, column, spare, frames, lanes, width, add):
    rows, (position, on_position) = frames * lanes, positions(bench, frames, lanes)
    (x, on_x), (wide, on_wide) = bench.normal(rows, width), bench.normal(rows, width + spare)
    kept = position[:, None] >= lag

    before, out = bench.output(add, rows, width)
    bench.ops.tap_backward(on_wide, column, on_position, lag, out, add)
    bench.check(out, before + wide[:, column : column + width] * kept)

    bench.ops.tap(on_x, on_position, lag, on_wide, column)
    wide[:, column : column + width] = x * kept
    bench.check(on_wide, wide)


@SHAPES
@pytest.mark.parametrize("history", [1, 6])
def test_carry(bench, history, frames, lanes, width):
    x, on_x = bench.normal((history + frames) * lanes, width)
    advance = np.array([frames, 0, 1, frames // 2, frames][:lanes])
    bench.ops.carry(on_x, history, bench.ints(advance))
    for lane, distance in enumerate(advance):
        x[lane::lanes][:history] = x[lane::lanes][distance : distance + history].copy()
    bench.check(on_x, x)


def tap_matrices(position, lanes, order, lookahead, stride):
    """[taps, rows, history + rows]: 1 where a tap joins a row of the output to a row of the input."""
    rows, history = len(position), order * stride * lanes
    shifts = [-k * stride for k in range(order + 1)] + [k * stride for k in range(1, lookahead + 1)]
    joins = np.zeros((len(shifts), rows, history + rows))
    for k, shift in enumerate(shifts):
        for row in range(rows):
            source = row + shift * lanes
            if source < rows and position[max(row, source)] >= abs(shift):
                joins[k, row, history + source] = 1
    return joins


@pytest.mark.parametrize(
    "frames, lanes, width, restarts",
    [(1, 1, 1, 0), (4, 3, 5, 0.15), (23, 5, 267, 0.15), (45, 4, 96, 0.01), (150, 1, 32, 0.02)],
)  # in the last two, the CPU takes frames and taps in groups
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("order, lookahead, stride", [(0, 0, 1), (9, 0, 1), (2, 5, 1), (3, 2, 2), (16, 9, 3)])
def test_memory_and_its_gradients(bench, order, lookahead, stride, vector, frames, lanes, width, restarts):
    ops, rows, (position, on_position) = bench.ops, frames * lanes, positions(bench, frames, lanes, restarts)
    joins = tap_matrices(position, lanes, order, lookahead, stride)
    count, _, all_rows = joins.shape
    layout = on_position, lanes, order, stride
    (x, on_x), (error, on_error) = bench.normal(all_rows, width), bench.normal(rows, width)
    taps, on_taps = bench.normal(count, width) if vector else bench.normal(count)
    weights = taps.reshape(count, 1, -1)

    out = bench.garbage(rows, width)
    ops.memory(on_x, on_taps, *layout, out)
    bench.check(out, (joins @ x * weights).sum(0))
    if fewer := max(0, rows - lookahead * stride * lanes) % rows:
        out = bench.garbage(fewer, width)
        ops.memory(on_x, on_taps, *layout, out)
        bench.check(out, (joins @ x * weights).sum(0)[:fewer])

    for kept in (rows, all_rows):
        before, out = bench.normal(kept, width)
        ops.memory_backward(on_error, on_taps, *layout, out)
        bench.check(out, before + (joins.mT @ error * weights).sum(0)[-kept:])

    before, gradient = bench.normal(*taps.shape)
    ops.memory_gradient(on_error, on_x, *layout, gradient)
    bench.check(gradient, before + (joins @ x * error).sum(1 if vector else (1, 2)))


@ADD
@SHAPES
def test_fofe_and_its_backward(bench, frames, lanes, width, add):
    ops, rows, (position, on_position) = bench.ops, frames * lanes, positions(bench, frames, lanes)
    alphas = [0.5, 0.875]
    # z = input + alpha * previous z, solved as a linear system; the input of the first frame is the old z.
    previous = np.diag(position > 0, -lanes)
    solvers = [np.linalg.inv(np.eye(lanes + rows) - alpha * previous) for alpha in alphas]

    (x, on_x), (z, on_z) = bench.normal(rows, width), bench.normal(lanes + rows, 2 * width)
    ops.fofe(on_x, ops.array(alphas), on_position, on_z)
    codes = [solve @ np.vstack([old[:lanes], x]) for solve, old in zip(solvers, np.hsplit(z, 2), strict=True)]
    bench.check(on_z, np.hstack(codes))

    (error, on_error), (before, out) = bench.normal(*z.shape), bench.output(add, rows, width)
    ops.fofe_backward(on_error, ops.array(alphas), on_position, out, add)
    errors = [solve.T @ part for solve, part in zip(solvers, np.hsplit(error, 2), strict=True)]
    bench.check(on_error, np.hstack(errors))
    bench.check(out, before + sum(errors)[lanes:])


@SHAPES
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("lag, given", [(1, 3), (8, 2)])
def test_tap_initial(bench, lag, given, shared, frames, lanes, width):
    rows, (position, on_position) = frames * lanes, positions(bench, frames, lanes)
    initial, on_initial = bench.normal(1 if shared else rows, given * width)
    wide, on_wide = bench.normal(rows, width + 5)
    bench.ops.tap_initial(on_initial, width, on_position, lag, on_wide, 3)
    for row in np.flatnonzero((position >= 0) & (position < lag)):
        before = initial[0 if shared else row].reshape(given, width)
        wide[row, 3:-2] = before[max(position[row] - lag, -given)]
    bench.check(on_wide, wide)


@ADD
@SHAPES
@pytest.mark.parametrize("known", [3, 2**31 - 1])
def test_teach_and_its_backward(bench, known, frames, lanes, width, add):
    rows, (position, on_position) = frames * lanes, positions(bench, frames, lanes)
    (x, on_x), (truth, _) = bench.normal(rows, width), bench.normal(rows, width)
    truth[bench.rng.random(truth.shape) < 0.3] = np.nan
    taught = ((position >= 0) & (position < known))[:, None] & ~np.isnan(truth)
    on_truth, out = bench.ops.array(truth), bench.garbage(rows, width)
    bench.ops.teach(on_x, on_truth, on_position, known, out)
    bench.check(out, np.where(taught, truth, x))

    before, out = bench.output(add, rows, width)
    bench.ops.teach_backward(on_x, on_truth, on_position, known, out, add)
    bench.check(out, before + x * ~taught)
