"""How well a detector does, by events and by frames. Nothing here grows with the length of the audio."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import final

import numpy as np

from nnlm.backend.device import HostArray

_BINS, _WIDEST_LOGIT = 1 << 14, 24.0
_ROUNDING = 1e-6


def _share(part: float, whole: float, scale: float = 1.0) -> float | None:
    return scale * part / whole if whole else None


@final
@dataclass
class Counts:
    references: int = 0
    hits: int = 0
    false_alarms: int = 0
    reference_frames: int = 0
    detected_frames: int = 0
    correct_frames: int = 0

    @staticmethod
    def total(parts: Iterable["Counts"]) -> "Counts":
        return Counts(*map(sum, zip(*map(astuple, parts), strict=True)))

    def figures(self, seconds: float) -> dict[str, float | None]:
        """Under their names in `nnlm detect --json`. A share of nothing is None."""
        misses, correct = self.references - self.hits, self.correct_frames
        return {
            "references": self.references,
            "misses": misses,
            "miss_rate": _share(misses, self.references, 100),
            "false_alarms": self.false_alarms,
            "false_alarms_per_hour": _share(self.false_alarms, seconds, 3600),
            "frame_precision": _share(correct, self.detected_frames),
            "frame_recall": _share(correct, self.reference_frames),
            "frame_f1": _share(2 * correct, self.detected_frames + self.reference_frames),
        }


@final
class ReferenceFrames:
    """The frames whose middles lie in the (start, end) spans, which are in order."""

    def __init__(self, spans: Sequence[tuple[float, float]], frame_seconds: float) -> None:
        edges = (math.ceil(time / frame_seconds - 0.5 - _ROUNDING) for span in spans for time in span)
        self._edges = list(accumulate(edges, max))  # first, stop, first, stop...; spans may overlap a little
        self._edge_array = np.array(self._edges, np.int64)
        self._before = [0, *accumulate(np.diff(self._edge_array)[::2].tolist())]

    def mask(self, first: int, stop: int) -> HostArray:
        return np.asarray(self._edge_array.searchsorted(np.arange(first, stop), "right") % 2 == 1)

    def count_before(self, frame: int) -> int:
        passed = bisect_right(self._edges, frame)
        whole: int = self._before[passed // 2]
        return whole + frame - self._edges[passed - 1] if passed % 2 else whole


@final
class Matcher:
    """Takes one label's events in a recording, in order. One that touches no reference is a false alarm."""

    def __init__(self, spans: Sequence[tuple[float, float]], collar: float, counts: Counts) -> None:
        self._spans, self._reach, self._counts = spans, collar + _ROUNDING, counts
        self._next = 0  # the first reference that is neither hit nor past
        self._last_hit_end = -math.inf
        counts.references += len(spans)

    def add(self, start: float, end: float) -> None:
        spans, start, end = self._spans, start - self._reach, end + self._reach
        while self._next < len(spans) and spans[self._next][0] <= end:
            if (reference_end := spans[self._next][1]) >= start:
                self._last_hit_end = max(self._last_hit_end, reference_end)
                self._counts.hits += 1
            self._next += 1
        if self._last_hit_end < start:
            self._counts.false_alarms += 1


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
