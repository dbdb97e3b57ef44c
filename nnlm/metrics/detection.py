"""How well a detector does, by events and by frames. Nothing here grows with the length of the audio."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray

_BINS, _WIDEST_LOGIT = 1 << 14, 24.0
_ROUNDING = 1e-6
_TAIL = 0.025  # at each end of an interval
_ENDLESS = 1e9  # seconds
_ALARM_SECONDS = 2.0  # a false alarm that goes on counts again after so long

Span: TypeAlias = tuple[float, float]  # a start and an end, in seconds


def _share(part: float, whole: float, scale: float = 1.0) -> float | None:
    return scale * part / whole if whole else None


def most_an_hour(count: int, seconds: float) -> float | None:
    """The upper end of the exact 95% interval of a Poisson rate."""
    from scipy.special import gammaincinv  # a live detector need not load SciPy

    return _share(float(gammaincinv(count + 1, 1 - _TAIL)), seconds, 3600)


def _fewest_an_hour(count: int, seconds: float) -> float | None:
    from scipy.special import gammaincinv

    return _share(float(gammaincinv(count, _TAIL)) if count else 0.0, seconds, 3600)


def _lowest_percentage(count: int, trials: int) -> float:
    """The lower end of Clopper and Pearson's 95% interval."""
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

    def figures(self, background_seconds: float) -> dict[str, float | None]:
        """Under their names in `nnlm detect --json`. A rate with a zero denominator is None."""
        references, correct = self.references, self.correct_frames
        misses = references - self.hits
        return {
            "references": references,
            "misses": misses,
            "miss_rate": _share(misses, references, 100),
            "miss_rate_low": _lowest_percentage(misses, references) if references else None,
            "miss_rate_high": 100 - _lowest_percentage(self.hits, references) if references else None,
            "false_alarms": self.in_background + self.in_references,
            "false_alarms_in_references": self.in_references,
            "false_alarms_per_hour": _share(self.in_background, background_seconds, 3600),
            "false_alarms_per_hour_low": _fewest_an_hour(self.in_background, background_seconds),
            "false_alarms_per_hour_high": most_an_hour(self.in_background, background_seconds),
            "frame_precision": _share(correct, self.detected_frames),
            "frame_recall": _share(correct, self.reference_frames),
            "frame_f1": _share(2 * correct, self.detected_frames + self.reference_frames),
        }


@final
class FrameSet:
    """The frames whose middles lie in any of the spans."""

    def __init__(self, spans: Iterable[Span], frame_seconds: float) -> None:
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
class Matcher:
    """Takes one label's events in a recording, in order. Each hits at most one reference, and none twice."""

    def __init__(self, spans: Sequence[Span], collar: float, counts: Counts) -> None:
        self._spans, self._reach, self._counts = spans, collar + _ROUNDING, counts
        self._next = 0  # the first reference that is neither hit nor past
        counts.references += len(spans)

    def add(self, start: float, end: float, background_seconds: float) -> None:
        """So much of the event lies beyond the collars of all references."""
        spans, counts = self._spans, self._counts
        while self._next < len(spans) and spans[self._next][1] < start - self._reach:
            self._next += 1
        if self._next < len(spans) and spans[self._next][0] <= end + self._reach:
            self._next += 1
            counts.hits += 1
        elif not background_seconds:
            counts.in_references += 1
        counts.in_background += math.ceil(background_seconds / _ALARM_SECONDS - _ROUNDING)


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
        return _share(float(wins), float(inside.sum() * outside.sum()))
