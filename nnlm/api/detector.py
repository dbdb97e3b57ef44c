"""Finding speech or keywords in samples, as they arrive or all at once, and in files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from numbers import Real
from typing import Any, final

import numpy as np

from nnlm.api.model import Model
from nnlm.api.opening import Data, PreparedSpeech
from nnlm.api.requests.base import Names, as_paths
from nnlm.api.requests.shared import SpeechOptions
from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.frontend import Filterbank
from nnlm.detection.events import Event, EventFinder, Rules
from nnlm.detection.listening import Hearing, Listener, Samples
from nnlm.detection.outputs import Heard, detector_output, saved_frontend, shift_seconds
from nnlm.detection.recordings import Detection
from nnlm.detection.references import ClipReferences, References, TimedReferences
from nnlm.detection.scoring import Scoring
from nnlm.errors import InputError, suggest
from nnlm.formats.labels import NO_LABEL
from nnlm.formats.pcm import STDIN_KEY
from nnlm.formats.regions import Segment
from nnlm.formats.text import STDIN, as_one_word
from nnlm.runtime.live import LiveSequence

THRESHOLD = 0.5

_LARGEST = 1e9


def _number(name: str, value: Any, most: float = _LARGEST) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise InputError(f"{name} is {value!r:.40}; give a number from 0 to {most:,.0f}")
    return float(value)


def _thresholds(given: float | Mapping[str, float], labels: Sequence[str]) -> list[float]:
    if not isinstance(given, Mapping):
        return [_number("the threshold", given, 1)] * len(labels)
    own = {as_one_word(str(label)): value for label, value in given.items()}
    for label in own:
        if label not in labels:
            raise InputError(
                f"a threshold is given for '{label}', which the model lacks; {suggest(label, labels):.200}"
            )
    return [_number(f"the threshold of '{label}'", own.get(label, THRESHOLD), 1) for label in labels]


def _may_be_raw(data: Data) -> bool:
    """Raw samples have no header, so they only look like a damaged file."""
    paths = [] if isinstance(data, Mapping) else as_paths(data)
    return any(str(path) == STDIN or path.suffix.lower() in (".raw", ".pcm") for path in paths)


@final
class Detector:
    """`model` gives a probability for each label at each frame. The rest are `nnlm detect`'s options.

    Samples are one channel: int16, floats within ±1, or bytes of 16-bit PCM.
    """

    def __init__(
        self,
        model: Model,
        *,
        threshold: float | Mapping[str, float] = THRESHOLD,
        hysteresis: float = 0.15,
        min_duration: float = 0.0,
        min_gap: float = 0.1,
        background: str = NO_LABEL,
        frame_shift: float | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"the model is a {type(model).__name__}; give nnlm.load(PATH)")
        self._model, self._background = model, as_one_word(str(background))
        self._output = detector_output(model.graph, self._background, model.path)
        self._frontend = saved_frontend(model.graph)
        self._shift = shift_seconds(self._frontend, frame_shift)
        self._rules = Rules(
            self.labels,
            _thresholds(threshold, self.labels),
            _number("hysteresis", hysteresis, 1),
            _number("min_duration", min_duration),
            _number("min_gap", min_gap),
            self.frame_seconds,
        )

    @property
    def labels(self) -> list[str]:
        """What it detects: the model's labels without the background."""
        return list(self._output.labels)

    @property
    def frame_seconds(self) -> float:
        return self._shift * self._model.graph.framing.subsample

    def stream(self, sample_rate: int) -> "DetectorStream":
        """For one recording whose samples arrive a block at a time."""
        return DetectorStream(self._hearing(sample_rate, STDIN_KEY), self._rules)

    def detect(self, samples: Samples, sample_rate: int) -> list[Event]:
        """The events of a whole recording."""
        heard, finder = self._hear_whole(samples, sample_rate), EventFinder(self._rules)
        return finder.feed(heard.probabilities) + finder.ongoing(heard.seconds)

    def probabilities(self, samples: Samples, sample_rate: int) -> HostArray:
        """[frames, labels] of a whole recording."""
        return self._hear_whole(samples, sample_rate).probabilities

    def detect_files(self, data: Data, **speech: Any) -> Iterator[tuple[str, Event]]:
        """Each event with its recording's key. `data` and the options are as for `Model.predict`."""
        return iter(self.on_files(data, None, **speech))

    def evaluate(
        self,
        data: Data,
        *,
        references: Names = (),
        labels: Names = (),
        region_label: str | None = None,
        collar: float = 0.5,
        false_alarm_limit: float = 1.0,
        allow_unmarked: bool = False,
        **speech: Any,
    ) -> dict[str, Any]:
        """The figures that `nnlm detect --json` prints."""
        scoring = self.scoring(references, labels, region_label, collar, false_alarm_limit, allow_unmarked)
        if not scoring:
            raise InputError("give the right answers, as references or as labels")
        detection = self.on_files(data, scoring, **speech)
        for _ in detection:
            pass
        return detection.report()

    # What the command calls

    def scoring(
        self,
        references: Names,
        labels: Names,
        region_label: str | None,
        collar: float,
        limit: float,
        allow_unmarked: bool,
    ) -> Scoring | None:
        if references and labels:
            raise InputError("give only one of --references and --labels")
        if region_label is not None and not references:
            raise InputError(f"--region-label {region_label} goes only with --references; leave it out")
        answers: References
        if references:
            answers = TimedReferences(
                as_paths(references), self._rules, self._background, region_label, allow_unmarked
            )
        elif labels:
            answers = ClipReferences(as_paths(labels), self.labels, self._background, allow_unmarked)
        else:
            return None
        return Scoring(self._rules, answers, _number("collar", collar), _number("false_alarm_limit", limit))

    def on_files(self, data: Data, scoring: Scoring | None, **speech: Any) -> Detection:
        return Detection(self._hear_files(data, scoring, speech), self._rules, scoring)

    def on_blocks(
        self, key: str, blocks: Iterator[Samples], sample_rate: int, scoring: Scoring | None
    ) -> Detection:
        hearing, part = self._hearing(sample_rate, key), Segment(key, "", 0)
        if scoring:
            scoring.references.match([part])
            scoring.references.set_length(part, math.inf)

        def pieces() -> Iterator[Heard]:
            yield from map(hearing.feed, blocks)
            yield (last := hearing.finish())
            if scoring:
                scoring.references.set_length(part, last.seconds)

        return Detection(pieces(), self._rules, scoring)

    # From audio to probabilities

    @cached_property
    def _filterbank(self) -> Filterbank:
        if not self._frontend or self._model.graph.needs.inputs != [FEATURES]:
            raise InputError(
                f"{self._model.path} reads features that `nnlm prepare audio` did not make, "
                "so it cannot take samples; give it features"
            )
        return Filterbank(self._frontend)

    @property
    def _can_stream(self) -> bool:
        graph = self._model.graph
        return graph.latency is not None and not graph.needs.initial and not graph.taught

    def _hearing(self, sample_rate: int, key: str) -> Hearing:
        listener = Listener(self._filterbank, sample_rate, key)
        if not self._can_stream:
            raise InputError(
                f"{self._model.path} needs whole recordings, as a bidirectional model does, "
                "so it cannot listen live; give it files"
            )
        sequence = LiveSequence(self._model.runtime.live(self._output.name))
        return Hearing(key, listener, sequence, self._output, self._shift)

    def _hear_whole(self, samples: Samples, sample_rate: int) -> Heard:
        if self._can_stream:
            hearing = self._hearing(sample_rate, STDIN_KEY)
            most, last = hearing.feed(samples), hearing.finish()
            return last._replace(probabilities=np.concatenate([most.probabilities, last.probabilities]))
        listener = Listener(self._filterbank, sample_rate, STDIN_KEY)
        features = np.concatenate([*listener.feed(samples), listener.finish()])
        probabilities = np.empty((0, len(self.labels)))
        if len(features):
            (log_probs,) = self._model.predict({FEATURES: features}, output=self._output.name)
            probabilities = self._output.probabilities(log_probs)
        return Heard(STDIN_KEY, probabilities, len(features) * self._shift, True)

    def _hear_files(self, data: Data, scoring: Scoring | None, speech: Mapping[str, Any]) -> Iterator[Heard]:
        name = self._output.name
        with ExitStack() as stack:
            try:
                corpus = stack.enter_context(self._model.open(data, SpeechOptions(**speech)))
            except InputError as error:
                if not _may_be_raw(data):
                    raise
                raise InputError(f"{error}\nIf these are raw samples, give their --sample-rate") from None
            # Each recording starts afresh, even if the model was trained on one long stream.
            pieces = self._model.predictions(corpus, output=name, mode="unordered")
            keys = list(map(as_one_word, corpus.keys() or map(str, range(corpus.sequences))))
            seconds = (np.diff(corpus.streams[FEATURES].offsets) * self._shift).tolist()
            if scoring:
                cut = {each.key: each for each in corpus.parts} if isinstance(corpus, PreparedSpeech) else {}
                parts = [cut.get(key, Segment(key, "", 0)) for key in keys]
                scoring.references.match(parts)
                for part, length in zip(parts, seconds, strict=True):
                    scoring.references.set_length(part, length)
            for sequence, outputs, last, _ in pieces:
                yield Heard(
                    keys[sequence], self._output.probabilities(outputs[name]), seconds[sequence], last
                )


@final
class DetectorStream:
    """How the samples are cut does not change the result, and memory does not grow with their number."""

    def __init__(self, hearing: Hearing, rules: Rules) -> None:
        self._hearing, self._finder = hearing, EventFinder(rules)
        self.probabilities = np.empty((0, len(rules.labels)))  # of the frames that the last call decided
        self._seconds, self._finished = 0.0, False

    @property
    def ongoing(self) -> list[Event]:
        """The events that have begun and are sure to count, as far as they have got."""
        return [] if self._finished else self._finder.ongoing(self._seconds)

    def feed(self, samples: Samples) -> list[Event]:
        """Take the next samples, and return the events that are now certain."""
        if self._finished:
            raise InputError("this stream is finished; start another with detector.stream()")
        return self._take(self._hearing.feed(samples))

    def finish(self) -> list[Event]:
        """The audio ends here. Returns the last events."""
        if self._finished:
            return []
        events = self._take(self._hearing.finish()) + self.ongoing
        self._finished = True
        return events

    def _take(self, heard: Heard) -> list[Event]:
        self.probabilities, self._seconds = heard.probabilities, heard.seconds
        return self._finder.feed(heard.probabilities)
