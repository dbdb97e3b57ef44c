"""Comparing events with references, at the chosen thresholds and along a curve of others, in one pass.

Nothing here grows with the length of the audio.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.speech.annotations import Marks
from nnlm.detection.events import Event, EventRules, FrameBlock, FrameEvent, Tracker
from nnlm.detection.references import ClipTruth, RegionTruth
from nnlm.detection.report import CurvePoint, DetectionReport, DetectionScores, ErrorRates, LabelRates
from nnlm.metrics.reports import ratio
from nnlm.requests.inference import TruthOptions

_BINS, _WIDEST_LOGIT = 1 << 14, 24.0
_ROUNDING = 1e-6
_TAIL = 0.025  # at each end of an interval
_ENDLESS = 1e9  # seconds
_ALARM_SECONDS = 2.0  # a false alarm that goes on counts again after so long

Interval: TypeAlias = tuple[float, float]  # a start and an end, in seconds
CURVE = (
    *(0.001, 0.002, 0.005, 0.01),
    *(percent / 100 for percent in range(2, 100, 2)),
    *(0.99, 0.995, 0.998, 0.999, 0.9995, 0.9999),
)


def _hourly_bound(count: int, seconds: float, quantile: float) -> float | None:
    """Return an end of the exact interval of a Poisson rate. The upper one takes the count plus one."""
    from scipy.special import gammaincinv  # a live detector need not load SciPy

    return ratio(3600 * float(gammaincinv(count, quantile)) if count else 0.0, seconds)


def _lowest_percentage(count: int, trials: int) -> float:
    """Return the lower end of Clopper and Pearson's 95% interval."""
    from scipy.special import betaincinv

    return 100 * float(betaincinv(count, trials - count + 1, _TAIL)) if count else 0.0


@final
@dataclass
class Counts:
    references: int = 0
    hits: int = 0
    in_background: int = 0  # false alarms
    in_references: int = 0  # false alarms too: repeats, and wrong labels
    reference_frames: int = 0
    detected_frames: int = 0
    correct_frames: int = 0

    @staticmethod
    def total(parts: Iterable["Counts"]) -> "Counts":
        return Counts(*map(sum, zip(*map(astuple, parts), strict=True)))

    def rates(self, background_seconds: float) -> ErrorRates:
        references, correct = self.references, self.correct_frames
        misses = references - self.hits
        return ErrorRates(
            references=references,
            misses=misses,
            miss_rate=ratio(100 * misses, references),
            miss_rate_low=_lowest_percentage(misses, references) if references else None,
            miss_rate_high=100 - _lowest_percentage(self.hits, references) if references else None,
            false_alarms=self.in_background + self.in_references,
            false_alarms_in_references=self.in_references,
            false_alarms_per_hour=ratio(3600 * self.in_background, background_seconds),
            false_alarms_per_hour_low=_hourly_bound(self.in_background, background_seconds, _TAIL),
            false_alarms_per_hour_high=_hourly_bound(self.in_background + 1, background_seconds, 1 - _TAIL),
            frame_precision=ratio(correct, self.detected_frames),
            frame_recall=ratio(correct, self.reference_frames),
            frame_f1=ratio(2 * correct, self.detected_frames + self.reference_frames),
        )


@final
class FrameSet:
    """The frames whose middles lie in any of the spans."""

    def __init__(self, spans: Iterable[Interval], frame_seconds: float) -> None:
        times = (min(time, _ENDLESS) for span in sorted(spans) for time in span)
        edges = (max(0, math.ceil(time / frame_seconds - 0.5 - _ROUNDING)) for time in times)
        self._edges = list(accumulate(edges, max))  # first, stop, first, stop...
        self._edge_array = np.array(self._edges, np.int64)
        self._before = [0, *accumulate(np.diff(self._edge_array)[::2].tolist())]

    def mask(self, first: int, stop: int) -> HostArray:
        return np.asarray(self._edge_array.searchsorted(np.arange(first, stop), "right") % 2 == 1)

    def count(self, first: int, stop: int) -> int:
        return self._count_before(stop) - self._count_before(first)

    def _count_before(self, frame: int) -> int:
        passed = bisect_right(self._edges, frame)
        whole: int = self._before[passed // 2]
        return whole + frame - self._edges[passed - 1] if passed % 2 else whole


@final
class FrameScores:
    """Each label's probabilities outside and inside its references, as histograms of their logits."""

    def __init__(self, labels: int) -> None:
        self._counts = np.zeros((labels, 2, _BINS), np.int64)

    def add(self, label: int, probabilities: HostArray, inside: HostArray) -> None:
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities) - np.log1p(-np.minimum(probabilities, 1))
        bins = np.clip((logits / _WIDEST_LOGIT + 1) * (_BINS / 2), 0, _BINS - 1).astype(np.intp)
        np.add.at(self._counts[label].ravel(), bins + _BINS * inside, 1)

    def auc(self, label: int | None = None) -> float | None:
        """How often a frame inside scores above one outside; a tie is half. By default, of all labels."""
        outside, inside = (self._counts.sum(0) if label is None else self._counts[label]).astype(np.float64)
        wins = (inside * (outside.cumsum() - outside / 2)).sum()
        return ratio(float(wins), float(inside.sum() * outside.sum()))


@final
class _LabelScoring:
    """It scores one label in one recording, at each threshold. An event hits at most one reference."""

    def __init__(self, scoring: "Scoring", column: int, marks: Marks) -> None:
        rules, self._scoring, self._counts = scoring.rules, scoring, scoring.counts[column]
        own = [each[:2] for each in marks.regions if each.label == rules.labels[column]]
        self.inside_or_unscored = FrameSet(own + [each[:2] for each in marks.unscored], rules.frame_seconds)
        self._trackers = [Tracker(threshold, rules) for threshold in (rules.thresholds[column], *CURVE)]
        self._waiting = [deque(own) for _ in self._trackers]  # the references that are neither hit nor past
        for counts in self._counts:
            counts.references += len(own)

    def feed(self, probabilities: Sequence[float], start: int) -> None:
        highest = max(probabilities, default=0.0)
        for point, tracker in enumerate(self._trackers):
            if not tracker.is_idle_below(highest):
                self._count(point, tracker.feed(probabilities, start))

    def finish(self, frames: int) -> None:
        inside = self.inside_or_unscored.count(0, frames) - self._scoring.unscored.count(0, frames)
        for point, tracker in enumerate(self._trackers):
            self._count(point, tracker.ongoing())
            self._counts[point].reference_frames += inside if self._scoring.truth.timed else 0

    def _count(self, point: int, events: Iterable[FrameEvent]) -> None:
        scoring, counts, step = self._scoring, self._counts[point], self._scoring.rules.frame_seconds
        waiting, reach = self._waiting[point], scoring.collar + _ROUNDING
        for first, stop, _ in events:
            if (unscored := scoring.unscored.count(first, stop)) == stop - first:
                continue
            background = stop - first - scoring.foreground.count(first, stop)  # frames beyond all collars
            while waiting and waiting[0][1] < first * step - reach:
                waiting.popleft()
            if waiting and waiting[0][0] <= stop * step + reach:
                waiting.popleft()
                counts.hits += 1
            elif not background:
                counts.in_references += 1
            counts.in_background += math.ceil(background * step / _ALARM_SECONDS - _ROUNDING)
            if scoring.truth.timed:
                counts.detected_frames += stop - first - unscored
                counts.correct_frames += self.inside_or_unscored.count(first, stop) - unscored


@final
class Scoring:
    """It takes each recording's frames in turn, and scores them against the options' references or labels."""

    def __init__(self, rules: EventRules, options: TruthOptions) -> None:
        self.rules, self.collar, self._limit = rules, options.collar, float(options.false_alarm_limit)
        self.truth = RegionTruth(options, rules) if options.references else ClipTruth(options, rules)
        # For each label: at its own threshold, and then at each of the curve's.
        self.counts = [[Counts() for _ in range(1 + len(CURVE))] for _ in rules.labels]
        self._scores = FrameScores(len(rules.labels))
        self._open: list[_LabelScoring] = []  # of the present recording
        self._frames, self._background_seconds = 0, 0.0

    def feed(self, block: FrameBlock) -> None:
        if not self._open:
            self._start_recording(self.truth.of(block.key))
        start, self._frames = self._frames, self._frames + len(block.probabilities)
        scored = ~self.unscored.mask(start, self._frames)
        for column, label in enumerate(self._open):
            label.feed(block.probabilities[:, column].tolist(), start)
            if self.truth.timed:
                inside = label.inside_or_unscored.mask(start, self._frames)
                self._scores.add(column, block.probabilities[scored, column], inside[scored])
        if block.last:
            self._end_recording(block.seconds)

    def _start_recording(self, marks: Marks) -> None:
        """Its background is what is scored and beyond the collar of every reference."""
        unscored = [each[:2] for each in marks.unscored]
        near = [(each.start - self.collar, each.end + self.collar) for each in marks.regions]
        self.unscored = FrameSet(unscored, self.rules.frame_seconds)
        self.foreground = FrameSet(near + unscored, self.rules.frame_seconds)
        self._open = [_LabelScoring(self, column, marks) for column in range(len(self.counts))]

    def _end_recording(self, seconds: float) -> None:
        for label in self._open:
            label.finish(self._frames)
        background = self._frames - self.foreground.count(0, self._frames)
        self._background_seconds += min(seconds, background * self.rules.frame_seconds)
        self._open, self._frames = [], 0

    def scores(self) -> DetectionScores:
        seconds = self._background_seconds
        chosen, *others = (Counts.total(each).rates(seconds) for each in zip(*self.counts, strict=True))
        curve = [CurvePoint(**vars(rates), threshold=at) for at, rates in zip(CURVE, others, strict=True)]
        labels = {}
        for column, label in enumerate(self.rules.labels):
            rates = self.counts[column][0].rates(seconds)
            labels[label] = LabelRates(**vars(rates), frame_auc=self._scores.auc(column))
        return DetectionScores(
            **vars(chosen),
            background_seconds=round(seconds, 6),
            frame_auc=self._scores.auc(),
            labels=labels,
            false_alarm_limit=self._limit,
            at_limit=_best_within(curve, self._limit),
            curve=curve,
            lowest_provable_rate=_hourly_bound(1, seconds, 1 - _TAIL),
        )


def _best_within(curve: Sequence[CurvePoint], limit: float) -> CurvePoint | None:
    """Of the points whose whole interval is within the limit, take the highest with the fewest errors."""
    bearable = [
        point
        for point in reversed(curve)
        if point.misses < point.references and (point.false_alarms_per_hour_high or math.inf) <= limit
    ]
    return min(bearable, key=lambda point: point.misses + point.false_alarms_in_references, default=None)


def report_on(
    blocks: Iterable[FrameBlock],
    scoring: Scoring | None,
    take: Callable[[str, Event], None] = lambda key, event: None,
) -> DetectionReport:
    """Hand each event to `take`, and count and score them all."""
    recordings, seconds, events = 0, 0.0, 0
    for block in blocks:
        for event in block.events:
            take(block.key, event)
            events += not event.is_start
        if block.last:
            recordings += 1
            seconds += block.seconds
        if scoring:
            scoring.feed(block)
    return DetectionReport(recordings, round(seconds, 6), events, scoring.scores() if scoring else None, None)
