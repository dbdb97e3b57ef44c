"""What each of the inputs that a user names as speech holds, and its reader. Every command asks here.

A new format is a `SourceKind`, a test in `_file_kind`, and a case in `list_recordings` or `read_matrices`.
"""

import io
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.hdf5_layouts import open_layout
from nnlm.data.speech.sound import AUDIO_SUFFIXES
from nnlm.errors import InputError
from nnlm.files import format_suffix, scratch_folder
from nnlm.formats.ark import list_wav_archive, read_archive, read_entry, read_matrix
from nnlm.formats.kaldi_tables import (
    TableEntry,
    check_command,
    is_command,
    open_input,
    open_location,
    peek,
    read_script,
    split_offset,
    split_specifier,
    without_range,
)
from nnlm.formats.manifests import Utterance, as_key_word, is_manifest, read_manifest
from nnlm.formats.problems import Problems
from nnlm.formats.text import STDIN, display_name
from nnlm.hdf5 import is_hdf5
from nnlm.outputs import note_input

Preference: TypeAlias = Literal["audio", "features"]  # settles an input that could be either

_HEAD_BYTES = 1 << 13
_KALDI_OBJECT = re.compile(rb"\0B|\s*\[")
_ARCHIVE = re.compile(
    rb"(\xef\xbb\xbf)?\s*[^\0- ]+[ \t](?:(?P<wav>RIFF....WAVE)|\0B(?P<integers>\x04)?|[ \t]*\[)", re.DOTALL
)
_AUDIO_MARKS = (b"RIFF", b"fLaC", b"NIST_1A", b"OggS", b"ID3")
_MANIFEST_SUFFIXES = (".json", ".jsonl")


class SourceKind(Enum):
    RECORDING = "a recording"
    FOLDER = "a folder of recordings"
    RECORDING_LIST = "a list of recordings"
    RECORDING_ARCHIVE = "an archive of recordings"
    MANIFEST = "a manifest of recordings"
    FEATURE_LIST = "a list of features"
    FEATURE_ARCHIVE = "an archive of features"
    FEATURE_HDF5 = "an HDF5 file"
    OTHER = "neither audio, features nor a list of them"

    @property
    def is_features(self) -> bool:
        return self.name.startswith("FEATURE_")

    @property
    def is_audio(self) -> bool:
        return not self.is_features and self is not SourceKind.OTHER


_LISTS_OF = {"audio": SourceKind.RECORDING_LIST, "features": SourceKind.FEATURE_LIST}


class SpeechSource(NamedTuple):
    kind: SourceKind
    location: str  # what to open
    name: str  # what to call it
    segments: Path | None = None  # of a Kaldi data folder
    stream: IO[bytes] | None = None  # to be read in place of the location


class _Rejoined(io.RawIOBase):
    """A stream, with the bytes that were taken from it to see what it holds."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@contextmanager
def open_sources(
    paths: Sequence[Path], prefer: Preference, allow_pipes: bool, scratch: Path | None = None
) -> Iterator[list[SpeechSource]]:
    """The output of a command waits in the folder `scratch`, if there is one."""
    with ExitStack() as stack:
        sources = []
        for path in paths:
            table, location = split_specifier(path)
            if _is_stream(location):
                folder = stack.enter_context(scratch_folder())
                waiting = scratch if scratch and scratch.is_dir() else folder
                opened = open_input(location, allow_pipes, waiting)
                sources.append(_identify_stream(table, stack.enter_context(opened), location, folder, prefer))
            else:
                sources.append(_identify(table, Path(location), location, prefer))
        yield sources


def list_recordings(
    source: SpeechSource, problems: Problems, allow_pipes: bool, channel: int | None
) -> Iterator[Utterance]:
    path = Path(source.location)
    match source.kind:
        case SourceKind.RECORDING:
            yield Utterance("", source.location, where=source.name)
        case SourceKind.FOLDER:
            yield from (Utterance("", str(file), where=str(file)) for file in audio_files(path))
        case SourceKind.RECORDING_LIST:
            yield from map(_listed, read_script(source.location, allow_pipes, source.name))
        case SourceKind.RECORDING_ARCHIVE:
            yield from map(_listed, list_wav_archive(path, source.name))
        case SourceKind.MANIFEST:
            for each in read_manifest(path, source.name, problems, channel):
                check_command(each.location, each.where, allow_pipes)
                yield each._replace(key=as_key_word(each.key), recording=as_key_word(each.recording))
        case SourceKind.OTHER:
            raise InputError(
                f"{source.name} is {source.kind.value}; give columns 'path' and 'sentence', or lines of "
                f"'key path' with paths from the working directory, {Path.cwd()}. "
                "If it holds labels, put their pattern in quotes"
            )
        case _:
            raise InputError(f"{source.name} is {source.kind.value}, not audio; use 'nnlm prepare kaldi'")


def _listed(entry: TableEntry) -> Utterance:
    return Utterance(entry.key, entry.value, where=entry.where)


def read_matrices(
    source: SpeechSource, problems: Problems, allow_pipes: bool, scratch: Path
) -> Iterator[tuple[str, str, NDArray[Any] | None]]:
    """Read each key, where it is, and its matrix. A bad one goes to `problems`, and is None or left out."""
    match source.kind:
        case SourceKind.FEATURE_LIST:
            for entry in read_script(source.location, allow_pipes, source.name):
                with problems.noting(entry.key, entry.where):
                    yield entry.key, entry.where, read_entry(entry, read_matrix, allow_pipes, scratch)
        case SourceKind.FEATURE_HDF5:
            with open_layout(Path(source.location), with_targets=False) as layout:
                for index, key in enumerate(layout.keys):
                    with problems.noting(key, source.location):
                        yield key, source.location, layout.read(index)[FEATURES]
        case _:
            stream = source.stream
            with nullcontext(stream) if stream else open_location(source.location, False, scratch) as file:
                yield from read_archive(file, source.name, read_matrix, problems)


def check_one_stdin(paths: Sequence[Path | None]) -> None:
    if [split_specifier(path)[1] for path in paths if path].count(STDIN) > 1:
        raise InputError("standard input can be read only once; give files for the others")


def audio_files(folder: Path) -> Iterator[Path]:
    """Find the recordings below a folder. Links are followed, each folder once; hidden files are left out."""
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


def _is_stream(location: str) -> bool:
    if location == STDIN or is_command(location):
        return True
    path = Path(location)
    if not path.exists():
        raise InputError(f"{location} does not exist; check the path")
    return not path.is_file() and not path.is_dir()


def _identify_stream(
    table: str | None, stream: IO[bytes], location: str, folder: Path, prefer: Preference
) -> SpeechSource:
    """Features are read as they come. Anything else must be sought in, so it is copied into the folder."""
    name, head = display_name(Path(location)), stream.read(_HEAD_BYTES)
    if table != "scp" and _archive_kind(head, name) is SourceKind.FEATURE_ARCHIVE:
        whole = io.BufferedReader(_Rejoined(head, stream))
        return SpeechSource(SourceKind.FEATURE_ARCHIVE, location, name, stream=whole)
    key = "stdin" if location == STDIN or is_command(location) else Path(location).stem  # of a recording
    with (folder / key).open("wb") as copy:
        copy.write(head)
        shutil.copyfileobj(stream, copy)
    return _identify(table, folder / key, name, prefer)


def _identify(table: str | None, path: Path, name: str, prefer: Preference) -> SpeechSource:
    """`table` is "ark" or "scp", if the user's prefix or suffix says so."""
    if path.is_dir():
        return _identify_folder(path, prefer)
    note_input(path)
    return SpeechSource(_file_kind(table, path, name, prefer), str(path), name)


def _identify_folder(folder: Path, prefer: Preference) -> SpeechSource:
    recordings, features, segments = folder / "wav.scp", folder / "feats.scp", folder / "segments"
    if features.exists() and (prefer == "features" or not (recordings.exists() or any(audio_files(folder)))):
        return SpeechSource(SourceKind.FEATURE_LIST, str(features), str(features))
    if recordings.exists():
        listed = SpeechSource(SourceKind.RECORDING_LIST, str(recordings), str(recordings))
        return listed._replace(segments=segments) if segments.exists() else listed
    if not any(audio_files(folder)):
        raise InputError(f"{folder} has no wav.scp, no feats.scp and no recordings; check the path")
    return SpeechSource(SourceKind.FOLDER, str(folder), str(folder))


def _file_kind(table: str | None, path: Path, name: str, prefer: Preference) -> SourceKind:
    if table is None and format_suffix(path) in AUDIO_SUFFIXES:
        return SourceKind.RECORDING
    if table is None and not path.stat().st_size:
        raise InputError(f"{name} is empty; check what was to write it")
    if is_hdf5(path):
        return SourceKind.FEATURE_HDF5
    head = peek(str(path), _HEAD_BYTES)
    lines = re.split(r"\r\n?|\n", head.decode("utf-8-sig", "replace"))
    if table == "scp":
        return _list_kind(path, lines, prefer) or _LISTS_OF[prefer]
    if format_suffix(path) in _MANIFEST_SUFFIXES or is_manifest(lines):
        return SourceKind.MANIFEST
    if kind := _archive_kind(head, name):
        return kind
    if table == "ark":
        return SourceKind.FEATURE_ARCHIVE
    if b"\0" in head or head.startswith(b"NIST_1A"):
        is_audio = prefer == "audio" or head.startswith(_AUDIO_MARKS)
        return SourceKind.RECORDING if is_audio else SourceKind.FEATURE_ARCHIVE
    return _list_kind(path, lines, prefer) or SourceKind.OTHER


def _archive_kind(head: bytes, name: str) -> SourceKind | None:
    if not (archive := _ARCHIVE.match(head)):
        return None
    if archive["integers"]:  # as when the shell expands `--alignments ali.*.gz`
        raise InputError(
            f"{name} holds integers, not speech; if they are alignments, "
            "repeat the option for each file, or put a pattern in quotes: 'ali.*.gz'"
        )
    return SourceKind.RECORDING_ARCHIVE if archive["wav"] else SourceKind.FEATURE_ARCHIVE


def _list_kind(path: Path, lines: list[str], prefer: Preference) -> SourceKind | None:
    """Judge a list by its first entry that shows what it names."""
    if path.name == "wav.scp":
        return SourceKind.RECORDING_LIST
    for line in lines:
        value = "".join(line.split(maxsplit=1)[1:]).strip()
        if is_command(value):  # Kaldi's programs for features have telling names
            if re.search("feats|matrix|cmvn|deltas", "".join(value.split("|")[-2].split()[:1])):
                return SourceKind.FEATURE_LIST
            return _LISTS_OF["audio" if re.search("wav|sox|flac|ffmpeg|sph", value) else prefer]
        if value.lower().endswith(AUDIO_SUFFIXES):
            return SourceKind.RECORDING_LIST
        location, offset = split_offset(without_range(value))
        if os.path.isfile(location):  # noqa: PTH113 (a line of text may be too long for a name)
            is_features = _KALDI_OBJECT.match(peek(location, _HEAD_BYTES, offset or 0))
            return SourceKind.FEATURE_LIST if is_features else SourceKind.RECORDING_LIST
    return None
