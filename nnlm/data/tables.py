"""Tables to corpus: columns become streams, and rows frames. Each file is read once, so it may be a pipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES, MASKS, TARGETS, TOKENS, WEIGHTS
from nnlm.data.corpus.writer import CorpusWriter, StreamWriter
from nnlm.data.text.prepare import check_paths
from nnlm.errors import InputError, option, suggest
from nnlm.files import uncompressed
from nnlm.formats.table import Block, Dialect, Table, is_missing
from nnlm.formats.text import STDIN, plain
from nnlm.report import Report
from nnlm.requests.base import as_paths, takes
from nnlm.requests.preparing import PrepareTableRequest

_RESERVED = (*MASKS, TOKENS, "oov", "keys")


@dataclass(frozen=True)
class TableCorpusReport(Report):
    output: Path
    sequences: int
    frames: int
    streams: dict[str, str]  # a few words on each

    def summary(self) -> str:
        streams = "; ".join(f"{name}: {content}" for name, content in self.streams.items())
        noun = "sequence" if self.sequences == 1 else "sequences"
        return f"{self.output}: {self.sequences:,} {noun}, {self.frames:,} frames; {streams}"


@takes(PrepareTableRequest)
def prepare_table(request: PrepareTableRequest) -> TableCorpusReport:
    """Build a corpus from CSV or TSV tables. Columns are given by name, or by their number from 1."""
    inputs, output = as_paths(request.inputs), Path(request.output)
    check_paths(inputs, output)
    for name in request.stream_columns():
        if name in _RESERVED or not name.replace("-", "_").isidentifier():
            raise InputError(
                f"a stream can't be called '{name}'; use letters, digits and _, "
                f"and none of: {', '.join(_RESERVED)}"
            )
    with CorpusWriter(output) as writer:
        importer = _TableImporter(writer, request)
        for path, key in zip(inputs, _file_keys(inputs), strict=True):
            importer.add(path, key)
        return importer.finish()


class _TableImporter:
    """It adds tables to a corpus, one after another.

    Which classes and masks there are is known only at the end, so their ids wait in the spool.
    """

    def __init__(self, writer: CorpusWriter, request: PrepareTableRequest) -> None:
        self._writer, self._spool, self._request = writer, writer.new_spool(), request
        self._chosen = request.stream_columns()  # header names, positions from 1, or ranges such as 2-5
        self._sequence, self._split = (
            "" if each is None else str(each) for each in (request.sequence, request.split)
        )
        self._named = list(filter(None, chain(*self._chosen.values(), [self._sequence, self._split])))
        self._streams: dict[str, StreamWriter] = {}
        self._names: dict[str, list[str]] = {}  # of each stream's columns in the first file
        self._contents: dict[str, str] = {}  # for the summary
        self._classes: dict[str, int] = {}
        self._mask_frames = np.zeros(len(MASKS), np.int64)
        self._keys: set[str] = set()
        self._key: str | None = None  # of the sequence being read
        self._frames = self._sequences = self._blocks = 0

    def add(self, path: Path, file_key: str) -> None:
        table = Table(path, Dialect(self._request.separator_character, self._request.decimal), self._named)
        streams = self._choose_columns(table)
        label = _one_column(table, streams.pop(TARGETS), "labels") if self._request.labels else None
        sequence = _one_column(table, table.find(self._sequence), "sequence") if self._sequence else None
        split = _one_column(table, table.find(self._split), "split") if self._split else None
        self._open_streams(table, streams)
        numeric = [column for columns in streams.values() for column in columns]
        for index, block in enumerate(table.blocks(numeric, label)):
            values = table.numbers(block, numeric)
            if sequence is None:
                starts = {0: file_key} if index == 0 else {}
            else:
                starts = self._sequence_starts(table, block, sequence)
            # A sequence ends where the next starts. None ends at the corpus's first frame.
            ends = np.array([row for row in starts if self._frames + row > 0], np.int64)
            self._writer.append_keys(list(starts.values()))
            first = 0
            for name, columns in streams.items():
                frames = values[:, first : first + len(columns)]
                first += len(columns)
                if name in (FEATURES, WEIGHTS):
                    _refuse_gaps(table, block, name, columns, frames)
                self._streams[name].append(frames, ends)
            labels = np.empty(0, np.int32) if label is None else self._class_ids(block.columns[label])
            masks = np.empty(0, np.int8) if split is None else _mask_ids(table, block, split)
            for array in (ends, labels, masks):
                np.save(self._spool, array)
            self._mask_frames += np.bincount(masks[masks >= 0], minlength=len(MASKS))
            self._frames += len(block.lines)
            self._sequences += len(starts)
            self._blocks += 1

    def finish(self) -> TableCorpusReport:
        if self._request.labels:
            if not self._classes:
                raise InputError(f"the column of {option('targets')} has no class names; give another")
            self._streams[TARGETS] = self._writer.add_stream(TARGETS, np.int32, None, list(self._classes))
            self._contents[TARGETS] = f"{len(self._classes):,} classes"
        masks = {index: MASKS[index] for index in np.flatnonzero(self._mask_frames)}
        if self._split and not masks:
            raise InputError(f"the column of {option('split')} is empty; fill it with: {', '.join(MASKS)}")
        for index, name in masks.items():
            self._streams[name] = self._writer.add_stream(name, np.uint8)
            self._contents[name] = f"{self._mask_frames[index]:,} frames"
        self._spool.seek(0)
        for _ in range(self._blocks):
            ends, labels, mask_ids = (np.load(self._spool) for _ in range(3))
            if self._request.labels:
                self._streams[TARGETS].append(labels, ends)
            for index, name in masks.items():
                self._streams[name].append((mask_ids == index).view(np.uint8), ends)
        for stream in self._streams.values():
            stream.append(np.empty(0))  # ends the last sequence
        return TableCorpusReport(self._writer.path, self._sequences, self._frames, self._contents)

    def _choose_columns(self, table: Table) -> dict[str, list[int]]:
        """Unless `features` is given, the columns that the request does not name become that stream."""
        streams = {
            name: [column for item in items for column in table.find(item)]
            for name, items in self._chosen.items()
        }
        if FEATURES not in streams:
            named = {column for item in self._named for column in table.find(item)}
            rest = [column for column in range(table.width) if column not in named]
            if table.header:  # a column without a name is usually the row number that pandas or R wrote
                rest = [column for column in rest if table.header[column]]
            streams = {FEATURES: self._in_first_order(table, rest), **streams}
        if not any(streams.values()):
            raise InputError(
                f"{table.name}: no column is left to store; give {option('features')} or {option('targets')}"
            )
        return streams

    def _in_first_order(self, table: Table, columns: list[int]) -> list[int]:
        """Columns that nobody listed must be the same in each file, but may come in another order."""
        first = list(map(plain, self._names.get(FEATURES, [])))
        names = list(map(plain, _column_names(table, columns)))
        if not self._names or names == first:
            return columns
        if sorted(names) != sorted(first) or len(set(names)) < len(names):
            raise InputError(
                f"{table.name}: its features would be {_listing(names)}, but the first file's are "
                f"{_listing(first)}; choose them with {option('features')}"
            )
        by_name = dict(zip(names, columns, strict=True))
        return [by_name[name] for name in first]

    def _open_streams(self, table: Table, streams: dict[str, list[int]]) -> None:
        for name, columns in list(streams.items()):
            names = self._names.setdefault(name, _column_names(table, columns))
            if not columns:
                del streams[name]
            elif name not in self._streams:
                self._streams[name] = self._writer.add_stream(
                    name, np.float64, len(names), columns=names if table.header else None
                )
                self._contents[name] = _listing(names)

    def _sequence_starts(self, table: Table, block: Block, column: int) -> dict[int, str]:
        """The keys of the sequences that start in the block, by row."""
        starts = {}
        for row, key in enumerate(map(str.strip, block.columns[column])):
            if key == self._key:
                continue
            if not key:
                cause = "the cell is empty; name the sequence in every row"
                raise table.error(block.lines[row], column, cause)
            if key in self._keys:
                cause = f"sequence '{key}' comes back; sort the rows by this column, or give it another name"
                raise table.error(block.lines[row], column, cause)
            self._keys.add(key)
            self._key = starts[row] = key
        return starts

    def _class_ids(self, cells: Sequence[str]) -> NDArray[np.int32]:
        ids = {
            cell: -1 if is_missing(cell) else self._classes.setdefault(cell.strip(), len(self._classes))
            for cell in dict.fromkeys(cells)
        }
        return np.array([ids[cell] for cell in cells], np.int32)


def _mask_ids(table: Table, block: Block, column: int) -> NDArray[np.int8]:
    cells = block.columns[column]
    ids = {}
    for cell in dict.fromkeys(cells):
        if plain(cell) not in MASKS and not is_missing(cell):
            cause = f"{cell!r:.60} is not a split; {suggest(cell, MASKS)}"
            raise table.error(block.lines[cells.index(cell)], column, cause)
        ids[cell] = -1 if is_missing(cell) else MASKS.index(plain(cell))
    return np.array([ids[cell] for cell in cells], np.int8)


def _refuse_gaps(
    table: Table, block: Block, stream: str, columns: Sequence[int], frames: NDArray[np.float64]
) -> None:
    gaps = np.argwhere(np.isnan(frames))
    if len(gaps):
        row, index = gaps[0]
        cause = f"no value, but {stream} need one in every row; fill it, or leave out the row or the column"
        raise table.error(block.lines[row], columns[index], cause)


def _one_column(table: Table, columns: Sequence[int], field: str) -> int:
    if len(columns) != 1:
        raise InputError(f"{table.name}: {option(field)} reads one column, not {len(columns)}; name only one")
    return columns[0]


def _column_names(table: Table, columns: Sequence[int]) -> list[str]:
    return [(table.header[column] if table.header else "") or str(column + 1) for column in columns]


def _listing(names: Sequence[str]) -> str:
    return f"{len(names):,} columns" if len(names) > 12 else ", ".join(names) or "none"


def _file_keys(inputs: Sequence[Path]) -> list[str]:
    """The files' stems or, if those do not tell them apart, their paths."""
    stems = ["stdin" if str(path) == STDIN else uncompressed(path).stem for path in inputs]
    keys = stems if len(set(stems)) == len(stems) else map(str, inputs)
    return [key.encode(errors="replace").decode() for key in keys]  # a path need not be UTF-8
