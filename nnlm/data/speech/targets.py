"""Labels, transcripts and alignments by key. They come in any order, so they wait in a temporary file."""

import glob
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import TARGETS, StreamSpec
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.speech.hdf5_layouts import returnn_alignments
from nnlm.data.speech.sound import AUDIO_SUFFIXES
from nnlm.data.text.units import SPACE, UNSPACED, Units, UnitSettings, tags_among
from nnlm.data.text.vocabulary import BLANKS, read_recognizer_symbols
from nnlm.errors import InputError, option
from nnlm.formats.ark import read_archive, read_entry, read_integers
from nnlm.formats.kaldi_tables import (
    TableEntry,
    is_command,
    open_input,
    read_script,
    read_table,
    split_specifier,
)
from nnlm.formats.labels import common_spellings, read_labels
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import STDIN, UNKNOWN, display_name
from nnlm.hdf5 import is_hdf5
from nnlm.requests.base import Name, as_path, as_paths
from nnlm.requests.preparing import PrepareAudioRequest, PrepareKaldiRequest

SpeechRequest: TypeAlias = PrepareAudioRequest | PrepareKaldiRequest
KeyedIds: TypeAlias = tuple[str, str, NDArray[np.int32] | None]  # key, where, and ids unless they are bad

_MOST_FOLDERS = 8

log = logging.getLogger("nnlm")


class TargetTable:
    """The targets in the request's files or, if it names none, those that the inputs have themselves."""

    def __init__(
        self, request: SpeechRequest, trained: StreamSpec | None, spool: IO[bytes], problems: Problems
    ) -> None:
        """The units of a model's `trained` transcripts take the place of those that the request chooses."""
        self._request, self._spool, self._problems = request, spool, problems
        self._paths = as_paths(request.labels or request.transcripts or request.alignments)
        self._name = ", ".join(map(display_name, self._paths)) or "the inputs' own targets"
        by_folder = isinstance(request, PrepareAudioRequest) and request.folder_labels
        self._are_labels = by_folder or bool(request.labels)
        self._lack = "it lies in no folder" if by_folder else "it has no transcript, as others do"
        self._units, listed = (_trained_units(trained), []) if trained else _chosen_units(request)
        self._tags = tags_among(trained.symbols if trained else listed)  # words that are not split
        self._listed = _without_blank(listed, request.vocab or request.sentencepiece) if listed else []
        self._unknown = next((each for each in self._listed if each.lower() in (UNKNOWN, "[unk]")), None)
        self._symbols = {symbol: index for index, symbol in enumerate(self._listed)}
        self._unlisted: Counter[str] = Counter()
        self._places: dict[str, tuple[int, int] | None] = {}  # offset and length; None for a bad entry
        self._spelled: dict[str, list[str]] = {}  # the entries that name a file, by the keys it may have

    def read(self, own: Sequence[TableEntry], scratch: Path) -> None:
        """`own` are the inputs' labels or transcripts, and count only if no files are given."""
        if self._request.alignments:
            for file in (file for path in self._paths for file in find_table_files(path)):
                self._store(read_alignments(file, self._problems, self._request.allow_pipes, scratch))
            return
        read = read_labels if self._are_labels else read_table
        entries: Iterable[TableEntry] = (entry for file in plain_files(self._paths) for entry in read(file))
        if not self._paths:
            # A repeated key is the input's fault, and its first use is kept.
            entries = {entry.key: entry for entry in reversed(own)}.values()
        if self._are_labels:
            entries = list(entries)
            spellings = common_spellings(entry.value for entry in entries)
            entries = (entry._replace(value=spellings[entry.value]) for entry in entries)
        self._store(self._encoded(entries))

    def _store(self, entries: Iterable[KeyedIds]) -> None:
        for key, where, ids in entries:
            is_repeated = key in self._places
            self._places[key] = None
            for meant in set(keys_meant_by(key)) - {key}:
                self._spelled.setdefault(meant, []).append(key)
            if ids is not None:
                with self._problems.noting(key, where):
                    self._check(ids, is_repeated)
                    self._places[key] = (self._spool.tell(), len(ids))
                    self._spool.write(ids.tobytes())

    def has(self, key: str) -> bool:
        """Return False if the key's entry is already among the problems. A missing key is a BadUtterance."""
        if key not in self._places and (spelled := set(self._spelled.get(key, ())) & self._places.keys()):
            if len(spelled) > 1:
                raise BadUtterance(f"it may be {' or '.join(map(repr, sorted(spelled)[:2]))} of {self._name}")
            self._places[key] = self._places.pop(spelled.pop())
        if key not in self._places:
            raise BadUtterance(f"it is not in {self._name}" if self._paths else self._lack)
        return self._places[key] is not None

    def check_length(self, key: str, frames: int) -> None:
        place, step = self._places[key], self._request.subsampled or 1
        if self._request.alignments and place and place[1] not in (frames, fewer := -(-frames // step)):
            subsampled = f" ({fewer:,} subsampled)" if step > 1 else ""
            raise BadUtterance(f"{frames:,} frames{subsampled}, but its alignment has {place[1]:,}")

    def note_unmatched(self, keys: set[str]) -> None:
        for key, place in self._places.items():
            if place and key not in keys:
                self._problems.add(key, self._name, "it is not among the inputs")
                self._places[key] = None

    def write(self, writer: CorpusWriter, keys: Sequence[str]) -> str:
        """Write these keys' targets and describe them. Unless listed, the vocabulary is what they use."""
        vocabulary, final_ids = None, None
        if self._request.classes:
            vocabulary = list(map(str, range(self._request.classes)))
        elif self._listed:
            vocabulary = list(self._listed)
            self._report_unlisted(sum(len(self._ids(key)) for key in keys))
        elif not self._request.alignments:
            used = np.zeros(len(self._symbols), bool)
            for key in keys:
                used[self._ids(key)] = True
            vocabulary = sorted(symbol for symbol, index in self._symbols.items() if used[index])
            if not vocabulary:
                raise InputError(f"{self._name} has keys, but no words; write lines of 'key words...'")
            final_ids = np.zeros(len(used), np.int32)
            final_ids[[self._symbols[symbol] for symbol in vocabulary]] = range(len(vocabulary))
        stream = writer.add_stream(TARGETS, np.int32, vocabulary=vocabulary, frontend=self._units.frontend)
        for ids in map(self._ids, keys):
            stream.append_buffered([ids if final_ids is None else final_ids[ids]])
        kind = "labels" if self._are_labels else "transcripts"
        kind = "alignments" if self._request.alignments else kind
        return f"{kind} of {len(vocabulary):,} symbols" if vocabulary else kind

    def _report_unlisted(self, total: int) -> None:
        if not (count := self._unlisted.total()):
            return
        commonest = ", ".join(f"{symbol} ({times:,})" for symbol, times in self._unlisted.most_common(5))
        source = self._request.vocab or self._request.sentencepiece
        if 2 * count > total:
            listed = "none" if count >= total else f"only {1 - count / total:.0%}"
            raise InputError(
                f"{source} lists {listed} of the symbols of {self._name}: it lacks {commonest}; "
                f"check {option('units')}, and the letters' case"
            )
        log.warning(
            "%s of %s symbols are not in %s, and became %s: %s",
            f"{count:,}",
            f"{total:,}",
            source,
            self._unknown,
            commonest,
        )

    def _ids(self, key: str) -> NDArray[np.int32]:
        place = self._places[key]
        assert place
        self._spool.seek(place[0])
        return np.frombuffer(self._spool.read(4 * place[1]), np.int32)

    def _check(self, ids: NDArray[np.int32], repeated: bool) -> None:
        if repeated:
            raise BadUtterance("the key is repeated")
        if self._are_labels and len(ids) != 1:
            raise BadUtterance(
                f"{len(ids)} labels; write lines of 'key label' with _ between a label's words, "
                f"or prepare it with {option('transcripts')}"
            )
        if (lowest := ids.min(initial=0)) < -1:
            raise BadUtterance(f"class {lowest} is negative")
        if self._request.classes and (highest := ids.max(initial=0)) >= self._request.classes:
            raise BadUtterance(
                f"class {highest} is beyond the {self._request.classes} classes, which count from 0"
            )

    def _encoded(self, entries: Iterable[TableEntry]) -> Iterator[KeyedIds]:
        for entry in entries:
            ids = None
            with self._problems.noting(entry.key, entry.where):
                symbols = self._units.encode(entry.words(), self._tags)
                ids = np.array(list(map(self._symbol_id, symbols)), np.int32)
            yield entry.key, entry.where, ids

    def _symbol_id(self, symbol: str) -> int:
        if not self._listed or symbol in self._symbols:
            return self._symbols.setdefault(symbol, len(self._symbols))
        if not self._unknown:
            raise BadUtterance(f"{symbol!r} is not in {self._request.vocab}, which has no <unk>")
        self._unlisted[symbol] += 1
        return self._symbols[self._unknown]


def _chosen_units(request: SpeechRequest) -> tuple[Units, list[str]]:
    """Return a new corpus's units, and its symbols if a list or a SentencePiece model fixes their ids."""
    vocab, model = as_path(request.vocab), as_path(request.sentencepiece)
    listed = read_recognizer_symbols(vocab) if vocab else None
    settings = UnitSettings(type="sentencepiece" if model else request.units or "words", model=model)
    units = settings.for_list(listed, vocab).learn([], [])
    return units, listed or units.inventory() or []


def _trained_units(trained: StreamSpec) -> Units:
    """Return the units of a model's references. Symbols that it lacks are kept, and count as errors."""
    if trained.transcript_units.kind == "chars" and SPACE not in trained.symbols:  # it can never write one
        return Units.of(UNSPACED)
    return trained.transcript_units


def _without_blank(listed: Sequence[str], source: Name | None) -> list[str]:
    """A CTC output's column 0 is the blank, so a list that starts with its own keeps its ids as columns."""
    spellings = [symbol.lower() for symbol in listed]
    blanks = [spellings.index(blank) for blank in BLANKS if blank in spellings]
    if not blanks:
        log.warning("%s lists no blank, so a model's column 0 is the blank, and id N is column N+1", source)
        return list(listed)
    blank = blanks[0]
    if len(listed) == 1:
        raise InputError(f"{source} lists only the blank; give all the symbols, one a line")
    if blank:
        log.warning(
            "%s has %s at id %d, but a model's column 0 is the blank; a lower id N is column N+1",
            source,
            listed[blank],
            blank,
        )
    return [*listed[:blank], *listed[blank + 1 :]]


def find_table_files(path: Path) -> list[Path]:
    """The path itself or, if there is no such file, those that match it as a pattern: `ali.*.gz`."""
    location = split_specifier(path)[1]
    if location and Path(location).is_dir():
        raise InputError(f"{location} is a folder; give its files as a pattern in quotes: '{location}/*.txt'")
    if location == STDIN or is_command(location) or Path(location).exists():
        return [path]
    prefix = str(path).rpartition(location)[0]
    if matches := sorted(glob.glob(location)):  # noqa: PTH207 (the pattern may be absolute)
        return [Path(prefix + match) for match in matches]
    raise InputError(f"{location} does not exist; check the path")


def plain_files(paths: Sequence[Path]) -> Iterator[Path]:
    return (Path(split_specifier(file)[1]) for path in paths for file in find_table_files(path))


def keys_meant_by(given: str) -> Iterator[str]:
    """Yield the likeliest key first. A table may give a file's suffix and folders, which its key lacks."""
    yield given
    if given.lower().endswith(AUDIO_SUFFIXES):
        parts = given.replace("\\", "/").split("/")[-_MOST_FOLDERS:]
        for first in range(len(parts)):
            yield (name := "/".join(parts[first:]))
            yield name.rpartition(".")[0]


def match_keys(given: Iterable[str], keys: Collection[str], name: str) -> dict[str, str]:
    """Which of the audio's `keys` each key of the table `name` means, for those that mean one."""
    spellings, matches, folders = list(given), {}, dict[str, str]()
    for spelling in spellings:
        if key := next((each for each in keys_meant_by(spelling) if each in keys), None):
            matches[spelling] = key
            if re.search(r"[/\\]", spelling) and folders.setdefault(key, spelling) != spelling:
                raise InputError(
                    f"{name}: {folders[key]!r:.80} and {spelling!r:.80} could both be the recording {key!r}; "
                    "give both recordings, or remove one's lines"
                )
    if keys and not matches:
        raise InputError(
            f"{name} has keys like {spellings[0]!r:.80}, but the audio has only others, like "
            f"{min(keys)!r:.80}; a recording's key is its name less the suffix, "
            "and so is that of a file of regions without keys"
        )
    return matches


def read_alignments(path: Path, problems: Problems, allow_pipes: bool, scratch: Path) -> Iterator[KeyedIds]:
    kind, location = split_specifier(path)
    if is_hdf5(path):
        yield from ((key, location, ids) for key, ids in returnn_alignments(path))
    elif kind == "scp":
        for entry in read_script(location, allow_pipes):
            ids = None
            with problems.noting(entry.key, entry.where):
                ids = read_entry(entry, read_integers, allow_pipes, scratch)
            yield entry.key, entry.where, ids
    else:
        with open_input(location, allow_pipes, scratch) as archive:
            yield from read_archive(archive, display_name(Path(location)), read_integers, problems)
