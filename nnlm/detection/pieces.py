"""Events that are padded, split where they last too long, and announced when they start.

A piece's edges depend on its neighbours of all labels, so the labels advance together, a frame at a time.
That also makes the order of the events independent of the blocks.
"""

import math
from dataclasses import dataclass, field
from typing import final

from nnlm.backend.device import HostArray
from nnlm.detection.events import Event, EventFinder, EventRules, FrameBlock


def finder_for(rules: EventRules, key: str) -> EventFinder:
    options = rules.options
    has_pieces = options.pad or options.max_duration or options.starts
    return PieceFinder(rules, key) if has_pieces else EventFinder(rules, key)


@final
@dataclass(eq=False)
class _Stretch:
    """An event in frames, from its first one until it is dropped or its last piece is out."""

    label: int
    first: int
    stop: int
    reached: float  # the furthest stop among the events that begin earlier
    followed: float = math.inf  # the earliest first frame among those that stop later
    is_open: bool = True  # whether it may still go on
    start: float | None = None  # of the present piece, in seconds, once that is certain
    peak: float = 0.0
    cut: int = 0  # the present piece's first frame
    probabilities: list[float] = field(default_factory=list)  # from that frame on, if it may be split


@final
class PieceFinder(EventFinder):
    def __init__(self, rules: EventRules, key: str) -> None:
        super().__init__(rules, key)
        self._step, self._pad, self._longest = (
            rules.frame_seconds,
            rules.options.pad,
            rules.options.max_duration,
        )
        self._stretches: list[_Stretch] = []
        self._open: dict[int, _Stretch] = {}  # by label
        self._reached = -math.inf  # the furthest stop of the events that have closed

    def feed(
        self, probabilities: HostArray, seconds: float, last: bool, length: float | None = None
    ) -> FrameBlock:
        events = []
        for row in probabilities.tolist():
            self._follow(row)
            if self._stretches:
                events += self._certain_events()
        if last:
            for label in list(self._open):
                self._close(label)
            # Files have whole milliseconds, and no rounding may take a time past the end.
            events += self._certain_events(seconds, math.floor(round(1000 * (length or seconds), 3)) / 1000)
        return FrameBlock(self._key, probabilities, events, seconds, last)

    def ongoing(self, seconds: float) -> list[Event]:
        begun = (each for each in self._stretches if each.start is not None)
        return [self._piece(each, min(each.stop * self._step, seconds), each.stop) for each in begun]

    def settled(self) -> float:
        firsts = (each.cut for each in self._stretches)
        return max(0.0, min(firsts, default=self._frames) * self._step - self._pad)

    def _counts(self, stretch: _Stretch) -> bool:
        return stretch.stop - stretch.first >= self._rules.shortest

    def _follow(self, row: list[float]) -> None:
        """Take one frame's probabilities."""
        frame, self._frames = self._frames, self._frames + 1
        for label, (tracker, probability) in enumerate(zip(self._trackers, row, strict=True)):
            if tracker.is_idle_below(probability):
                continue
            tracker.feed([probability], frame)
            if not (event := tracker.open_event()):
                self._close(label)
                continue
            if label not in self._open:
                self._open[label] = _Stretch(label, frame, frame, self._reached, cut=frame)
                self._stretches.append(self._open[label])
            stretch = self._open[label]
            stretch.stop, stretch.peak = event.stop, event.peak
            if self._longest:
                stretch.probabilities.append(probability)

    def _close(self, label: int) -> None:
        stretch = self._open.pop(label)
        stretch.is_open = False
        if self._counts(stretch):
            self._reached = max(self._reached, stretch.stop)
        else:
            self._stretches.remove(stretch)

    def _certain_events(self, seconds: float = math.inf, length: float = math.inf) -> list[Event]:
        """At the recording's end, its frames have covered `seconds`, and it lasts `length`."""
        counted = sorted(filter(self._counts, self._stretches), key=lambda each: (each.stop, each.label))
        for stretch in self._stretches:
            for other in counted:
                if other.first < stretch.first:
                    stretch.reached = max(stretch.reached, other.stop)
                if other.stop > stretch.stop and not stretch.is_open:
                    stretch.followed = min(stretch.followed, other.first)
        return [event for stretch in counted for event in self._advance(stretch, seconds, length)]

    def _advance(self, stretch: _Stretch, seconds: float, length: float) -> list[Event]:
        events = []
        if stretch.start is None:
            if (start := self._padded_start(stretch)) is None:
                return []
            events += self._begin(stretch, start)
        end = self._padded_end(stretch, seconds, length)
        while cut := self._next_cut(stretch, end):
            events.append(self._piece(stretch, cut * self._step, cut))
            del stretch.probabilities[: cut - stretch.cut]
            stretch.cut = cut
            events += self._begin(stretch, cut * self._step)
        if end is not None:
            events.append(self._piece(stretch, end, stretch.stop))
            self._stretches.remove(stretch)
        return events

    def _begin(self, stretch: _Stretch, start: float) -> list[Event]:
        stretch.start = round(start, 6)
        return [self._piece(stretch, math.inf, stretch.stop)] if self._rules.options.starts else []

    def _piece(self, stretch: _Stretch, end: float, stop: int) -> Event:
        assert stretch.start is not None
        peak = max(stretch.probabilities[: stop - stretch.cut], default=stretch.peak)
        return Event(stretch.start, round(end, 6), self._rules.labels[stretch.label], peak)

    def _padding(self, gap: float) -> float:
        """Two events share the frames between them equally."""
        return round(min(self._pad, max(0, gap) * self._step / 2), 9)

    def _padded_start(self, stretch: _Stretch) -> float | None:
        """Return None while an earlier event could still come nearer."""
        padding = self._padding(stretch.first - stretch.reached)
        if padding and any(other.first < stretch.first for other in self._open.values()):
            return None
        return max(0.0, stretch.first * self._step - padding)

    def _padded_end(self, stretch: _Stretch, seconds: float, length: float) -> float | None:
        """Return None while it could go on, or a later event or the recording's end could still limit it."""
        if stretch.is_open:
            return None
        stop, padding = stretch.stop, self._padding(stretch.followed - stretch.stop)
        if seconds < math.inf:
            return max(min(stop * self._step, seconds), min(stop * self._step + padding, length))
        nearest = min((other.first for other in self._open.values()), default=self._frames)
        heard = round((self._frames - 1 - stop) * self._step, 9)  # the last frame may reach past the end
        return stop * self._step + padding if padding <= min(self._padding(nearest - stop), heard) else None

    def _next_cut(self, stretch: _Stretch, end: float | None) -> int | None:
        """Return the frame that starts the next piece, once it is certain that there is one."""
        if not self._longest or stretch.start is None:
            return None
        limit = stretch.start + self._longest
        furthest, latest = math.floor(limit / self._step + 1e-4), stretch.stop - self._rules.shortest_rest
        if latest < furthest and (end is None or round(end - limit, 6) <= 0):
            return None
        frames = range(min(furthest, latest), stretch.cut + self._rules.shortest_piece - 1, -1)
        return min(frames, key=lambda frame: stretch.probabilities[frame - stretch.cut])
