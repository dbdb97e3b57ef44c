import itertools

import numpy as np
import pytest
from scipy.special import expit, log_softmax, logsumexp

from nnlm.backend.codes import Status, Summary
from nnlm.backend.ops import Ops

SHAPES = pytest.mark.parametrize("rows, classes", [(4, 3), (37, 301), (3, 12), (5, 4999), (6, 2000)])


@SHAPES
@pytest.mark.parametrize("spread", [1, 100])
def test_softmax_loss(bench, spread, rows, classes):
    (logits, on_logits), (bias, on_bias) = bench.normal(rows, classes, scale=spread), bench.normal(classes)
    (targets, on_targets), losses = bench.ids(rows, classes), bench.garbage(rows)
    bench.ops.softmax_loss(on_logits, on_bias, on_targets, 0.5, losses)
    log_probs, weights = log_softmax(logits + bias, 1), 0.5 * (targets >= 0)
    bench.check(losses, -weights * log_probs[np.arange(rows), targets])
    bench.check(on_logits, weights[:, None] * (np.exp(log_probs) - (targets[:, None] == np.arange(classes))))


@SHAPES
def test_summarize_logits_in_slices(bench, rows, classes):
    (logits, _), (bias, on_bias) = bench.normal(rows, classes, scale=5), bench.normal(classes)
    out = bench.garbage(rows, len(Summary))
    for first, stop in itertools.pairwise([0, classes // 3, classes - 1, classes]):
        part = bench.ops.array(logits[:, first:stop])
        bench.ops.summarize_logits(part, on_bias[first:stop], first > 0, out)
    logits += bias
    expected = np.empty(out.shape)
    expected[:, Summary.MAXIMUM] = logits.max(1)
    expected[:, Summary.EXP_SUM] = np.exp(logsumexp(logits, 1) - logits.max(1))
    bench.check(out, expected)


@SHAPES
def test_chosen_logits(bench, rows, classes):
    (hidden, on_hidden), (table, on_table) = bench.normal(rows, 70), bench.normal(classes, 70)
    (bias, on_bias), (ids, _) = bench.normal(classes, 1), bench.ids(3 * rows, classes)
    chosen, out = bench.rng.integers(rows, size=len(ids)), bench.garbage(len(ids))
    bench.ops.chosen_logits(on_hidden, on_table, on_bias, bench.ints(np.c_[chosen, ids]), out)
    bench.check(out, (hidden @ table.T + bias.T)[chosen, ids] * (ids >= 0))


def draw(device, probabilities, seed=1, step=2, salt=3, count=20_001, even=False):
    ops = Ops(device)
    ids = ops.zeros(count, dtype=np.int32)
    ops.draw_noise(
        ops.array(np.cumsum(probabilities), np.float64), ops.array([seed, step], np.int64), salt, ids, even
    )
    return ops.read(ids)


def test_even_noise_keeps_close_to_its_distribution_in_a_step_and_over_steps(cpu, cuda):
    """Independent draws would miss by several times as much."""
    probabilities = np.random.default_rng(0).dirichlet(np.full(200, 0.3))
    steps = [draw(cpu, probabilities, step=step, count=50, even=True) for step in range(100)]
    counts = np.array([np.bincount(ids, minlength=200) for ids in steps])
    assert np.abs(counts - 50 * probabilities).max() < 1
    assert np.abs(counts.sum(0) - 5000 * probabilities).max() < 3
    assert (draw(cuda, probabilities, step=99, count=50, even=True) == steps[99]).all()
    for change in ("seed", "salt"):
        assert (draw(cpu, probabilities, step=0, count=50, even=True, **{change: 9}) != steps[0]).any()


def test_noise_follows_its_distribution(device):
    probabilities = np.array([0, 0.5, 0.125, 0, 0.25, 0.125, 0])
    ids = draw(device, probabilities)
    shares = np.bincount(ids, minlength=7) / len(ids)
    np.testing.assert_allclose(shares, probabilities, rtol=0.06)
    for change in ("seed", "step", "salt"):
        agreement = (draw(device, probabilities, **{change: 9}) == ids).mean()
        assert agreement == pytest.approx(probabilities @ probabilities, abs=0.015), change


def test_devices_draw_the_same_noise(cpu, cuda):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(1001))
    assert (draw(cpu, probabilities, 2**40, 2**33) == draw(cuda, probabilities, 2**40, 2**33)).all()


def test_noise_offsets(bench):
    (bias, on_bias), (baseline, on_baseline) = bench.normal(53), bench.normal(53)
    noise, out = bench.rng.integers(53, size=301), bench.garbage(301)
    bench.ops.noise_offsets(bench.ints(noise), on_bias, on_baseline, out)
    bench.check(out, (bias - baseline)[noise])


@pytest.mark.parametrize(
    "rows, noise, width", [(4, 1, 3), (37, 301, 19), (37, 7, 301), (37, 300, 20), (6, 8, 600)]
)
@pytest.mark.parametrize("spread", [1, 100])
def test_nce_loss_and_the_targets_backward(bench, spread, rows, noise, width):
    ops, words = bench.ops, 23
    scores, on_scores = bench.normal(rows, noise, scale=spread)
    inputs = [bench.normal(*shape) for shape in [(noise,), (rows, width), (words, width), (words,), (words,)]]
    (offsets, hidden, table, bias, baseline), on_inputs = zip(*inputs, strict=True)
    targets, on_targets = bench.ids(rows, words)
    on_target_errors, losses = bench.garbage(rows), bench.garbage(rows)
    ops.nce_loss(on_scores, *on_inputs, on_targets, 0.5, on_target_errors, losses)

    weights = 0.5 * (targets >= 0)
    own = (hidden * table[targets]).sum(1) + (bias - baseline)[targets]
    target_errors = -weights * expit(-own)
    bench.check(losses, weights * (np.logaddexp(0, -own) + np.logaddexp(0, scores + offsets).sum(1)))
    bench.check(on_scores, weights[:, None] * expit(scores + offsets))
    bench.check(on_target_errors, target_errors)

    (before, out), table_rows = bench.normal(rows, width), bench.garbage(rows, width)
    ops.nce_target_backward(on_target_errors, on_targets, *on_inputs[1:3], out, table_rows)
    bench.check(out, before + target_errors[:, None] * table[targets])
    bench.check(table_rows, target_errors[:, None] * hidden)


@pytest.mark.parametrize("rows", [3, 5001])
def test_tally(bench, rows):
    (losses, on_losses), (targets, on_targets) = bench.normal(rows), bench.ids(rows, 9)
    expected = np.arange(1.0, len(Status) + 1)
    status = bench.ops.array(expected, np.float64)
    bench.ops.tally(on_losses, on_targets, status)
    expected[[Status.LOSS, Status.COUNT]] += losses.sum(), (targets >= 0).sum()
    np.testing.assert_allclose(bench.ops.read(status), expected, 1e-11)


@SHAPES
@pytest.mark.parametrize("spread", [1, 100])
def test_log_softmax(bench, spread, rows, classes):
    (logits, on_logits), (bias, on_bias) = bench.normal(rows, classes, scale=spread), bench.normal(classes)
    bench.ops.log_softmax(on_logits, on_bias)
    bench.check(on_logits, log_softmax(logits + bias, 1))


@pytest.mark.parametrize("shape", [(4, 1), (71, 301)], ids=str)
@pytest.mark.parametrize("squared", [False, True])
def test_regression_loss(bench, squared, shape):
    (y, on_y), (targets, _), units = bench.normal(*shape), bench.normal(*shape), 0.5 + np.arange(shape[1]) % 3
    targets[bench.rng.random(shape) < 0.2] = np.nan
    targets[:2, 0] = np.nan, y[1, 0]
    out = losses, slopes, marks = bench.garbage(*shape), bench.garbage(*shape), bench.ints(np.full(shape, 7))
    bench.ops.regression_loss(on_y, bench.ops.array(targets), bench.ops.array(units), squared, 0.5, *out)
    error = np.nan_to_num(y - targets) * units
    bench.check(losses, 0.5 * (error**2 if squared else abs(error)))
    bench.check(slopes, 0.5 * units * (2 * error if squared else np.sign(error)))
    np.testing.assert_array_equal(bench.ops.read(marks) < 0, np.isnan(targets))
