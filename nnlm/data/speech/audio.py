"""Recordings to corpus: finding the utterances among the inputs, and writing their features in order."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import final

import numpy as np
from pydantic import ValidationError

from nnlm.data.corpus.schema import TARGETS
from nnlm.data.corpus.writer import CorpusWriter, StreamWriter
from nnlm.data.speech.annotations import Annotations, Marks
from nnlm.data.speech.encoder import featurizer_for
from nnlm.data.speech.extraction import Extent, Extracted, Extractor
from nnlm.data.speech.frontend import Featurizer, Frontend
from nnlm.data.speech.importer import Importer, SpeechCorpusReport
from nnlm.data.speech.sound import open_sound
from nnlm.data.speech.sources import list_recordings
from nnlm.errors import InputError, option
from nnlm.formats.kaldi_tables import TableEntry, is_command, note_locations, read_table
from nnlm.formats.labels import NO_LABEL, UNSCORED
from nnlm.formats.manifests import Utterance, as_key_word, with_keys
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import as_one_word
from nnlm.progress import ProgressBar
from nnlm.requests.base import as_path, as_paths
from nnlm.requests.preparing import PrepareAudioRequest

WIDEBAND_RATE = 16_000  # below this, part of the band of speech is lost
FRONTEND_OPTIONS = [name for name in Frontend.model_fields if name != "encoder_fingerprint"]

_ROUNDING = 1e-6
_DONT_CARE = -1
_LONGEST_FOR_SPEECH = 30  # seconds; a step takes whole sequences, and a meeting would not fit into memory

log = logging.getLogger("nnlm")


def requested_frontend(request: PrepareAudioRequest) -> Frontend:
    try:
        return Frontend(**{name: getattr(request, name) for name in FRONTEND_OPTIONS})
    except ValidationError as error:
        first = error.errors()[0]
        given = option(str(first["loc"][0]), first["input"])
        raise InputError(f"{given}: {first['msg'].removeprefix('Input ')}") from None


@final
class AudioImporter(Importer):
    _request: PrepareAudioRequest
    _regions: "_RegionTargets | None" = None
    utterances: list[Utterance]  # those that `run` admitted
    seconds: dict[str, float]  # of those that it wrote, by key

    def run(
        self, frontend: Frontend, vad_labels: Sequence[str] = (), classifies: bool = False
    ) -> SpeechCorpusReport:
        """Write the stream `features`, which carries the frontend with its sample rate.

        `vad_labels` are those of a voice activity detector that the corpus is for. `classifies` says that it
        is for a model of one label an utterance, which must hear its clips as it did with their labels.
        """
        with self._writer:
            self._admit_all(self._find_utterances(), vad_labels)
            implied_rate = None if frontend.sample_rate else self._first_rate()
            frontend = frontend.model_copy(update={"sample_rate": frontend.sample_rate or implied_rate})
            are_clips = classifies or self._given_kind in ("labels", "folder_labels")
            extractor = Extractor(featurizer_for(frontend), self._request, self._scratch, are_clips)
            self._frontend = extractor.featurizer.frontend.model_dump_json()
            jobs = self._plan(extractor)
            self._problems.stop_if_fatal()
            rates = self._extract(extractor, jobs, implied_rate)
            report = self._finish(self._regions.summary() if self._regions else None)
        if implied_rate and set(rates) != {implied_rate}:
            counts = ", ".join(f"{count:,} at {rate} Hz" for rate, count in rates.most_common())
            log.warning(
                f"the sample rates differ ({counts}), and all became the first's, {implied_rate} Hz; "
                f"choose with {option('sample_rate')}"
            )
        return report

    def _find_utterances(self) -> list[Utterance]:
        segments, channel = as_path(self._request.segments), self._request.channel
        utterances: list[Utterance] = []
        for source in self._sources:
            recordings = list(list_recordings(source, self._problems, self._request.allow_pipes, channel))
            note_locations(recording.location for recording in recordings)
            if source.segments and not segments:
                utterances += self._read_segments(source.segments, recordings)
            else:
                utterances += recordings
        utterances = with_keys(utterances)
        if segments:
            utterances = list(self._read_segments(segments, utterances))
        return [each._replace(channel=channel) if each.channel is None else each for each in utterances]

    def _read_segments(self, path: Path, recordings: Sequence[Utterance]) -> Iterator[Utterance]:
        locations: dict[str, list[str]] = {}
        for each in recordings:
            if not each.is_whole:
                raise InputError(f"{each.where} is a segment already; leave out {option('segments', path)}")
            locations.setdefault(each.key, []).append(each.location)
        for entry in read_table(path):
            try:
                yield _segment(entry, locations)
            except BadUtterance as error:
                self._problems.add(entry.key, entry.where, error)
                self._seen.add(entry.key)

    def _admit_all(self, found: Sequence[Utterance], vad_labels: Sequence[str]) -> None:
        """Read the targets, and keep the utterances that have theirs."""
        own = []
        if self._request.folder_labels:
            files = [each for each in found if not is_command(each.location)]
            own = [TableEntry(each.key, _folder_label(each), each.where) for each in files]
        elif self._takes_own_targets:
            own = [TableEntry(each.key, each.text, each.where) for each in found if each.text is not None]
        self._read_targets(own)
        self.utterances, self.seconds = [], {}
        for each in found:
            if not self._admit(each.key, each.where):
                continue
            if self._takes_own_targets and each.text_fault:
                self._problems.add(each.key, each.where, each.text_fault)
            else:
                self.utterances.append(each)
        self._end_admission()
        if self._request.regions:
            self._regions = _RegionTargets(self._request, self._writer, vad_labels)
            keys = {*self._seen, *(each.recording for each in found if each.recording)}
            for key, where in self._regions.annotations.match(keys).items():
                self._problems.add(key, where, "it is not among the inputs")

    def _first_rate(self) -> int:
        for each in self.utterances:
            opened = open_sound(each.location, self._request.allow_pipes, self._scratch)
            with suppress(BadUtterance), opened as sound:  # a bad recording is reported when its turn comes
                return sound.recorded_rate
        return 16_000  # none can be read, so any rate will do to say why

    def _plan(self, extractor: Extractor) -> list[list[Utterance]]:
        """Return the jobs in order. Segments share one if their recording must be decoded from its start.

        Headers show most problems before the long work, and those utterances get no job.
        """
        by_location = defaultdict(list)
        for utterance in self.utterances:
            by_location[utterance.location].append(utterance)
        jobs = {}
        for group in by_location.values():
            extents = extractor.measure(group)
            if extents is None:
                jobs[group[0].key] = group
                continue
            for utterance, extent in zip(group, extents, strict=True):
                with self._problems.noting(utterance.key, utterance.where):
                    if isinstance(extent, BadUtterance):
                        raise extent
                    if self._table:
                        self._table.check_length(utterance.key, extent.frames)
                    if self._regions:
                        self._regions.marks(utterance, extent)
                    jobs[utterance.key] = [utterance]
        return [jobs[each.key] for each in self.utterances if each.key in jobs]

    def _extract(
        self, extractor: Extractor, jobs: list[list[Utterance]], implied_rate: int | None
    ) -> Counter[int]:
        """Write the jobs' utterances, and count their own rates. `implied_rate` is one that nobody chose."""
        planned = {each.key for job in jobs for each in job}
        keys = [each.key for each in self.utterances if each.key in planned]
        audio = self._writer.add_waveforms() if self._request.keep_audio else None
        bank, rates = extractor.featurizer, Counter[int]()
        bar = ProgressBar(total=len(keys), unit=" utterances", disable=None, leave=False)
        with bar, closing(extractor.extract(jobs, keys)) as results:
            for utterance, outcome in results:
                bar.update()
                with self._problems.noting(utterance.key, utterance.where):
                    if isinstance(outcome, BadUtterance):
                        raise outcome
                    self._write(utterance, outcome, bank, audio)
                    if implied_rate and implied_rate < min(outcome.rate, WIDEBAND_RATE):
                        raise InputError(
                            f"{utterance.key!r} has {outcome.rate} Hz, and would lose its upper band at the "
                            f"first recording's {implied_rate} Hz; choose a rate with {option('sample_rate')}"
                        )
                    rates[outcome.rate] += 1
                    self.seconds[utterance.key] = outcome.extent.seconds
        return rates

    def _write(
        self, utterance: Utterance, extracted: Extracted, bank: Featurizer, audio: StreamWriter | None
    ) -> None:
        """Add it to the corpus as one sequence, or as several of equal length."""
        frames, shift = extracted.extent.frames, bank.frontend.shift_seconds
        count = self._regions.write(utterance, extracted.extent, shift) if self._regions else 1
        for first, stop in _equal_parts(frames, count):
            key = utterance.key if count == 1 else f"{utterance.key}-{round(1000 * first * shift):08}"
            self._add(key, stop - first, bank.width, extracted.features.rows(first, stop).blocks())
            if audio:
                end = None if stop == frames else stop * bank.shift - bank.spare
                samples = extracted.audio.rows(first * bank.shift, end)
                audio.append_buffered(() if self._problems.fatal else samples.blocks())


def _equal_parts(frames: int, count: int) -> Iterator[tuple[int, int]]:
    return pairwise(frames * part // count for part in range(count + 1))


@final
class _RegionTargets:
    """It writes a label for each frame, from the request's regions."""

    def __init__(self, request: PrepareAudioRequest, writer: CorpusWriter, vad_labels: Sequence[str]) -> None:
        label = request.region_label and as_one_word(request.region_label)
        self.annotations = Annotations(
            as_paths(request.regions), label, known=vad_labels, detects_speech=bool(vad_labels)
        )
        for region in self.annotations.marked():
            if region.start == region.end and not region.channel:  # NIST's words may be rounded to nothing
                raise InputError(f"{region.description} is a point, which marks no frame; give it an end")
        self._labels = [NO_LABEL, *sorted({each.label for each in self.annotations.marked()})]
        self._ids = {label: index for index, label in enumerate(self._labels)} | {UNSCORED: _DONT_CARE}
        self._stream = writer.add_stream(TARGETS, np.int32, vocabulary=self._labels)
        self._allow_unmarked, self._unmarked = request.allow_unmarked, 0
        self._longest = _LONGEST_FOR_SPEECH if vad_labels else math.inf

    def write(self, utterance: Utterance, extent: Extent, shift: float) -> int:
        """Return the number of sequences that it is cut into.

        Frame t stands for the `shift` seconds from t * shift on, and has the label of their middle.
        """
        ids, (regions, unscored) = np.zeros(extent.frames, np.int32), self.marks(utterance, extent)
        for region in *regions, *unscored:
            first, stop = (max(0, int(np.ceil(time / shift - 0.5 - _ROUNDING))) for time in region[:2])
            ids[first:stop] = self._ids[region.label]
        count = max(1, math.ceil(extent.frames * shift / self._longest))
        self._unmarked += count * (not regions)
        for first, stop in _equal_parts(extent.frames, count):
            self._stream.append_buffered([ids[first:stop]])
        return count

    def summary(self) -> str:
        unmarked = f", all {NO_LABEL} in {self._unmarked:,} of the utterances" if self._unmarked else ""
        return f"frame labels of {len(self._labels):,} symbols{unmarked}"

    def marks(self, utterance: Utterance, extent: Extent) -> Marks:
        """Return the utterance's regions, or raise BadUtterance if they do not fit it."""
        segment = utterance.segment
        if not self.annotations.has(segment) and not self._allow_unmarked:
            raise BadUtterance(
                f"it is not in {self.annotations.name}; if it has no regions, give the line "
                f"'{segment.key} 0 0 {NO_LABEL}', or prepare it with {option('allow_unmarked')}"
            )
        return self.annotations.of(segment, extent.seconds, extent.recording_seconds)


def _folder_label(utterance: Utterance) -> str:
    return as_key_word(Path(os.path.abspath(utterance.location)).parent.name)  # noqa: PTH100 (links keep their names)


def _segment(entry: TableEntry, locations: dict[str, list[str]]) -> Utterance:
    try:
        recording, first, last, *rest = entry.words()
        start, end = float(first), float(last)
        (channel,) = map(int, rest) if rest else (None,)
    except ValueError:
        raise BadUtterance(
            f"the key has {entry.value!r:.80}; write 'key recording start end', with seconds like 1.5"
        ) from None
    if not (0 <= start < end < 1e9 or (end == -1 and 0 <= start < 1e9)):
        raise BadUtterance(f"it runs from {first} to {last} seconds")
    if len(found := locations.get(recording, [])) != 1:
        cause = "is repeated" if found else "is not among the inputs"
        raise BadUtterance(f"its recording {recording!r} {cause}")
    return Utterance(
        entry.key, found[0], None, start, None if end == -1 else end, channel, recording, where=entry.where
    )
