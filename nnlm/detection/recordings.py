"""Detecting in one recording after another."""

from collections.abc import Iterable, Iterator
from typing import Any, final

from nnlm.detection.events import Event, EventFinder, Rules
from nnlm.detection.outputs import Heard
from nnlm.detection.scoring import Scoring


@final
class Detection:
    """Iterate it once for each event with its recording's key, and then ask for the report."""

    def __init__(self, pieces: Iterable[Heard], rules: Rules, scoring: Scoring | None) -> None:
        self._pieces, self._rules, self._scoring = pieces, rules, scoring
        self._recordings, self._seconds, self._events = 0, 0.0, 0

    def __iter__(self) -> Iterator[tuple[str, Event]]:
        finder = EventFinder(self._rules)
        for key, probabilities, seconds, last in self._pieces:
            events = finder.feed(probabilities)
            if last:
                events += finder.ongoing(seconds)
                finder = EventFinder(self._rules)
                self._recordings += 1
                self._seconds += seconds
            self._events += len(events)
            for event in events:
                yield key, event
            if self._scoring:
                self._scoring.feed(key, probabilities)
                if last:
                    self._scoring.end_recording(seconds)

    def report(self) -> dict[str, Any]:
        totals = {"recordings": self._recordings, "seconds": round(self._seconds, 6), "events": self._events}
        return totals | (self._scoring.figures() if self._scoring else {})
