"""What `nnlm detect` reports. The fields are the keys of its JSON, and the manual defines them."""

from dataclasses import asdict, dataclass
from typing import Any, final

from nnlm.detection.events import Event
from nnlm.errors import Interrupted
from nnlm.report import Report


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


@dataclass(frozen=True)
class ErrorRates:
    """A detector's errors, with 95% intervals. A rate with a zero denominator is None."""

    references: int
    misses: int
    miss_rate: float | None  # in percent
    miss_rate_low: float | None
    miss_rate_high: float | None
    false_alarms: int
    false_alarms_in_references: int
    false_alarms_per_hour: float | None  # of background
    false_alarms_per_hour_low: float | None
    false_alarms_per_hour_high: float | None
    frame_precision: float | None
    frame_recall: float | None
    frame_f1: float | None

    def errors(self) -> str:
        """The misses and false alarms, in one line."""
        misses = f"{self.misses:,} of {self.references:,} missed"
        if self.references:
            misses += f" ({self.miss_rate:.2f}%, {self.miss_rate_low:,.2f} to {self.miss_rate_high:,.2f})"
        notes = []
        if self.false_alarms_in_references:
            notes.append(f"{self.false_alarms_in_references:,} in references")
        if self.false_alarms_per_hour is not None:
            interval = f"{self.false_alarms_per_hour_low:,.2f} to {self.false_alarms_per_hour_high:,.2f}"
            notes.append(f"{self.false_alarms_per_hour:,.2f} an hour of background, {interval}")
        alarms = _counted(self.false_alarms, "false alarm")
        return f"{misses}, {alarms} ({'; '.join(notes)})" if notes else f"{misses}, {alarms}"


@final
@dataclass(frozen=True)
class CurvePoint(ErrorRates):
    threshold: float


@final
@dataclass(frozen=True)
class LabelRates(ErrorRates):
    frame_auc: float | None


@final
@dataclass(frozen=True)
class DetectionScores(ErrorRates):
    """The errors of all labels at their chosen thresholds, and what else references tell."""

    background_seconds: float
    frame_auc: float | None
    labels: dict[str, LabelRates]
    false_alarm_limit: float
    at_limit: CurvePoint | None
    curve: list[CurvePoint]
    lowest_provable_rate: float | None  # the interval's upper end without any false alarm; not in the JSON

    def lines(self) -> list[str]:
        frames = {"AUC": self.frame_auc, "F1": self.frame_f1}
        frames |= {"precision": self.frame_precision, "recall": self.frame_recall}
        known = ", ".join(f"{name} {value:.4f}" for name, value in frames.items() if value is not None)
        lines = [f"frames: {known}"] if known else []
        lines.append(f"events: {self.errors()}")
        if len(self.labels) > 1:
            lines += [f"  {label}: {own.errors()}" for label, own in self.labels.items()]
        lines.append(f"background: {self.background_seconds:,.1f} s; ranges are 95% intervals")
        return [*lines, f"within {self.false_alarm_limit:g} an hour: {self._advice()}"]

    def _advice(self) -> str:
        if self.at_limit:
            return f"threshold {self.at_limit.threshold:g}, {self.at_limit.errors()}"
        if (lowest := self.lowest_provable_rate) is None:
            return "unknown without background; add audio that holds nothing to detect"
        if lowest > self.false_alarm_limit:
            return f"unknown, as so little background can show no rate under {lowest:,.2f}; add more"
        return "no threshold" if self.references else "unknown without references to miss"


@final
@dataclass(frozen=True)
class DetectionReport(Report):
    """As a dictionary, it has the fields of `scores` among its own."""

    recordings: int
    seconds: float
    events: int
    scores: DetectionScores | None  # None without references or labels
    detections: list[tuple[str, Event]] | None  # with their recordings' keys; None if a file took them

    def plain(self) -> dict[str, Any]:
        plain: dict[str, Any] = {name: getattr(self, name) for name in ("recordings", "seconds", "events")}
        if self.scores:
            plain |= asdict(self.scores)
            del plain["lowest_provable_rate"]
        if self.detections is not None:
            plain["detections"] = [
                {"key": key} | event._asdict() | ({"end": None} if event.is_start else {})
                for key, event in self.detections
            ]
        return plain

    def summary(self) -> str:
        counts = f"{_counted(self.events, 'event')} in {_counted(self.recordings, 'recording')}"
        return "\n".join([f"{counts}, {self.seconds:,.1f} s", *(self.scores.lines() if self.scores else [])])


@final
class DetectionInterrupted(Interrupted):
    """A signal ended a live stream. Its events are written, and `report` covers what had arrived."""

    def __init__(self, signal: int, report: DetectionReport) -> None:
        super().__init__(signal, f"the events of the first {report.seconds:,.1f} s are written")
        self.report = report
