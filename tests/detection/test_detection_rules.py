"""Events and their figures from random probabilities, against plain work on whole recordings."""

from itertools import groupby, product

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest, poisson

from nnlm.detection.events import EventFinder, EventRules
from nnlm.detection.pieces import finder_for
from nnlm.detection.scoring import Scoring, report_on
from nnlm.formats.labels import Region, Segment
from nnlm.requests.inference import EventOptions, TruthOptions

FRAMES, STEP, LABELS = 120, 0.03, ["a", "b"]


def stretches(probabilities, threshold, hysteresis, shortest, gap):
    """In three passes: hysteresis, bridging and dropping. Lengths are in frames."""
    release, on, joined = min(threshold, max(threshold - hysteresis, 0.01)), [False], []
    for probability in probabilities:
        on.append(probability >= (release if on[-1] else threshold))
    for is_on, run in groupby(range(len(probabilities)), lambda frame: on[frame + 1]):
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


def expected_pieces(probabilities, options, length):
    """Pad the events of a whole recording, and then split them."""
    lengths = round(options.min_duration / STEP), round(options.min_gap / STEP)
    found = [
        (first, stop, column)
        for column, own in enumerate(probabilities.T)
        for first, stop in stretches(own, options.threshold, options.hysteresis, *lengths)
    ]
    pad, longest, pieces = options.pad, options.max_duration or 1e9, []
    quarter = max(1, int((longest - 2 * pad) / STEP) // 4)
    for first, stop, column in found:
        before = [(first - end) * STEP / 2 for begin, end, _ in found if begin < first]
        after = [(begin - stop) * STEP / 2 for begin, end, _ in found if end > stop]
        start = first * STEP - max(0, min(pad, first * STEP, *before))
        end, own = min(length, stop * STEP + max(0, min([pad, *after]))), probabilities[:, column]
        while end - start > longest:
            fitting = [at for at in range(first + quarter, stop) if at * STEP - start <= longest]
            cut = min(reversed([at for at in fitting if stop - at >= min(quarter, 17)]), key=own.__getitem__)
            pieces.append((start, cut * STEP, "abc"[column], own[first:cut].max()))
            first, start = cut, cut * STEP
        pieces.append((start, end, "abc"[column], own[first:stop].max()))
    return sorted((round(start, 6), round(end, 6), *rest) for start, end, *rest in pieces)


def random_case(seed):
    random = np.random.default_rng(seed)
    waves = np.sin(np.cumsum(random.uniform(0, random.uniform(0.1, 1), (FRAMES, 1 + seed % 3)), 0) + seed)
    noisy = 1 / (1 + np.exp(seed % 3 - 3 * waves - random.normal(size=waves.shape)))
    pad = float(random.choice([0, 0.01, 0.07, 0.2]))
    options = EventOptions(
        threshold=0.5,
        min_duration=random.integers(0, 6) * STEP,
        min_gap=random.integers(0, 4) * STEP,
        pad=pad,
        max_duration=None if seed % 4 == 0 else 2 * pad + round(random.uniform(0.03, 0.5), 3) + 0.0003,
        starts=True,
    )
    return noisy.round(1), options, EventRules(options, "abc"[: waves.shape[1]], STEP)  # with ties


def pieces_of(blocks, rules):
    finder, seconds = finder_for(rules, "key"), sum(map(len, blocks)) * STEP
    events = []
    for frames in blocks:
        settled = finder.settled()
        events += (new := finder.feed(frames, seconds, frames is blocks[-1], seconds + 0.02).events)
        assert all(event.start >= settled - 1e-6 for event in new)
    return events


@pytest.mark.parametrize("seeds", np.arange(240).reshape(4, -1).tolist())
def test_pieces_are_those_of_brute_force_however_the_frames_are_cut(seeds):
    for seed in seeds:
        probabilities, options, rules = random_case(seed)
        events = pieces_of([probabilities], rules)
        cuts = np.sort(np.random.default_rng(seed).integers(0, FRAMES + 1, seed))
        assert pieces_of(np.split(probabilities, cuts), rules) == events
        pieces = sorted(event for event in events if not event.is_start)
        assert pieces == expected_pieces(probabilities, options, FRAMES * STEP + 0.02)

        begun = set()
        for event in events:
            (begun.add if event.is_start else begun.remove)((event.start, event.label))
        assert not begun and len(events) == 2 * len(pieces)

        # Nothing is lost, and no moment gets into a second piece.
        plain = EventFinder(rules, "key").feed(probabilities, FRAMES * STEP, True).events
        times = np.arange(-0.1, 4, 0.005) + 0.001
        within, before = (
            sum((e.start < times) * (times < e.end) * 1 for e in own) for own in (pieces, plain)
        )
        if len(rules.labels) == 1:
            assert np.all(before <= within) and np.all(within <= 1)
        assert np.all((within == before) | (before == 0))
        assert all(0 < each.end - each.start <= (options.max_duration or 4) for each in pieces)


def test_a_start_comes_with_the_frame_that_makes_it_certain():
    """That is, once it is there whatever the next frames are. Five of them can settle any open event."""
    futures = [np.array(each, float)[:, None] for each in product([0, 1], repeat=5)]
    options = EventOptions(threshold=0.5, min_duration=3 * STEP, min_gap=2 * STEP, pad=0.05, starts=True)
    rules, probabilities = EventRules(options, "a", STEP), np.random.default_rng(3).uniform(0, 0.8, (60, 1))
    finder, announced = finder_for(rules, "key"), set()
    for frames in range(1, len(probabilities)):
        events = finder.feed(probabilities[frames - 1 : frames], frames * STEP, False).events
        announced |= {event.start for event in events if event.is_start}
        outcomes = (
            expected_pieces(np.vstack([probabilities[:frames], each]), options, 9) for each in futures
        )
        assert announced == set.intersection(*({piece[0] for piece in pieces} for pieces in outcomes))
    assert len(announced) > 3


def test_endless_speech_comes_in_pieces_and_is_not_held():
    finder = finder_for(EventRules(EventOptions(max_duration=3, pad=0.1), "a", STEP), "key")
    second = np.full((33, 1), 0.9)
    second[7] = 0.6
    ends = []
    for seconds in range(1, 100):
        ends += [event.end for event in finder.feed(second, seconds * 0.99, False).events]
        assert seconds * 0.99 - finder.settled() < 3 + 0.1 + 0.51
    assert ends == approx(2.19 + 2.97 * np.arange(33))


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
