"""Events and their figures from random probabilities, against plain work on whole recordings."""

from itertools import groupby

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest, poisson

from nnlm.detection.events import EventFinder, EventRules
from nnlm.detection.scoring import Scoring, report_on
from nnlm.formats.labels import Region, Segment
from nnlm.requests.inference import EventOptions, TruthOptions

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


def expected_figures(probabilities, found, regions, unscored, collar):
    middles = (np.arange(FRAMES) + 0.5) * STEP

    def within(spans, margin=0):
        return np.array([any(a - margin <= time < b + margin for a, b, *_ in spans) for time in middles])

    scored = ~within([unscored])
    regions = [each for each in regions if not unscored[0] <= each.start <= each.end <= unscored[1]]
    background = scored & ~within(regions, collar)
    hits = alarms = fewest_repeats = 0
    detected, inside = np.zeros((2, *probabilities.shape), bool)
    for column, label in enumerate(LABELS):
        own = [region for region in regions if region.label == label]
        events = [(first, stop) for first, stop in found[column] if scored[first:stop].any()]
        touches = [
            [first * STEP <= each.end + collar and each.start - collar <= stop * STEP for each in own]
            for first, stop in events
        ]
        touches = np.reshape(touches, (len(events), len(own)))
        hits += touches[linear_sum_assignment(touches, maximize=True)].sum()
        outside = [background[first:stop].sum() * STEP for first, stop in events]
        alarms += np.ceil(np.divide(outside, 2)).sum()
        fewest_repeats += outside.count(0)
        for first, stop in events:
            detected[first:stop, column] = True
        inside[:, column] = within(own)
    detected, inside, probabilities = detected[scored], inside[scored], probabilities[scored]
    return fewest_repeats - hits, {
        "misses": len(regions) - hits,
        "false_alarms_per_hour": 3600 * alarms / (background.sum() * STEP) if background.any() else None,
        "frame_f1": 2 * (detected & inside).sum() / (detected.sum() + inside.sum()),
        "frame_auc": (probabilities[inside][:, None] > probabilities[~inside]).mean(),
    }


def detection_of(recordings, rules, truth, collar=0.5, limit=1):
    """The events and the report. Each recording is a list of blocks of [frames, labels]."""
    segments, blocks = [Segment(key, "", 0) for key in recordings], []
    scoring = Scoring(rules, TruthOptions(**truth, collar=collar, false_alarm_limit=limit))
    scoring.truth.match(segments)
    for segment, own in zip(segments, recordings.values(), strict=True):
        scoring.truth.set_length(segment, seconds := sum(map(len, own)) * rules.frame_seconds)
        finder = EventFinder(rules, segment.key)
        blocks += [finder.feed(frames, seconds, frames is own[-1]) for frames in own]
    report = report_on(blocks, scoring)
    return [event for block in blocks for event in block.events], report


def timed(folder, text):
    (folder / "references").write_text(text)
    return {"references": folder / "references"}


@pytest.mark.parametrize("seed", range(12))
def test_events_and_figures_are_those_of_brute_force(seed, tmp_path):
    random = np.random.default_rng(seed)
    waves = np.sin(np.cumsum(random.uniform(0, 1, (FRAMES, 2)), 0))
    probabilities = 1 / (1 + np.exp(1 - 2 * waves - random.normal(size=waves.shape)))
    thresholds, (hysteresis, collar) = random.uniform(0.1, 0.9, 2), random.uniform(0, 0.3, 2)
    shortest, gap = random.integers(0, 5, 2)
    edges = np.sort(random.uniform(0, FRAMES * STEP, 14)).reshape(-1, 2)
    regions = [Region(start, end, random.choice(LABELS), "") for start, end in edges]

    by_label = dict(zip(LABELS, thresholds, strict=True))
    options = EventOptions(
        threshold=by_label, hysteresis=hysteresis, min_duration=shortest * STEP, min_gap=gap * STEP
    )
    rules = EventRules(options, LABELS, STEP)
    blocks = np.split(probabilities, np.sort(random.integers(0, FRAMES + 1, 2 * seed)))
    unscored = np.cumsum(random.uniform(0, [3, 0.6 * (seed % 2)]))
    lines = [f"key {start} {end} {label}" for start, end, label, *_ in [*regions, (*unscored, "<unscored>")]]
    events, report = detection_of({"key": blocks}, rules, timed(tmp_path, "\n".join(lines)), collar)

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
        fewest_repeats, expected = expected_figures(probabilities, own, regions, unscored, collar)
        assert point["false_alarms_in_references"] >= fewest_repeats
        assert report["frame_auc"] == approx(expected.pop("frame_auc"), abs=1e-3)
        assert {name: point[name] for name in expected} == approx(expected)


WORD = EventRules(EventOptions(), ["word"], 0.5)  # half a second a frame


def report_of(recordings, references, **options):
    blocks = {key: [np.array(frames, float)[:, None]] for key, frames in recordings.items()}
    return detection_of(blocks, WORD, references, **options)[1]


def every_ten_seconds(folder):
    """36 references of two seconds."""
    return timed(folder, "".join(f"a {at + 4} {at + 6} word\n" for at in range(0, 360, 10)))


def test_an_endless_event_hits_once_and_raises_alarms_all_along(tmp_path):
    report = report_of({"a": [0.9] * 720}, every_ten_seconds(tmp_path), limit=1000)
    assert (report["events"], report["misses"], report["background_seconds"]) == (1, 35, 36 * 7)
    assert (report["false_alarms"], report["false_alarms_per_hour"], report["at_limit"]) == (126, 1800, None)


def test_a_detector_at_chance_gets_no_threshold(tmp_path):
    frames = np.random.default_rng(0).uniform(0.01, 0.99, 720)
    report = report_of({"a": frames}, every_ten_seconds(tmp_path), limit=60)
    assert report["at_limit"] is None
    assert all(point["misses"] + point["false_alarms"] > 30 for point in report["curve"])


def test_firing_twice_is_a_false_alarm_and_counts_against_a_threshold(tmp_path):
    frames = np.tile([0] * 8 + [0.9, 0, 0.6, 0] + [0] * 8, 36)
    report = report_of({"a": frames}, every_ten_seconds(tmp_path), limit=60)
    assert (report["events"], report["misses"], report["false_alarms"]) == (72, 0, 36)
    assert report["false_alarms_in_references"] == 36 and report["false_alarms_per_hour"] == 0
    assert (report["at_limit"]["threshold"], report["at_limit"]["false_alarms"]) == (0.9, 0)


@pytest.mark.parametrize(("seconds", "threshold"), [(262, None), (14000, 0.8)])
def test_a_rate_is_over_audio_without_keywords_and_a_threshold_needs_enough_of_it(
    tmp_path, seconds, threshold
):
    (tmp_path / "labels").write_text("".join(f"clip{number} word\n" for number in range(10)))
    clips = {f"clip{number}": [0, 0.8 * (number > 2), 0, 0] for number in range(10)}
    talk = np.zeros(2 * seconds)
    talk[[10, 50]] = 0.6
    report = report_of(clips | {"talk": talk}, {"labels": tmp_path / "labels"})
    assert (report["background_seconds"], report["false_alarms_per_hour"]) == (seconds, 2 * 3600 / seconds)
    low, high = (report[f"false_alarms_per_hour_{end}"] * seconds / 3600 for end in ("low", "high"))
    assert (poisson.sf(1, low), poisson.cdf(2, high)) == approx((0.025, 0.025))
    exact = binomtest(3, 10).proportion_ci()
    assert (report["miss_rate_low"], report["miss_rate_high"]) == approx((100 * exact.low, 100 * exact.high))
    assert (report["at_limit"] and report["at_limit"]["threshold"]) == threshold
