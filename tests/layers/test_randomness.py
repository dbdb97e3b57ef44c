"""The statistics of noise words and dropout masks, as layers draw them."""

import itertools

import numpy as np
import pytest
from case_data import WORDS, chunks, schema, sentences
from cases import graph_of
from network_rig import Rig, random_parameters
from scipy.stats import chisquare

from nnlm.network.parameters import initial_values


@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_noise_follows_the_counts(device, power):
    case = "type: embedding, size: 2", f"type: nce, noise: 2000, power: {power}"
    rig, chunk, draws = Rig(random_parameters(device, case, np.float32)), chunks()[0], []
    for step in range(10):
        rig.load(chunk, step)
        rig.forward()
        draws.append(rig.draws()["output"][0])
    q = np.maximum(schema()["tokens"].counts, 1.0) ** power
    found = np.bincount(np.concatenate(draws), minlength=WORDS)
    assert chisquare(found, found.sum() * q / q.sum()).pvalue > 1e-3
    assert abs(np.corrcoef(np.ravel(draws[:-1]), np.ravel(draws[1:]))[0, 1]) < 0.03


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_share_and_is_uncorrelated(device, rate):
    case = (
        "name: e, type: embedding, size: 128",
        f"name: a, type: dropout, rate: {rate}",
        f"name: b, type: dropout, rate: {rate}, from: e",
        "type: nce, noise: 1, from: [a, b]",
    )
    rig = Rig(random_parameters(device, case, np.float32), frames=16, lanes=16)
    [chunk] = chunks(sentences([16] * 16), frames=16, lanes=16)

    def mask(name, step, seed):
        rig.load(chunk, step, seed)
        rig.forward()
        x, y = (rig.ops.read(rig.network.space.values[each].data) for each in ("e", name))
        np.testing.assert_allclose(y[y != 0], x[y != 0] / (1 - rate), rtol=1e-6)
        return y != 0

    first = mask("a", 0, 0)
    masks = [first, mask("b", 0, 0), mask("a", 1, 0), mask("a", 0, 1)]
    shifted = [np.roll(first, shift, axis) for shift in (1, 2, 16) for axis in (0, 1)]
    limit = 4.5 / np.sqrt(first.size)  # standard errors of a correlation
    for each in masks:
        assert abs(each.mean() - (1 - rate)) < limit * np.sqrt(rate * (1 - rate))
    for a, b in [*itertools.combinations(masks, 2), *itertools.product(masks, shifted)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < limit


def test_a_filter_starts_with_its_fading_mean_and_deviation():
    memory = "name: m, type: memory, order: 2, lookahead: 1, init_mean: 2, init_std: 0.4, init_decay: 0.5"
    graph = graph_of(("type: linear, size: 5000", memory, "type: mse"))
    taps, fading = dict(initial_values(graph, 0))["m.filter"], np.array([1, 0.5, 0.25, 0.5])
    np.testing.assert_allclose([taps.mean(1), taps.std(1)], [2 * fading, 0.4 * fading], rtol=0.04)
