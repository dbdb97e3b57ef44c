"""Finding the recordings among the inputs, and the utterances in the recordings."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnlm.data.speech.builder import Builder
from nnlm.data.speech.sources import SourceKind, SpeechSource, audio_files
from nnlm.errors import InputError, option
from nnlm.formats.ark import list_wav_archive
from nnlm.formats.kaldi_tables import (
    TableEntry,
    check_command,
    note_locations,
    read_script,
    read_table,
    uncompressed,
)
from nnlm.formats.manifests import read_manifest
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.regions import Segment

log = logging.getLogger("nnlm")


class Utterance(NamedTuple):
    key: str  # empty until one is made from the file's name
    where: str
    location: str  # a file, `archive:offset` or a command
    channel: int | None = None
    start: float = 0.0  # seconds
    end: float | None = None
    text: str | None = None  # from a manifest
    recording: str = ""  # the key of that which a segment is cut from
    duration: float | None = None  # as a manifest rounds it; a clearly longer recording is cut to it
    text_fault: str | None = None  # why the manifest's text is not what the audio says

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end is None

    @property
    def part(self) -> Segment:
        return Segment(self.key, self.recording, self.start, self.channel)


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
        recordings = list(_recordings(source, builder.problems, allow_pipes, channel))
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
    return _as_word(Path(os.path.abspath(utterance.location)).parent.name)  # noqa: PTH100 (links keep their names)


def _recordings(
    source: SpeechSource, problems: Problems, allow_pipes: bool, channel: int | None
) -> Iterator[Utterance]:
    path = Path(source.location)
    match source.kind:
        case SourceKind.RECORDING:
            yield Utterance("", source.name, source.location)
        case SourceKind.FOLDER:
            yield from (Utterance("", str(file), str(file)) for file in audio_files(path))
        case SourceKind.RECORDING_LIST:
            yield from map(_listed, read_script(source.location, allow_pipes, source.name))
        case SourceKind.RECORDING_ARCHIVE:
            yield from map(_listed, list_wav_archive(path, source.name))
        case SourceKind.MANIFEST:
            for where, clip in read_manifest(path, source.name, problems, channel):
                check_command(clip.location, where, allow_pipes)
                clip = clip._replace(key=_as_word(clip.key), recording=_as_word(clip.recording))
                yield Utterance(where=where, **clip._asdict())
        case SourceKind.OTHER:
            raise InputError(
                f"{source.name} is {source.kind.value}; give columns 'path' and 'sentence', or lines of "
                f"'key path' with paths from the working directory, {Path.cwd()}. "
                "If it holds labels, put their pattern in quotes"
            )
        case _:
            raise InputError(f"{source.name} is {source.kind.value}, not audio; use 'nnlm prepare kaldi'")


def _listed(entry: TableEntry) -> Utterance:
    return Utterance(entry.key, entry.where, entry.value)


def _as_word(name: str) -> str:
    """A key is one word of UTF-8, which a file's name need not be."""
    return re.sub(r"[\0- ]", "_", name.encode(errors="replace").decode())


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
        by_stem[_as_word(uncompressed(Path(location)).stem)].append(location)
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
    return dict(zip(locations, map(_as_word, names), strict=True))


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
        entry.key, entry.where, found[0], channel, start, None if end == -1 else end, recording=recording
    )
