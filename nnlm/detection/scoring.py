"""Comparing events with references, at the chosen thresholds and along a curve of others, in one pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

from nnlm.backend.device import HostArray
from nnlm.detection.events import Rules, Stretch, Tracker
from nnlm.detection.references import References
from nnlm.metrics.detection import Counts, FrameScores, FrameSet, Matcher, Span

CURVE = (
    *(0.001, 0.002, 0.005, 0.01),
    *(percent / 100 for percent in range(2, 100, 2)),
    *(0.99, 0.995, 0.998, 0.999, 0.9995, 0.9999),
)


@final
class _Recording:
    """Where its frames lie. The background is what is scored and beyond the collar of every reference."""

    def __init__(self, scoring: "Scoring", key: str) -> None:
        (regions, unscored), step, collar = (
            scoring.references.of(key),
            scoring.rules.frame_seconds,
            scoring.collar,
        )
        self.unscored_spans = [each[:2] for each in unscored]
        self.unscored = FrameSet(self.unscored_spans, step)
        near = [(each.start - collar, each.end + collar) for each in regions]
        self.foreground = FrameSet([*near, *self.unscored_spans], step)
        self.spans: dict[str, list[Span]] = {label: [] for label in scoring.rules.labels}
        for each in regions:
            self.spans[each.label].append(each[:2])


@final
class _LabelScoring:
    """One label in one recording. It has a tracker, a matcher and counts for each threshold."""

    def __init__(self, scoring: "Scoring", recording: _Recording, column: int) -> None:
        rules, self._recording = scoring.rules, recording
        spans = recording.spans[rules.labels[column]]
        self._step, self._counts, self._timed = (
            rules.frame_seconds,
            scoring.counts[column],
            scoring.references.timed,
        )
        self.inside_or_unscored = FrameSet([*spans, *recording.unscored_spans], self._step)
        self._trackers = [Tracker(threshold, rules) for threshold in (rules.thresholds[column], *CURVE)]
        self._matchers = [Matcher(spans, scoring.collar, counts) for counts in self._counts]

    def feed(self, probabilities: Sequence[float], start: int) -> None:
        highest = max(probabilities, default=0.0)
        for point, tracker in enumerate(self._trackers):
            if not tracker.is_idle_below(highest):
                self._count(point, tracker.feed(probabilities, start))

    def finish(self, frames: int) -> None:
        inside = self.inside_or_unscored.count(0, frames) - self._recording.unscored.count(0, frames)
        for point, tracker in enumerate(self._trackers):
            self._count(point, tracker.ongoing())
            self._counts[point].reference_frames += inside if self._timed else 0

    def _count(self, point: int, stretches: Iterable[Stretch]) -> None:
        counts, step = self._counts[point], self._step
        for first, stop, _ in stretches:
            if (unscored := self._recording.unscored.count(first, stop)) == stop - first:
                continue
            background = stop - first - self._recording.foreground.count(first, stop)
            self._matchers[point].add(first * step, stop * step, background * step)
            if self._timed:
                counts.detected_frames += stop - first - unscored
                counts.correct_frames += self.inside_or_unscored.count(first, stop) - unscored


@final
class Scoring:
    """Takes each recording's frames in turn. `limit` is the false alarms an hour that the user can bear."""

    def __init__(self, rules: Rules, references: References, collar: float, limit: float) -> None:
        self.rules, self.references, self.collar, self._limit = rules, references, collar, limit
        # For each label: at its own threshold, and then at each of the curve's.
        self.counts = [[Counts() for _ in range(1 + len(CURVE))] for _ in rules.labels]
        self._scores = FrameScores(len(rules.labels))
        self._recording: _Recording
        self._open: list[_LabelScoring] = []  # of the present recording
        self._frames, self._background_seconds = 0, 0.0

    def feed(self, key: str, probabilities: HostArray) -> None:
        if not self._open:
            self._recording = _Recording(self, key)
            self._open = [_LabelScoring(self, self._recording, column) for column in range(len(self.counts))]
        start, self._frames = self._frames, self._frames + len(probabilities)
        scored = ~self._recording.unscored.mask(start, self._frames)
        for column, label in enumerate(self._open):
            label.feed(probabilities[:, column].tolist(), start)
            if self.references.timed:
                inside = label.inside_or_unscored.mask(start, self._frames)
                self._scores.add(column, probabilities[scored, column], inside[scored])

    def end_recording(self, seconds: float) -> None:
        for label in self._open:
            label.finish(self._frames)
        background = self._frames - self._recording.foreground.count(0, self._frames)
        self._background_seconds += min(seconds, background * self.rules.frame_seconds)
        self._open, self._frames = [], 0

    def figures(self) -> dict[str, Any]:
        """The fields that references add to `nnlm detect --json`."""
        seconds = self._background_seconds
        chosen, *others = (Counts.total(each).figures(seconds) for each in zip(*self.counts, strict=True))
        curve = [{"threshold": threshold} | point for threshold, point in zip(CURVE, others, strict=True)]
        labels = {
            label: self.counts[column][0].figures(seconds) | {"frame_auc": self._scores.auc(column)}
            for column, label in enumerate(self.rules.labels)
        }
        return chosen | {
            "background_seconds": round(seconds, 6),
            "frame_auc": self._scores.auc(),
            "labels": labels,
            "false_alarm_limit": self._limit,
            "at_limit": best_within(curve, self._limit),
            "curve": curve,
        }


def best_within(curve: Sequence[Mapping[str, Any]], limit: float) -> Mapping[str, Any] | None:
    """Of the points whose whole interval is within the limit, the highest with the fewest other errors."""
    bearable = [
        point
        for point in reversed(curve)
        if point["misses"] < point["references"]
        and (point["false_alarms_per_hour_high"] or math.inf) <= limit
    ]
    return min(
        bearable, key=lambda point: point["misses"] + point["false_alarms_in_references"], default=None
    )
