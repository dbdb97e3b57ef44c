"""Recordings to corpus: finding the utterances among the inputs, and writing their features in order."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.annotations import Annotations, Marks
from nnlm.data.speech.builder import Builder, SpeechCorpusReport, build_corpus
from nnlm.data.speech.extraction import Extent, Extractor
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.data.speech.sound import open_sound
from nnlm.data.speech.sources import SpeechSource, as_key_word, list_recordings
from nnlm.data.speech.targets import Targets
from nnlm.errors import InputError, option
from nnlm.files import uncompressed
from nnlm.formats.kaldi_tables import TableEntry, is_command, note_locations, read_table
from nnlm.formats.labels import NO_LABEL, UNSCORED
from nnlm.formats.manifests import Utterance
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import as_one_word
from nnlm.machine import usable_cores
from nnlm.progress import ProgressBar

WIDEBAND_RATE = 16_000  # below this, part of the band of speech is lost


_ROUNDING = 1e-6
_DONT_CARE = -1

log = logging.getLogger("nnlm")


def write_audio_corpus(
    sources: Sequence[SpeechSource],
    output: Path,
    frontend: Frontend = Frontend(),  # noqa: B008 (it is frozen)
    *,
    segments: Path | None = None,
    targets: Targets | None = None,
    skip_bad: bool = False,
    allow_pipes: bool = False,
    threads: int | None = None,
    channel: int | None = None,
    keep_audio: bool = False,
) -> SpeechCorpusReport:
    """Write filterbanks as the stream `features`, which carries the frontend with its sample rate."""
    with build_corpus(sources, output, skip_bad, allow_pipes) as builder:
        found = find_utterances(sources, segments, builder, allow_pipes, channel)
        regions = None
        if targets and targets.regions:
            regions = _RegionTargets(targets.regions, targets.region_label, targets.allow_unmarked)
        elif targets:
            builder.read_targets(targets, _own_targets(found, targets))
        uses_own_text = targets is not None and not targets.is_given
        utterances = [each for each in found if _admit(each, builder, uses_own_text)]
        builder.end_admission()
        if regions:
            regions.note_unmatched(found, builder.seen, builder.problems)
        rate = frontend.sample_rate or _first_rate(utterances, allow_pipes, output.parent)
        at_rate = frontend.model_copy(update={"sample_rate": rate})
        builder.frontend = at_rate.model_dump_json()
        extractor = Extractor(Filterbank(at_rate), allow_pipes, output.parent, keep_audio)
        jobs = _plan(utterances, extractor, builder, regions)
        builder.problems.stop_if_fatal()
        planned = {each.key for job in jobs for each in job}
        keys = [each.key for each in utterances if each.key in planned]
        rates = _Rates(None if frontend.sample_rate else rate)
        _write(jobs, keys, extractor, builder, regions, rates, threads or usable_cores())
        summary = builder.finish(regions.summary() if regions else None)
    rates.warn()
    return replace(summary, parts=[each.segment for each in utterances])


@final
class _RegionTargets:
    def __init__(self, paths: Sequence[Path], label: str | None, allow_unmarked: bool = False) -> None:
        """With `label`, all regions have that one, and so they may overlap."""
        self._annotations = Annotations(paths, label and as_one_word(label))
        for region in self._annotations.marked():
            if region.start == region.end and not region.channel:  # NIST's words may be rounded to nothing
                raise InputError(f"{region.description} is a point, which marks no frame; give it an end")
        self.vocabulary = [NO_LABEL, *sorted({each.label for each in self._annotations.marked()})]
        self._ids = {label: index for index, label in enumerate(self.vocabulary)} | {UNSCORED: _DONT_CARE}
        self._allow_unmarked, self._unmarked = allow_unmarked, 0

    def note_unmatched(
        self, utterances: Sequence[Utterance], keys: Collection[str], problems: Problems
    ) -> None:
        """`keys` are those of all utterances, with the ones that are among the problems already."""
        known = {*keys, *(each.recording for each in utterances if each.recording)}
        for key, where in self._annotations.match(known).items():
            problems.add(key, where, "it is not among the inputs")

    def check(self, utterance: Utterance, extent: Extent) -> None:
        self._marks(utterance, extent)

    def labels(self, utterance: Utterance, extent: Extent, shift: float) -> NDArray[np.int32]:
        """Frame t stands for the `shift` seconds from t * shift on, and has the label of their middle."""
        ids, (regions, unscored) = np.zeros(extent.frames, np.int32), self._marks(utterance, extent)
        for region in *regions, *unscored:
            first, stop = (max(0, int(np.ceil(time / shift - 0.5 - _ROUNDING))) for time in region[:2])
            ids[first:stop] = self._ids[region.label]
        self._unmarked += not regions
        return ids

    def summary(self) -> str:
        unmarked = f", all {NO_LABEL} in {self._unmarked:,} of the utterances" if self._unmarked else ""
        return f"frame labels of {len(self.vocabulary):,} symbols{unmarked}"

    def _marks(self, utterance: Utterance, extent: Extent) -> Marks:
        segment = utterance.segment
        if not self._annotations.has(segment) and not self._allow_unmarked:
            raise BadUtterance(
                f"it is not in {self._annotations.name}; if it has no regions, give the line "
                f"'{segment.key} 0 0 {NO_LABEL}', or prepare it with {option('allow_unmarked')}"
            )
        return self._annotations.of(segment, extent.seconds, extent.recording_seconds)


class _Rates:
    """The recordings' own sample rates. `implied` is the first one's, if all are resampled to that."""

    def __init__(self, implied: int | None) -> None:
        self._implied = implied
        self._counts: Counter[int] = Counter()

    def note(self, key: str, rate: int) -> None:
        if self._implied and self._implied < min(rate, WIDEBAND_RATE):
            raise InputError(
                f"{key!r} has {rate} Hz, and would lose its upper band at the first recording's "
                f"{self._implied} Hz; choose a rate with {option('sample_rate')}"
            )
        self._counts[rate] += 1

    def warn(self) -> None:
        if self._implied and set(self._counts) != {self._implied}:
            counts = ", ".join(f"{count:,} at {rate} Hz" for rate, count in self._counts.most_common())
            log.warning(
                "the sample rates differ (%s), and all became the first's, %d Hz; choose with %s",
                counts,
                self._implied,
                option("sample_rate"),
            )


def _admit(utterance: Utterance, builder: Builder, uses_own_text: bool) -> bool:
    is_admitted = builder.admit(utterance.key, utterance.where)
    if is_admitted and uses_own_text and utterance.text_fault:
        builder.problems.add(utterance.key, utterance.where, utterance.text_fault)
        return False
    return is_admitted


def _own_targets(utterances: Sequence[Utterance], targets: Targets) -> list[TableEntry]:
    if targets.folder_labels:
        files = [each for each in utterances if not is_command(each.location)]
        return [TableEntry(each.key, folder_label(each), each.where) for each in files]
    return [TableEntry(each.key, each.text, each.where) for each in utterances if each.text is not None]


def _plan(
    utterances: Sequence[Utterance], extractor: Extractor, builder: Builder, regions: _RegionTargets | None
) -> list[list[Utterance]]:
    """The jobs, by their first utterances. Segments share one if their recording is decoded from its start.

    Headers show most problems before the long work, and those utterances get no job.
    """
    by_location = defaultdict(list)
    for utterance in utterances:
        by_location[utterance.location].append(utterance)
    jobs = {}
    for group in by_location.values():
        extents = extractor.measure(group)
        if extents is None:
            jobs[group[0].key] = group
            continue
        for utterance, extent in zip(group, extents, strict=True):
            with builder.problems.noting(utterance.key, utterance.where):
                if isinstance(extent, BadUtterance):
                    raise extent
                builder.check_length(utterance.key, extent.frames)
                if regions:
                    regions.check(utterance, extent)
                jobs[utterance.key] = [utterance]
    return [jobs[each.key] for each in utterances if each.key in jobs]


def _write(
    jobs: Sequence[list[Utterance]],
    keys: Sequence[str],
    extractor: Extractor,
    builder: Builder,
    regions: _RegionTargets | None,
    rates: _Rates,
    threads: int,
) -> None:
    shift = extractor.filterbank.frontend.shift_seconds
    bar = ProgressBar(total=len(keys), unit=" utterances", disable=None, leave=False)
    with bar, closing(extractor.extract(jobs, keys, threads)) as results:
        for utterance, outcome in results:
            with builder.problems.noting(utterance.key, utterance.where):
                if isinstance(outcome, BadUtterance):
                    raise outcome
                if regions:
                    regions.check(utterance, outcome.extent)
                builder.add(utterance.key, outcome.extent.frames, outcome.width, outcome.blocks())
                if regions:
                    builder.add_frame_labels(
                        regions.labels(utterance, outcome.extent, shift), regions.vocabulary
                    )
                if outcome.audio_bytes:
                    builder.add_audio(outcome.audio())
                rates.note(utterance.key, outcome.rate)
            bar.update()


def _first_rate(utterances: Sequence[Utterance], allow_pipes: bool, scratch: Path) -> int:
    for utterance in utterances:
        # A bad recording is reported when its turn comes.
        with suppress(BadUtterance), open_sound(utterance.location, allow_pipes, scratch) as sound:
            return sound.recorded_rate
    return 16_000  # none can be read, so any rate will do to say why


def find_utterances(
    sources: Sequence[SpeechSource],
    segments: Path | None,
    builder: Builder,
    allow_pipes: bool,
    channel: int | None,
) -> list[Utterance]:
    """`channel` is for those that name none."""
    utterances: list[Utterance] = []
    for source in sources:
        recordings = list(list_recordings(source, builder.problems, allow_pipes, channel))
        note_locations(recording.location for recording in recordings)
        if source.segments and not segments:
            utterances += _segments(source.segments, recordings, builder)
        else:
            utterances += recordings
    utterances = _with_keys(utterances)
    if segments:
        utterances = list(_segments(segments, utterances, builder))
    return [each._replace(channel=channel) if each.channel is None else each for each in utterances]


def folder_label(utterance: Utterance) -> str:
    return as_key_word(Path(os.path.abspath(utterance.location)).parent.name)  # noqa: PTH100 (links keep their names)


def _with_keys(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Those without a key are named after their file and, if it holds several, their start in ms."""
    counts = Counter(utterance.location for utterance in utterances if not utterance.key)
    names = _file_names(list(counts))

    def named(utterance: Utterance) -> Utterance:
        key = names[utterance.location]
        if counts[utterance.location] > 1 and not utterance.is_whole:
            key += f"-{round(1000 * utterance.start):08}"
        return utterance._replace(key=key, recording=names[utterance.location])

    return [utterance if utterance.key else named(utterance) for utterance in utterances]


def _file_names(locations: Sequence[str]) -> dict[str, str]:
    """Each file's stem. Files that share one get as much of their paths as tells them apart."""
    by_stem = defaultdict(list)
    for location in locations:
        by_stem[as_key_word(uncompressed(Path(location)).stem)].append(location)
    names: dict[str, str] = {}
    for stem, namesakes in by_stem.items():
        names |= _told_apart(namesakes) if len(namesakes) > 1 else {namesakes[0]: stem}
    if shared := [location for group in by_stem.values() if len(group) > 1 for location in group]:
        log.info(
            "%s files share names, so have longer keys, such as %s", f"{len(shared):,}", names[shared[0]]
        )
    return names


def _told_apart(locations: Sequence[str]) -> dict[str, str]:
    paths = [os.path.abspath(location) for location in locations]  # noqa: PTH100 (links keep their names)
    folder = os.path.commonpath([Path(path).parent for path in paths])
    names = [os.path.relpath(path, folder) for path in paths]
    without_suffixes = [name.removesuffix(Path(name).suffix) for name in names]
    if len(set(without_suffixes)) == len(set(names)):
        names = without_suffixes
    return dict(zip(locations, map(as_key_word, names), strict=True))


def _segments(path: Path, recordings: Sequence[Utterance], builder: Builder) -> Iterator[Utterance]:
    locations: dict[str, list[str]] = {}
    for recording in recordings:
        if not recording.is_whole:
            raise InputError(f"{recording.where} is a segment already; leave out {option('segments', path)}")
        locations.setdefault(recording.key, []).append(recording.location)
    for entry in read_table(path):
        try:
            yield _segment(entry, locations)
        except BadUtterance as error:
            builder.problems.add(entry.key, entry.where, error)
            builder.mention(entry.key)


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
