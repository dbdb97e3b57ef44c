"""Finding speech or keywords in samples, as they arrive or all at once, and in files."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import final

import numpy as np

from nnlm.api.model import Model
from nnlm.api.opening import Data, PreparedSpeech
from nnlm.api.predicting import open_for, predict_pieces
from nnlm.backend.device import HostArray
from nnlm.builtin import VAD
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.encoder import featurizer_for
from nnlm.data.speech.frontend import Featurizer, Frontend
from nnlm.data.speech.sound import AUDIO_SUFFIXES
from nnlm.data.speech.sources import check_one_stdin
from nnlm.detection.events import ANY_EVENTS, UTTERANCES, Event, EventRules, FrameBlock, Lengths
from nnlm.detection.pieces import finder_for
from nnlm.detection.report import DetectionInterrupted, DetectionReport
from nnlm.detection.scoring import Scoring, report_on
from nnlm.detection.stream import AudioInput, DetectorOutput, DetectorStream, Samples
from nnlm.detection.wav_files import LiveSamples
from nnlm.detection.writing import EventWriter
from nnlm.errors import InputError, option
from nnlm.formats.labels import SPEECH, Segment
from nnlm.formats.pcm import STDIN_KEY, pcm_key, read_pcm
from nnlm.formats.text import STDIN, as_one_word
from nnlm.network.checkpoint import load_model
from nnlm.outputs import note_input
from nnlm.requests.base import as_path, as_paths, method_takes
from nnlm.requests.inference import (
    DetectFilesRequest,
    DetectorRequest,
    DetectRequest,
    EvaluateDetectorRequest,
    EventOptions,
    PredictionOptions,
)
from nnlm.requests.shared import SpeechOptions
from nnlm.runtime.live import LiveStream
from nnlm.signals import deferred_signals

_NOT_RAW = ".scp", ".ark", ".json", ".jsonl", ".tsv", ".txt", ".h5", ".hdf", ".hdf5", ".gz", ".xz"


@final
class Detector:
    """Its model gives a probability for each label at each frame. The keywords are `nnlm detect`'s options.

    Samples are one channel: int16, floats within ±1, or bytes of 16-bit PCM.
    """

    @method_takes(DetectorRequest)
    def __init__(self, request: DetectorRequest) -> None:
        if not isinstance(model := request.model, Model):
            raise InputError(f"the model is a {type(model).__name__}; give nnlm.load(PATH)")
        self._model, graph = model, model.graph
        self._output = DetectorOutput(graph, model.path, request)
        self.labels = list(self._output.labels)  # what it detects: the model's labels without the background
        self.frame_seconds = self._output.shift * graph.framing.subsample
        defaults = _default_lengths(self._output.frontend, [*self.labels, *self._output.merged])
        self._rules = EventRules(
            request, self._output.labels, self.frame_seconds, defaults, self._output.merged
        )
        self._can_stream = graph.latency is not None and not graph.needs.initial and not graph.taught

    def stream(self, sample_rate: int) -> DetectorStream:
        """Start a recording whose samples arrive a block at a time."""
        return self._stream(sample_rate, STDIN_KEY)

    def detect(self, samples: Samples, sample_rate: int) -> list[Event]:
        """Return the events of a whole recording."""
        return [event for block in self._blocks_of(samples, sample_rate) for event in block.events]

    def probabilities(self, samples: Samples, sample_rate: int) -> HostArray:
        """Return [frames, labels] of a whole recording."""
        return np.concatenate([block.probabilities for block in self._blocks_of(samples, sample_rate)])

    @method_takes(DetectFilesRequest)
    def detect_files(self, request: DetectFilesRequest) -> Iterator[tuple[str, Event]]:
        """Yield each event with its recording's key."""
        blocks = self._blocks_of_files(request.data, request, request.threads, None)
        return ((block.key, event) for block in blocks for event in block.events)

    @method_takes(EvaluateDetectorRequest)
    def evaluate(self, request: EvaluateDetectorRequest) -> DetectionReport:
        """Return the report of `nnlm detect --json`, without the events themselves."""
        scoring = Scoring(self._rules, request)
        return report_on(self._blocks_of_files(request.data, request, request.threads, scoring), scoring)

    @cached_property
    def _featurizer(self) -> Featurizer:
        if not self._output.frontend or self._model.graph.needs.inputs != [FEATURES]:
            raise InputError(
                f"{self._model.path} reads features that `nnlm prepare audio` did not make, "
                "so it cannot take samples; give it features"
            )
        return featurizer_for(self._output.frontend)

    def _stream(self, sample_rate: int, key: str) -> DetectorStream:
        audio = AudioInput(self._featurizer, sample_rate, key)
        if not self._can_stream:
            raise InputError(
                f"{self._model.path} needs whole recordings, as a bidirectional model does, "
                "so it cannot listen live; give it files"
            )
        network = LiveStream(self._model.runtime.live(self._output.name, self._featurizer))
        return DetectorStream(audio, network, self._output, finder_for(self._rules, key))

    def _blocks_of(self, samples: Samples, sample_rate: int) -> Iterable[FrameBlock]:
        if self._can_stream:
            return self._blocks_of_stream([samples], sample_rate, STDIN_KEY, None)
        audio, output = AudioInput(self._featurizer, sample_rate, STDIN_KEY), self._output
        extract = self._featurizer.continuing()
        features = np.concatenate([audio.feed(samples, extract), extract(audio.finish())])
        probabilities = np.empty((0, len(self.labels)))
        if len(features):
            (log_probs,) = self._model.predict({FEATURES: features}, output=output.name)
            probabilities = output.probabilities(log_probs)
        finder = finder_for(self._rules, STDIN_KEY)
        return [finder.feed(probabilities, len(features) * output.shift, True, audio.seconds)]

    def _blocks_of_stream(
        self,
        arrivals: Iterable[Samples],
        sample_rate: int,
        key: str,
        scoring: Scoring | None,
        kept: LiveSamples | None = None,
    ) -> Iterator[FrameBlock]:
        stream, segment = self._stream(sample_rate, key), Segment(key, "", 0)
        if scoring:
            scoring.truth.match([segment])
            scoring.truth.set_length(segment, math.inf)
        for samples in arrivals:
            if kept:
                kept.add(np.asarray(samples), stream.settled)
            stream.feed(samples)
            yield stream.block
        stream.finish()
        yield stream.block
        if scoring:
            scoring.truth.set_length(segment, stream.block.seconds)

    def _blocks_of_files(
        self,
        data: Data,
        options: SpeechOptions,
        threads: int | None,
        scoring: Scoring | None,
        writer: EventWriter | None = None,
    ) -> Iterator[FrameBlock]:
        output = self._output
        with ExitStack() as stack:
            try:
                corpus = stack.enter_context(open_for(self._model, data, options, threads=threads))
            except InputError as error:
                if not _may_be_raw(data):
                    raise
                hint = f"If these are raw samples, give their {option('sample_rate')}"
                raise InputError(f"{error}\n{hint}") from None
            afresh = PredictionOptions(mode="unordered")  # whatever made the features
            pieces = predict_pieces(self._model, corpus, afresh, output=output.name)
            keys = list(map(as_one_word, corpus.keys() or map(str, range(corpus.sequences))))
            seconds = (np.diff(corpus.streams[FEATURES].offsets) * output.shift).tolist()
            utterances, lengths = {}, {}
            if isinstance(corpus, PreparedSpeech):
                utterances = {as_one_word(each.key): each for each in corpus.utterances}
                lengths = {as_one_word(key): length for key, length in corpus.seconds.items()}
            if scoring:
                segments = [
                    utterances[key].segment if key in utterances else Segment(key, "", 0) for key in keys
                ]
                scoring.truth.match(segments)
                for segment, length in zip(segments, seconds, strict=True):
                    scoring.truth.set_length(segment, length)
            if writer:
                writer.expect(keys, utterances)
            for sequence, own in groupby(pieces, lambda piece: piece.sequence):
                finder = finder_for(self._rules, key := keys[sequence])
                for _, outputs, last, _ in own:
                    probabilities = output.probabilities(outputs[output.name])
                    yield finder.feed(probabilities, seconds[sequence], last, lengths.get(key))


def detect(model: Model, request: DetectRequest) -> DetectionReport:
    """Do all that `nnlm detect` does."""
    detector = Detector(model, **{field.name: getattr(request, field.name) for field in fields(EventOptions)})
    paths = [] if isinstance(request.data, Mapping) else as_paths(request.data)
    check_one_stdin(
        [*paths, *as_paths(request.references), *as_paths(request.labels), as_path(request.segments)]
    )
    note_input(model._file)
    scoring = Scoring(detector._rules, request) if request.references or request.labels else None
    if not request.sample_rate:
        with ExitStack() as stack:
            writer = EventWriter(request, detector.labels, stack)
            return _written(
                detector._blocks_of_files(request.data, request, None, scoring, writer), scoring, writer
            )
    (path,) = paths
    _check_raw(path)
    # A live stream is usually ended by a signal, which must not lose its last event.
    with deferred_signals() as signalled, ExitStack() as stack:
        writer = EventWriter(request, detector.labels, stack)
        writer.expect([key := pcm_key(path)], {})
        arrivals = read_pcm(path, signalled)
        blocks = detector._blocks_of_stream(arrivals, request.sample_rate, key, scoring, writer.live)
        report = _written(blocks, scoring, writer)
    if signalled():
        raise DetectionInterrupted(signalled(), report)
    return report


def _written(blocks: Iterable[FrameBlock], scoring: Scoring | None, writer: EventWriter) -> DetectionReport:
    report = report_on(blocks, scoring, writer.take)
    writer.finish()
    return replace(report, detections=writer.listed)


def _default_lengths(frontend: Frontend | None, labels: list[str]) -> Lengths:
    """The built-in detector finds speech, not single frames. Its descendants are known by its features."""
    return UTTERANCES if SPEECH in labels and frontend == _builtin_frontend() else ANY_EVENTS


@cache
def _builtin_frontend() -> Frontend:
    return Frontend.model_validate_json(load_model(Path(VAD)).graph.framing.frontend or "{}")


def _may_be_raw(data: Data) -> bool:
    """Raw samples have no header, so they only look like a damaged file."""
    paths = [] if isinstance(data, Mapping) else as_paths(data)
    return any(str(path) == STDIN or path.suffix.lower() in (".raw", ".pcm") for path in paths)


def _check_raw(path: Path) -> None:
    """Any bytes pass for samples, and to `prepare audio` the same option means resampling."""
    suffix = path.suffix.lower()
    is_other = suffix in (*AUDIO_SUFFIXES, *_NOT_RAW) and suffix != ".wav"  # whose header tells
    if path.is_dir() or (is_other and path.is_file()):
        kind = "a folder" if path.is_dir() else f"a {suffix} file"
        raise InputError(
            f"{path} is {kind}, but {option('sample_rate')} is for raw samples; "
            "leave it out, since recordings state their own rates"
        )
