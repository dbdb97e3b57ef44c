"""Comparing events with references, at the chosen thresholds and along a curve of others, in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, final

from nnlm.backend.device import HostArray
from nnlm.decoding.detection.events import Rules, Stretch, Tracker
from nnlm.decoding.detection.references import References
from nnlm.metrics.detection import Counts, FrameScores, Matcher, ReferenceFrames

CURVE = (
    *(0.001, 0.002, 0.005, 0.01),
    *(percent / 100 for percent in range(2, 100, 2)),
    *(0.99, 0.995, 0.998, 0.999, 0.9995, 0.9999),
)


@final
class _LabelScoring:
    """One label in one recording. It has a tracker, a matcher and counts for each threshold."""

    def __init__(self, scoring: "Scoring", key: str, column: int) -> None:
        rules, references = scoring.rules, scoring.references
        spans = [(region.start, region.end) for region in references.of(key, rules.labels[column])]
        self._step, self._counts = rules.frame_seconds, scoring.counts[column]
        self.frames = ReferenceFrames(spans, self._step) if references.timed else None
        self._trackers = [Tracker(threshold, rules) for threshold in (rules.thresholds[column], *CURVE)]
        self._matchers = [Matcher(spans, scoring.collar, counts) for counts in self._counts]

    def feed(self, probabilities: Sequence[float], start: int) -> None:
        highest = max(probabilities, default=0.0)
        for point, tracker in enumerate(self._trackers):
            if not tracker.is_idle_below(highest):
                self._count(point, tracker.feed(probabilities, start))

    def finish(self, frames: int) -> None:
        inside = self.frames.count_before(frames) if self.frames else 0
        for point, tracker in enumerate(self._trackers):
            self._count(point, tracker.ongoing())
            self._counts[point].reference_frames += inside

    def _count(self, point: int, stretches: Iterable[Stretch]) -> None:
        counts = self._counts[point]
        for first, stop, _ in stretches:
            self._matchers[point].add(first * self._step, stop * self._step)
            if self.frames:
                counts.detected_frames += stop - first
                counts.correct_frames += self.frames.count_before(stop) - self.frames.count_before(first)


@final
class Scoring:
    """Takes each recording's frames in turn. `limit` is the false alarms an hour that the user can bear."""

    def __init__(self, rules: Rules, references: References, collar: float, limit: float) -> None:
        self.rules, self.references, self.collar, self._limit = rules, references, collar, limit
        # For each label: at its own threshold, and then at each of the curve's.
        self.counts = [[Counts() for _ in range(1 + len(CURVE))] for _ in rules.labels]
        self._scores = FrameScores(len(rules.labels))
        self._open: list[_LabelScoring] = []  # of the present recording
        self._frames, self._seconds = 0, 0.0

    def feed(self, key: str, probabilities: HostArray) -> None:
        self._open = self._open or [_LabelScoring(self, key, column) for column in range(len(self.counts))]
        start, self._frames = self._frames, self._frames + len(probabilities)
        for column, label in enumerate(self._open):
            label.feed(probabilities[:, column].tolist(), start)
            if label.frames:
                self._scores.add(column, probabilities[:, column], label.frames.mask(start, self._frames))

    def end_recording(self, seconds: float) -> None:
        for label in self._open:
            label.finish(self._frames)
        self._open, self._frames, self._seconds = [], 0, self._seconds + seconds

    def figures(self) -> dict[str, Any]:
        """The fields that references add to `nnlm detect --json`."""
        chosen, *others = (
            Counts.total(each).figures(self._seconds) for each in zip(*self.counts, strict=True)
        )
        curve = [{"threshold": threshold} | point for threshold, point in zip(CURVE, others, strict=True)]
        labels = {
            label: self.counts[column][0].figures(self._seconds) | {"frame_auc": self._scores.auc(column)}
            for column, label in enumerate(self.rules.labels)
        }
        return chosen | {
            "frame_auc": self._scores.auc(),
            "labels": labels,
            "false_alarm_limit": self._limit,
            "at_limit": best_within(curve, self._limit),
            "curve": curve,
        }


def best_within(curve: Sequence[Mapping[str, Any]], limit: float) -> Mapping[str, Any] | None:
    """The point with the fewest misses, coming down from the highest threshold until the limit is passed.

    Far below, false alarms grow few again, but only because events run together.
    """
    bearable = takewhile(lambda point: (point["false_alarms_per_hour"] or 0) <= limit, reversed(curve))
    return min(bearable, key=lambda point: point["misses"], default=None)
