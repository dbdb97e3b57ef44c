import numpy as np
import pytest

from nnlm.backend.codes import Method, Piece, Rule, Status
from nnlm.backend.ops import Ops

PIECES = np.array([[0, 1, 0], [1, 4097, 1], [4097, 5000, 1], [5008, 5041, 2]])  # with a gap
SIZE = 5050
RATE, BETA, EPSILON, UPDATES = 0.1, 0.9, 1e-3, 3
METHODS = pytest.mark.parametrize(
    "method, momentum",
    [(Method.SGD, 0), (Method.SGD, 0.8), (Method.ADAMW, 0.8)],
    ids=["sgd", "heavy", "adamw"],
)
ACTIVE = pytest.mark.parametrize("active", [0, 1])


def coded(columns, **values):
    """A vector laid out by an enum or, if the values are lists, a table."""
    entries = np.broadcast_arrays(*(values.get(column.name, 0.0) for column in columns))
    return np.stack(entries, -1).astype(np.float64)


def test_square_sums(bench):
    gradient, on_gradient = bench.normal(SIZE)
    sums = bench.ops.array(np.full(len(PIECES), np.nan), np.float64)
    bench.ops.square_sums(on_gradient, bench.ops.array(PIECES, np.int64), sums)
    bench.check(sums, [(gradient[start:stop] ** 2).sum() for start, stop, _ in PIECES])


def plan(device, sums, parameters, rules, status):
    ops = Ops(device)
    sums, rules, status = (ops.array(values, np.float64) for values in (sums, rules, status))
    pieces = ops.array(coded(Piece, PARAMETER=parameters), np.int64)
    ops.plan_update(sums, pieces, rules, ops.array([0, 41], np.int64), status)
    return ops.read(rules)[:, Rule.SCALE], ops.read(status)


@pytest.mark.parametrize("pieces", [5, 4999])
def test_plan_update_clips_each_group_by_its_norm(device, pieces):
    sums, parameters = np.random.default_rng(0).uniform(1, 9, pieces), np.arange(pieces) * 5 // pieces
    groups, limits = np.array([0, 1, 0, 3, 4]), np.array([0.1, 0.05, 0.1, 0, 1e6])
    rules = coded(Rule, GROUP=groups, MAX_NORM=limits, SQUARES=np.nan, SCALE=np.nan)
    status = coded(Status, LOSS=6, COUNT=4, TOTAL_LOSS=10, TOTAL_COUNT=20, UPDATES=2)
    scales, status = plan(device, sums, parameters, rules, status)
    norms = np.sqrt([sums[groups[parameters] == group].sum() for group in groups]) / 4
    np.testing.assert_allclose(scales, [*(limits / norms)[:3] / 4, 1 / 4, 1 / 4], 1e-11)
    np.testing.assert_equal(status, coded(Status, TOTAL_LOSS=16, TOTAL_COUNT=24, UPDATES=3, ACTIVE=1))


@pytest.mark.parametrize(
    "squares, before, failed_at",
    [
        (0, {"COUNT": 0}, 0),
        (np.inf, {"COUNT": 4}, 42),
        (1, {"COUNT": 4, "LOSS": np.nan}, 42),
        (1, {"COUNT": 4, "FAILED_AT": 7}, 7),
        (np.nan, {"COUNT": 4, "FAILED_AT": 7}, 7),
    ],
)
def test_plan_update_skips_without_targets_and_after_a_failure(device, squares, before, failed_at):
    _, status = plan(device, [squares], [0], [coded(Rule)], coded(Status, ACTIVE=1, **before))
    assert list(status[[Status.ACTIVE, Status.UPDATES, Status.FAILED_AT]]) == [0, 0, failed_at]


def textbook_step(method, rule, values, gradient, first, second):
    """The new values, first moment and second moment."""
    rate, momentum, decay = RATE * rule[Rule.RATE_SCALE], rule[Rule.MOMENTUM], rule[Rule.DECAY]
    limit = rule[Rule.MAX_VALUE] or np.inf
    gradient = np.clip(gradient * rule[Rule.SCALE], -limit, limit)
    if method == Method.SGD:
        velocity = momentum * first + gradient + decay * values
        return values - rate * velocity, velocity, second
    first, second = momentum * first + (1 - momentum) * gradient, BETA * second + (1 - BETA) * gradient**2
    direction = first / (1 - momentum**UPDATES) / (np.sqrt(second / (1 - BETA**UPDATES)) + EPSILON)
    return values - rate * (direction + decay * values), first, second


class Optimizer:
    """Random values and moments, here and on the device, where the moments that are not used are empty."""

    def __init__(self, bench, method, momentum, active, shape):
        self.bench, ops = bench, bench.ops
        self.used = 3 if method == Method.ADAMW else 2 if momentum else 1
        self.expected = np.stack([bench.normal(*shape)[0] for _ in range(3)])
        self.expected[2] = np.abs(self.expected[2])
        self.state = [ops.array(x if k < self.used else x[:0]) for k, x in enumerate(self.expected)]
        self.control = ops.array([RATE, BETA, EPSILON], np.float64)
        self.status = ops.array(coded(Status, ACTIVE=active, UPDATES=UPDATES), np.float64)

    def with_gradient(self, gradient):
        return self.state[0], gradient, *self.state[1:]

    def expect_step(self, method, rule, where, gradient):
        values, first, second = self.expected[:, where]
        self.expected[:, where] = textbook_step(method, rule, values, gradient, first, second)

    def check(self):
        for k in range(self.used):
            self.bench.check(self.state[k], self.expected[k])


@ACTIVE
@METHODS
def test_update_dense(bench, method, momentum, active):
    ops, optimizer = bench.ops, Optimizer(bench, method, momentum, active, [SIZE])
    gradient, on_gradient = bench.normal(SIZE)
    rules = coded(
        Rule, RATE_SCALE=[1, 0.5, 2], MOMENTUM=momentum, DECAY=[0, 0.1, 0.2], MAX_VALUE=[0, 0.3, 0], SCALE=0.5
    )
    tables = ops.array(PIECES, np.int64), ops.array(rules, np.float64)
    ops.update_dense(
        method, *optimizer.with_gradient(on_gradient), *tables, optimizer.control, optimizer.status
    )
    for start, stop, parameter in PIECES:
        if active:
            optimizer.expect_step(method, rules[parameter], slice(start, stop), gradient[start:stop])
        gradient[start:stop] = 0
    optimizer.check()
    bench.check(on_gradient, gradient)


@ACTIVE
@METHODS
@pytest.mark.parametrize("width", [1, 301, 200])
def test_update_rows(bench, width, method, momentum, active):
    words, capacity, count = 41, 23, 17
    ops, optimizer = bench.ops, Optimizer(bench, method, momentum, active, [words, width])
    gradient, on_gradient = bench.normal(capacity, width)
    claimed, slot_of = bench.rng.permutation(words)[:capacity], np.full(words, -1)
    slot_of[claimed[:count]] = range(count)
    slots = bench.ints(slot_of), bench.ints(claimed), bench.ints([count])
    rule = coded(Rule, RATE_SCALE=0.5, MOMENTUM=momentum, DECAY=0.1, MAX_VALUE=0.3, SCALE=0.5)
    state = optimizer.with_gradient(on_gradient)
    ops.update_rows(method, state, slots, ops.array(rule, np.float64), optimizer.control, optimizer.status)
    if active:
        optimizer.expect_step(method, rule, claimed[:count], gradient[:count])
    optimizer.check()
    gradient[:count] = 0
    bench.check(on_gradient, gradient)
    assert set(ops.read(slots[0])) == {-1} and ops.read(slots[2]) == 0


@ACTIVE
def test_nesterov(bench, active):
    ops = bench.ops
    (gradient, on_gradient), (velocity, on_velocity), (direction, out) = (
        bench.normal(71, 301) for _ in range(3)
    )
    rule, status = coded(Rule, MOMENTUM=0.8, MAX_VALUE=0.3, SCALE=0.5), coded(Status, ACTIVE=active)
    ops.nesterov(on_gradient, on_velocity, ops.array(rule, np.float64), ops.array(status, np.float64), out)
    if active:
        velocity = 0.8 * velocity + np.clip(gradient / 2, -0.3, 0.3)
        direction = np.clip(gradient / 2, -0.3, 0.3) + 0.8 * velocity
    bench.check(on_velocity, velocity)
    bench.check(out, direction)


@pytest.mark.parametrize("squares", [None, [10.0, 6.0]])
def test_newton_schulz(bench, squares):
    (gram, on_gram), (factor, on_factor) = bench.normal(151, 151), bench.normal(151, 151)
    bench.ops.newton_schulz(on_gram, squares and bench.ops.array(squares, np.float64), on_factor)
    scale = 0.5 if squares else 1
    bench.check(
        on_factor, 3.4445 * scale * np.eye(151) - 4.775 * scale**3 * gram + 2.0315 * scale**5 * factor
    )


@pytest.mark.parametrize("by_rows", [False, True])
def test_rprop(bench, by_rows):
    """A first step, growth, its limit, a change of sign, its limit, the turn after one, and no gradient."""
    ops, shape = bench.ops, (1, -1) if by_rows else -1
    before = np.ones(7), [3, -2, 1e-30, -1, 1, 5, 0], [0, -1, 1, 1, -1, 0, 1], [0, 1, 1.9, 1, 0.3, 0.5, 1.5]
    state = values, gradient, last, steps = [ops.array(np.reshape(each, shape)) for each in before]
    rule = coded(Rule, RATE_SCALE=0.5, SCALE=0.25)
    shared = ops.array([RATE, 1.2, 0.5, 0.25, 2], np.float64), ops.array(coded(Status, ACTIVE=1), np.float64)
    if by_rows:
        slots = bench.ints([0]), bench.ints([0]), bench.ints([1])
        ops.update_rows(Method.RPROP, state, slots, ops.array(rule, np.float64), *shared)
    else:
        tables = ops.array([[0, 7, 0]], np.int64), ops.array([rule], np.float64)
        ops.update_dense(Method.RPROP, *state, *tables, *shared)
    signs, lengths = np.array([1, -1, 1, 0, 0, 1, 0]), np.array([1, 1.2, 2, 0.5, 0.25, 0.5, 1.5])
    bench.check(values.flat, 1 - 0.5 * RATE * signs * lengths)
    bench.check(last.flat, signs)
    bench.check(steps.flat, lengths)
    assert not ops.read(gradient).any()
