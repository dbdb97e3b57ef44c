"""Finding the recordings among the inputs, and the utterances in the recordings."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnlm.data.speech.builder import Builder
from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import TableEntry, is_command, read_script, read_table, split_specifier
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import STDIN

AUDIO_SUFFIXES = (".wav", ".flac")


class Utterance(NamedTuple):
    key: str
    where: str
    location: str  # a file or a command
    channel: int | None = None
    start: float = 0.0  # seconds
    end: float | None = None


def find_utterances(
    inputs: Sequence[Path], segments: Path | None, builder: Builder, allow_pipes: bool
) -> Iterator[Utterance]:
    if segments:
        recordings = [entry for path in inputs for entry in _recordings(path, allow_pipes)]
        yield from _segments(segments, recordings, builder)
        return
    for path in inputs:
        recordings = _recordings(path, allow_pipes)
        if (path / "wav.scp").exists() and (path / "segments").exists():
            yield from _segments(path / "segments", recordings, builder)
        else:
            yield from (Utterance(entry.key, entry.where, entry.value) for entry in recordings)


def audio_files(folder: Path) -> Iterator[Path]:
    """Follows links to folders, but visits each folder once. Hidden files are left out."""
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(AUDIO_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}; check its permissions")


def _recordings(path: Path, allow_pipes: bool) -> list[TableEntry]:
    kind, location = split_specifier(path)
    if (path / "wav.scp").exists():
        return read_script(str(path / "wav.scp"), allow_pipes)
    if path.is_dir():
        if files := list(audio_files(path)):
            return list(map(_named_by_stem, files))
        raise InputError(f"{path} has no wav.scp, and no .wav or .flac files; check the path")
    if kind == "scp" or location == STDIN:
        return read_script(location, allow_pipes)
    if kind == "ark" or is_command(location):
        raise InputError(f"{path} is not a recording; give a wav.scp, or for features use 'prepare kaldi'")
    return [_named_by_stem(path)]


def _named_by_stem(path: Path) -> TableEntry:
    """A key is one word of UTF-8, which a file's name need not be."""
    key = re.sub(r"\s", "_", path.stem.encode(errors="replace").decode(), flags=re.ASCII)
    return TableEntry(key, str(path), str(path))


def _segments(path: Path, recordings: Sequence[TableEntry], builder: Builder) -> Iterator[Utterance]:
    locations: dict[str, list[str]] = {}
    for recording in recordings:
        locations.setdefault(recording.key, []).append(recording.value)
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
    return Utterance(entry.key, entry.where, found[0], channel, start, None if end == -1 else end)
