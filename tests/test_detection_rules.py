"""Events and their figures from random probabilities, against plain work on whole recordings."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from nnlm.decoding.detection.events import Rules
from nnlm.decoding.detection.outputs import Heard
from nnlm.decoding.detection.recordings import Detection
from nnlm.decoding.detection.references import References
from nnlm.decoding.detection.scoring import Scoring, best_within
from nnlm.formats.regions import Region

FRAMES, STEP, LABELS = 120, 0.03, ["a", "b"]


def stretches(probabilities, threshold, hysteresis, shortest, gap):
    """In three passes: hysteresis, bridging and dropping. Lengths are in frames."""
    release, on, joined = min(threshold, max(threshold - hysteresis, 0.01)), [False], []
    for probability in probabilities:
        on.append(probability >= (release if on[-1] else threshold))
    for is_on, run in groupby(range(FRAMES), lambda frame: on[frame + 1]):
        frames = list(run)
        if is_on and joined and frames[0] - joined[-1][1] < gap:
            joined[-1][1] = frames[-1] + 1
        elif is_on:
            joined.append([frames[0], frames[-1] + 1])
    return [(first, stop) for first, stop in joined if stop - first >= shortest]


def expected_figures(probabilities, found, regions, collar):
    hits = alarms = 0
    detected, inside = np.zeros((2, *probabilities.shape), bool)
    middles = (np.arange(FRAMES) + 0.5) * STEP
    for column, label in enumerate(LABELS):
        own = [region for region in regions if region.label == label]
        touches = [
            [first * STEP <= each.end + collar and each.start - collar <= stop * STEP for each in own]
            for first, stop in found[column]
        ]
        hits += sum(map(any, zip(*touches, strict=True)))
        alarms += sum(not any(row) for row in touches)
        for first, stop in found[column]:
            detected[first:stop, column] = True
        for each in own:
            inside[:, column] |= (each.start <= middles) & (middles < each.end)
    return {
        "misses": len(regions) - hits,
        "false_alarms": alarms,
        "frame_f1": 2 * (detected & inside).sum() / (detected.sum() + inside.sum()),
        "frame_auc": (probabilities[inside][:, None] > probabilities[~inside]).mean(),
    }


@pytest.mark.parametrize("seed", range(12))
def test_events_and_figures_are_those_of_brute_force(seed):
    random = np.random.default_rng(seed)
    waves = np.sin(np.cumsum(random.uniform(0, 1, (FRAMES, 2)), 0))
    probabilities = 1 / (1 + np.exp(1 - 2 * waves - random.normal(size=waves.shape)))
    thresholds, (hysteresis, collar) = random.uniform(0.1, 0.9, 2), random.uniform(0, 0.3, 2)
    shortest, gap = random.integers(0, 5, 2)
    edges = np.sort(random.uniform(0, FRAMES * STEP, 14)).reshape(-1, 2)
    regions = [Region(start, end, random.choice(LABELS), "") for start, end in edges]

    rules = Rules(LABELS, thresholds, hysteresis, shortest * STEP, gap * STEP, STEP)
    blocks = np.split(probabilities, np.sort(random.integers(0, FRAMES + 1, 2 * seed)))
    pieces = [Heard("key", block, FRAMES * STEP, block is blocks[-1]) for block in blocks]
    scoring = Scoring(rules, References({"key": regions}, [Path()], timed=True), collar, 1)
    detection = Detection(pieces, rules, scoring)
    events, report = [event for _, event in detection], detection.report()

    def found_at(own):
        return [stretches(probabilities[:, n], own[n], hysteresis, shortest, gap) for n in range(2)]

    found = found_at(thresholds)
    in_order = sorted((stop, column, first) for column in range(2) for first, stop in found[column])
    assert events == [
        (approx(first * STEP), approx(stop * STEP), LABELS[column], probabilities[first:stop, column].max())
        for stop, column, first in in_order
    ]
    for point in report, *report["curve"][seed::12]:
        own = found if point is report else found_at([point["threshold"]] * 2)
        expected = expected_figures(probabilities, own, regions, collar)
        assert report["frame_auc"] == approx(expected.pop("frame_auc"), abs=1e-3)
        assert {name: point[name] for name in expected} == approx(expected)


def test_a_detector_that_never_stops_is_not_the_best():
    points = [(0.1, 0, 1), (0.3, 0, 40), (0.5, 2, 1), (0.7, 2, 0), (0.9, 5, 0)]
    curve = [
        dict(zip(("threshold", "misses", "false_alarms_per_hour"), each, strict=True)) for each in points
    ]
    assert best_within(curve, 1)["threshold"] == 0.7
    assert best_within(curve[:2], 1) is None
