import numpy as np
import pytest
import torch
from torch.nn import functional


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("lengths, width", [([1], 1), ([5, 0, 1, 4], 3), ([40, 17, 33], 267)])
def test_reverse(bench, lengths, width, add):
    frames, lanes = max(lengths) + 1, len(lengths)
    (x, on_x), (before, out) = bench.normal(frames * lanes, width), bench.output(add, frames * lanes, width)
    expected = np.zeros((frames, lanes, width))
    for lane, length in enumerate(lengths):
        expected[:length, lane] = x[lane::lanes][:length][::-1]
    bench.ops.reverse(on_x, bench.ints(lengths), out, add)
    bench.check(out, before + expected.reshape(x.shape))


def masked(ops, lengths, shape, step=0, salt=7, frames=range(30), width=12):
    """[lanes, frames, width]"""
    x, random = ops.array(np.ones((len(frames) * len(lengths), width))), ops.array([3, step], np.int64)
    ops.mask_bands(x, ops.array(lengths, np.int32), frames.start, ops.array(shape, np.int64), random, salt)
    return ops.read(x).reshape(len(frames), len(lengths), width).swapaxes(0, 1) == 0


def runs(flags):
    """The start and stop of the one run in each row that has any."""
    edges = [np.flatnonzero(np.diff(np.r_[0, row, 0])) for row in flags if row.any()]
    assert {len(each) for each in edges} == {2}
    return np.transpose(edges)


@pytest.mark.parametrize("length, percent, longest", [(30, 100, 5), (16, 20, 3), (2, 100, 2)])
def test_a_time_mask_has_any_width_up_to_its_limits_within_the_utterance(bench, length, percent, longest):
    found = masked(bench.ops, [length] * 200, (1, 5, percent, 0, 0, 2), width=2)
    assert (found.any(2) == found.all(2)).all() and not found.any((1, 2)).all()
    starts, stops = runs(found[:, :, 0])
    assert (starts.min(), stops.max(), set(stops - starts)) == (0, length, set(range(1, longest + 1)))


@pytest.mark.parametrize("widest", [3, 99])
def test_a_frequency_mask_repeats_in_each_spliced_frame(bench, widest):
    found = masked(bench.ops, [2] * 100, (0, 0, 0, 1, widest, 4), frames=range(2))
    assert (found == np.tile(found[:, :1, :4], (1, 2, 3))).all()
    starts, stops = runs(found[:, 0, :4])
    assert (starts.min(), stops.max(), set(stops - starts)) == (0, 4, set(range(1, min(widest, 4) + 1)))


def test_masks_depend_on_the_step_and_the_layer_and_not_on_the_device_or_the_cut(bench, cpu):
    arguments = [30, 0, 21, 9], (3, 6, 50, 2, 2, 6)
    found = masked(bench.ops, *arguments)
    assert (found == masked(type(bench.ops)(cpu), *arguments)).all()
    assert (found[:, 11:] == masked(bench.ops, *arguments, frames=range(11, 30))).all()
    for change in {"step": 1}, {"salt": 8}:
        assert (found != masked(bench.ops, *arguments, **change)).any()


# Frames, labels, and whether the utterance counts.
EDGES = [
    (9, [1, 2, 3], True),
    (9, [2, 2, 1, 1, 2], True),
    (5, [3, 3, 3], True),
    (4, [3, 3, 3], False),
    (3, [1, 2, 1], True),
    (6, [], True),
    (1, [], True),
    (1, [2], True),
    (0, [], False),
    (4, [-1] * 4, False),
]
LONG = [(300, np.random.default_rng(0).integers(1, 4, 140).tolist(), True), (170, [5, 299], True)]


@pytest.mark.parametrize("utterances, classes, scale", [(EDGES, 4, 1), (EDGES, 4, 60), (LONG, 300, 2)])
def test_ctc_matches_pytorch(bench, utterances, classes, scale):
    ops, lanes, weight = bench.ops, len(utterances), 0.5
    frames = max(length for length, _, _ in utterances) + 1
    states = 2 * max(len(labels) for _, labels, _ in utterances) + 1
    logits = torch.tensor(scale * bench.rng.normal(size=(frames, lanes, classes)), requires_grad=True)
    targets, marks = np.full((2, frames, lanes), -1)
    losses = np.zeros((frames, lanes))
    for lane, (length, labels, counts) in enumerate(utterances):
        targets[:length, lane] = [*labels, *[0] * length][:length]
        if counts:
            own = logits[:length, lane].log_softmax(1)
            loss = functional.ctc_loss(own, torch.IntTensor(labels), [length], [len(labels)], reduction="sum")
            (weight * loss).backward()
            losses[:length, lane], marks[:length, lane] = weight * loss.item() / length, 0

    log_probs = ops.array(logits.detach().log_softmax(2).flatten(0, 1).numpy())
    alphas, betas = (ops.array(np.full((rows * lanes, states), np.nan), np.float64) for rows in (frames, 2))
    lengths = bench.ints([length for length, _, _ in utterances])
    shared = log_probs, bench.ints(targets.ravel()), lengths, weight, alphas
    on_losses, on_marks = bench.garbage(frames * lanes), bench.ints(np.full(frames * lanes, 9))
    ops.ctc_forward(*shared, on_losses, on_marks)
    bench.check(on_losses, losses.ravel())
    bench.check(on_marks, marks.ravel())
    ops.ctc_backward(*shared, on_marks, betas)
    bench.check(log_probs, logits.grad.flatten(0, 1).numpy())
    assert not ops.read(log_probs)[marks.ravel() < 0].any()


@pytest.mark.parametrize("classes, keep_none", [(4, False), (4, True), (2, False)])
def test_pooling_chooses_the_first_best_and_the_first_worst_frame(bench, classes, keep_none):
    labels = [label if label < classes else 0 for label in (0, 1, 2, -1, 1, 0, 3, 0, 2, 3)]
    lengths, none = [300, 170, 1, 9, 3, 0, 200, 40, 50, 60], 1
    log_probs = bench.rng.integers(-60, 0, (300, len(labels), classes))  # so that there are ties
    targets, expected = np.full((2, *log_probs.shape[:2]), -1)
    for lane, (label, length) in enumerate(zip(labels, lengths, strict=True)):
        frames, own = np.arange(length // 3, length), log_probs[:, lane]  # as after a warm-up
        targets[frames, lane] = label
        if label < 0 or not length:
            continue
        if rivals := list(set(range(classes)) - {label, none}):
            worst = frames[own[frames][:, rivals].max(1).argmax()]
            expected[worst, lane] = label if own[worst, label] > own[worst, none] else none
        if label != none:
            timely = frames[frames >= min(45, length - 1)]
            expected[timely[own[timely, label].argmax()], lane] = label
        elif keep_none:
            expected[frames, lane] = none
    scores, chosen = bench.ops.array(log_probs.reshape(-1, classes)), bench.ints(np.full(targets.size, 9))
    bench.ops.pool_targets(scores, bench.ints(targets.ravel()), len(labels), 45, none, keep_none, chosen)
    bench.check(chosen, expected.ravel())


def test_pooling_does_not_hide_a_model_that_has_diverged(bench):
    chosen = bench.ints([9] * 3)
    bench.ops.pool_targets(bench.garbage(3, 2), bench.ints([-1, 1, 1]), 1, 0, 0, False, chosen)
    bench.check(chosen, [-1, 1, -1])
