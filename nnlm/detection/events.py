"""From each frame's probabilities to events. The state is a few numbers a label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, final

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, option, suggest
from nnlm.formats.text import as_one_word
from nnlm.requests.inference import EventOptions

_LOWEST_RELEASE = 0.01  # or under a low threshold no event would ever end
_ROUNDING = 1e-6
_SHORTEST_REST = 0.5  # seconds that a split leaves of an event, or the fading end would always be chosen


class Lengths(NamedTuple):
    """The defaults of two options, in seconds."""

    min_gap: float
    min_duration: float


ANY_EVENTS = Lengths(0.1, 0.0)  # a keyword's event may be one frame
UTTERANCES = Lengths(0.3, 0.1)  # breaths are bridged and clicks dropped, but a short word stays


class Event(NamedTuple):
    start: float  # seconds
    end: float
    label: str
    score: float  # the label's highest probability within it

    @property
    def is_start(self) -> bool:
        """Whether this only announces an event, whose end is still infinite."""
        return self.end == math.inf


class FrameEvent(NamedTuple):
    """An event of one label, in frames."""

    first: int
    stop: int
    peak: float


class FrameBlock(NamedTuple):
    """The next frames of a recording, and the events that they make certain."""

    key: str
    probabilities: HostArray  # [frames, labels]
    events: list[Event]
    seconds: float  # of the recording, as far as it is known
    last: bool


@final
class EventRules:
    """These are the options as they apply to one model's labels and frames.

    `merged` gives the label that each merged one of the model's has become.
    """

    def __init__(
        self,
        options: EventOptions,
        labels: Sequence[str],
        frame_seconds: float,
        defaults: Lengths = ANY_EVENTS,
        merged: Mapping[str, str] = {},
    ) -> None:
        self.options, self.labels, self.frame_seconds = options, labels, frame_seconds
        self.background, self.merged = as_one_word(str(options.background)), merged
        self.min_gap = defaults.min_gap if options.min_gap is None else options.min_gap
        min_duration = defaults.min_duration if options.min_duration is None else options.min_duration
        self.shortest, self.gap = self._frames(min_duration), self._frames(self.min_gap)
        # A split leaves at least so many frames before it and after it.
        self.shortest_piece = max(1, self._longest_unpadded() // 4)
        self.shortest_rest = min(self.shortest_piece, self._frames(_SHORTEST_REST))
        common, by_label = options.thresholds()
        own = {as_one_word(label): value for label, value in by_label.items()}
        for label in own:
            if label not in labels:
                hint = suggest(label, labels)
                raise InputError(f"a threshold is given for '{label}', which the model lacks; {hint:.200}")
        self.thresholds = [own.get(label, common) for label in labels]

    def _longest_unpadded(self) -> int:
        """Return the frames that fit into a piece beside its padding, or 0 if there is no limit."""
        longest, pad = self.options.max_duration, self.options.pad
        if longest is None:
            return 0
        if (frames := math.floor((longest - 2 * pad) / self.frame_seconds + _ROUNDING)) < 1:
            raise InputError(
                f"{option('max_duration', longest)} leaves no room for a frame"
                f"{' and its padding' * bool(pad)}; give {2 * pad + self.frame_seconds:g} or more"
            )
        return frames

    def _frames(self, seconds: float) -> int:
        """Return the fewest frames that last so long, and at least one."""
        return max(1, math.ceil(seconds / self.frame_seconds - _ROUNDING))


@final
class Tracker:
    """It follows one label's probability. An event is open from its first frame until a gap has passed."""

    def __init__(self, threshold: float, rules: EventRules) -> None:
        self._threshold = threshold
        self._release = min(threshold, max(threshold - rules.options.hysteresis, _LOWEST_RELEASE))
        self._shortest, self._gap = rules.shortest, rules.gap
        self._first, self._stop, self._peak = -1, -1, 0.0  # of the open event; -1 without one

    def is_idle_below(self, highest: float) -> bool:
        """Whether frames no likelier than this would change nothing, and so need not be fed."""
        return self._first < 0 and highest < self._threshold

    def feed(self, probabilities: Iterable[float], start: int) -> list[FrameEvent]:
        """Return the events that the frames from `start` on make certain."""
        first, stop, peak, certain = self._first, self._stop, self._peak, []
        threshold, release, gap = self._threshold, self._release, self._gap
        for frame, probability in enumerate(probabilities, start):
            if probability >= (release if frame == stop else threshold):
                stop = frame + 1
                if first < 0:
                    first, peak = frame, probability
                elif probability > peak:
                    peak = probability
            elif first >= 0 and frame + 1 - stop >= gap:
                certain += self._if_long_enough(first, stop, peak)
                first = -1
        self._first, self._stop, self._peak = first, stop, peak
        return certain

    def open_event(self) -> FrameEvent | None:
        return None if self._first < 0 else FrameEvent(self._first, self._stop, self._peak)

    def ongoing(self) -> list[FrameEvent]:
        """Return the open event, if it would count were the audio to end here."""
        return [] if self._first < 0 else self._if_long_enough(self._first, self._stop, self._peak)

    def _if_long_enough(self, first: int, stop: int, peak: float) -> list[FrameEvent]:
        return [FrameEvent(first, stop, peak)] if stop - first >= self._shortest else []


class EventFinder:
    """It finds one recording's events, in the order of their ends, however the frames are cut into blocks."""

    def __init__(self, rules: EventRules, key: str) -> None:
        self._rules, self._key, self._frames = rules, key, 0
        self._trackers = [Tracker(threshold, rules) for threshold in rules.thresholds]

    def feed(
        self, probabilities: HostArray, seconds: float, last: bool, length: float | None = None
    ) -> FrameBlock:
        """Take [frames, labels]. If they are the recording's last, the open events end with them.

        The frames cover `seconds`. Padding may go on to the `length` of the samples, if that is known.
        """
        start, self._frames = self._frames, self._frames + len(probabilities)
        columns = probabilities.T.tolist()
        certain = [tracker.feed(columns[label], start) for label, tracker in enumerate(self._trackers)]
        events = self._events(certain) if any(certain) else []
        if last:
            events += self.ongoing(seconds)
        return FrameBlock(self._key, probabilities, events, seconds, last)

    def ongoing(self, seconds: float) -> list[Event]:
        """Return the events still open after `seconds` of audio, past which a subsampled frame may reach."""
        events = self._events(tracker.ongoing() for tracker in self._trackers)
        return [event._replace(end=min(event.end, round(seconds, 6))) for event in events]

    def settled(self) -> float:
        """Return the seconds that no event still to come reaches into."""
        firsts = (event.first for tracker in self._trackers if (event := tracker.open_event()))
        return min(firsts, default=self._frames) * self._rules.frame_seconds

    def _events(self, by_label: Iterable[list[FrameEvent]]) -> list[Event]:
        step = self._rules.frame_seconds
        events = [
            Event(round(first * step, 6), round(stop * step, 6), label, peak)
            for label, own in zip(self._rules.labels, by_label, strict=True)
            for first, stop, peak in own
        ]
        return sorted(events, key=lambda event: event.end)
