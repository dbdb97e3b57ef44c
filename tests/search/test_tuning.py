"""The tuner's fit, on made-up lists whose best weights are known."""

import numpy as np
import pytest

from nnlm.search.terms import ACOUSTIC, FIRST_PASS, LM, OOVS, WORDS
from nnlm.search.tuning import Lists, fit

TERMS = [LM, FIRST_PASS, WORDS, OOVS]
UNTUNED = {LM: 0.3, FIRST_PASS: 0.0, WORDS: 0.0, OOVS: 2.4}


def fitted(rows, errors, size, untuned=UNTUNED, given=None, may_reward=True):
    """`rows` has the acoustic costs, and then each term's."""
    lists = Lists([ACOUSTIC, *untuned], rows, errors, [size] * (len(errors) // size))
    return list(fit(lists, untuned.__or__, given or {}, may_reward).values())


def errors_under(weights, rows, errors, size):
    best = ([1, *weights] @ rows).reshape(-1, size).argmin(1)
    return errors.reshape(-1, size)[np.arange(len(best)), best].sum()


def planted(rows, truth, size):
    """The best hypothesis under the true weights has no error, and each other has one."""
    totals = ([1, *truth] @ rows).reshape(-1, size)
    return (totals > totals.min(1, keepdims=True)).ravel().astype(int)


@pytest.mark.parametrize("truth", [[0.3, 0, -0.5, 1], [15, 0, -40, 60], [8, 6, 10, 0], [0.2, 0.4, -2, 0]])
def test_planted_weights_are_found_at_any_scale(truth):
    random, count, size = np.random.default_rng(1), 300, 6
    words, oovs = random.integers(8, 11, count * size), random.random(count * size) < 0.2
    models = 5 * words + random.normal(0, 3, count * size) + random.normal(0, 2, (2, count * size))
    rows = np.array([random.normal(0, 4 * sum(truth[:2]), count * size), *models, words, oovs])
    rows[2] *= truth[1] > 0
    errors = planted(rows, truth, size)
    found = fitted(rows, errors, size)
    assert errors_under(found, rows, errors, size) <= 0.03 * count
    assert found[:2] == pytest.approx(truth[:2], rel=0.25)


@pytest.mark.parametrize("scale", [0.05, 1, 40])
def test_any_named_terms_are_fitted_and_given_or_idle_ones_stay(scale):
    random, count, size = np.random.default_rng(1), 400, 6
    truth = scale * np.array([0.3, 0, -0.5, 0.2, 0.4, 0.1])
    terms = random.normal(0, 3, count * size) + random.normal(0, 2, (6, count * size))
    terms[1] = 7  # the same for every hypothesis
    rows = np.vstack([random.normal(0, 3 * scale, count * size), terms])
    untuned = {LM: 0.3, FIRST_PASS: 0.123, WORDS: 0.0, "second": 0.0, "third": 0.3, "fourth": 0.3}
    errors = planted(rows, truth, size)
    found = fitted(rows, errors, size, untuned, {"fourth": truth[5]})
    assert errors_under(found, rows, errors, size) <= 0.05 * count
    assert (found.pop(1), found[-1]) == (0.123, truth[5])
    assert found == pytest.approx(np.delete(truth, 1), abs=0.05 * scale)


def test_only_penalties_turn_negative():
    rows = np.random.default_rng(0).normal(0, 2, (5, 1800))
    errors = planted(rows, [0.5, -0.3, -0.5, -0.5], 6)
    found = fitted(rows, errors, 6)
    assert found[1] == 0 and found[2] < 0 and found[3] < 0
    assert fitted(rows, errors, 6, may_reward=False)[3] == 0


def test_lists_without_an_acoustic_cost_or_without_errors_can_be_fitted():
    rows, errors = np.array([[0.0, 0, 0, 0], [1, 0, 0, 2]]), np.array([1, 0, 0, 1])
    assert errors_under(fitted(rows, errors, 2, {LM: 0.3}), rows, errors, 2) == 0
    assert fitted(rows, 0 * errors, 2, {LM: 0.3}) == [0.3]


@pytest.mark.parametrize("impossible", [1e4, 1e10, 1e200])
@pytest.mark.parametrize("row", [0, 1])
def test_an_impossible_hypothesis_does_not_mislead(row, impossible):
    """The last term differs only in that hypothesis."""
    rows, truth = np.random.default_rng(1).normal(0, 2, (4, 1200)), [0.3, 0.5, 0]
    errors = planted(rows, truth, 6)
    rows[3] = 0
    rows[[row, 3], errors.argmin()] = impossible, -1
    found = fitted(rows, errors, 6, {LM: 0.3, FIRST_PASS: 0.0, WORDS: 0.0})
    assert found == pytest.approx(truth, abs=0.03)


def noisy_lists(random, count, truth):
    """Errors follow the total under `truth`, but mostly chance."""
    rows = random.normal(0, [[1], [3], [0], [0.6], [0.4]], (5, 8 * count))
    return rows, np.round(0.4 * ([1, *truth] @ rows) + random.normal(9, 0.6, 8 * count)).astype(int)


def test_little_data_does_little_harm_and_much_data_finds_the_truth():
    random, truth = np.random.default_rng(0), [0.4, 0, -0.3, 2]
    held_out = noisy_lists(random, 2000, truth)
    untuned = errors_under(UNTUNED.values(), *held_out, 8)
    for _ in range(5):
        found = fitted(*noisy_lists(random, 10, truth), 8, may_reward=False)
        assert errors_under(found, *held_out, 8) < 1.01 * untuned
    truth = [0.4, 0, -0.3, -1]
    found, held_out = fitted(*noisy_lists(random, 900, truth), 8), noisy_lists(random, 2000, truth)
    best, tuned, untuned = (errors_under(each, *held_out, 8) for each in (truth, found, UNTUNED.values()))
    assert tuned - best < 0.1 * (untuned - best)


@pytest.mark.parametrize("factor", [1e-3, 1e4])
def test_the_unit_of_the_acoustic_costs_does_not_matter(factor):
    rows, errors = noisy_lists(np.random.default_rng(0), 600, [0.4, 0, -0.3, 2])
    expected = errors_under(fitted(rows, errors, 8), rows, errors, 8)
    rows[0] *= factor
    assert errors_under(fitted(rows, errors, 8), rows, errors, 8) < expected + 15
