"""Finding the recordings among the inputs, and the utterances in the recordings."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnlm.data.speech.builder import Builder
from nnlm.data.speech.sources import SpeechSource, as_key_word, list_recordings
from nnlm.errors import InputError, option
from nnlm.files import uncompressed
from nnlm.formats.kaldi_tables import TableEntry, note_locations, read_table
from nnlm.formats.manifests import Utterance
from nnlm.formats.problems import BadUtterance

log = logging.getLogger("nnlm")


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
