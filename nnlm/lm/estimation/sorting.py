"""Tables of word ids that are too large for memory: a stack of blocks on disk, and a stable sort."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind

Rows: TypeAlias = NDArray[np.int32]

_ID_BYTES = 4
_ROWS_A_WORD = 4  # the least that a thread gets, so that its counts of words are smaller than its rows


def _read_into(rows: Rows, file: IO[bytes], position: int) -> None:
    file.seek(position)
    if rows.size and file.readinto(rows.data) != rows.nbytes:  # type: ignore[attr-defined]
        raise OSError("a temporary file was cut short")


@final
class Stack:
    """Blocks in a file. They come back last first, and the file shrinks as they do."""

    def __init__(self, path: Path) -> None:
        self._path, self._shapes = path, list[tuple[int, ...]]()

    def push(self, block: Rows) -> None:
        with self._path.open("ab") as file:
            file.write(block.ravel().data)
        self._shapes.append(block.shape)

    def pop_all(self) -> Iterator[Rows]:
        while self._shapes:
            block = np.empty(self._shapes.pop(), np.int32)
            with self._path.open("r+b") as file:
                start = file.seek(0, os.SEEK_END) - block.nbytes
                _read_into(block, file, start)
                file.truncate(start)
            yield block


def _count_words(part: tuple[int, int], rows: Rows, column: int, counts: Any) -> None:
    for at in range(len(rows) * part[0] // part[1], len(rows) * (part[0] + 1) // part[1]):
        counts[part[0], rows[at, column]] += 1


def _place_rows(part: tuple[int, int], rows: Rows, column: int, places: Any, out: Rows) -> None:
    for at in range(len(rows) * part[0] // part[1], len(rows) * (part[0] + 1) // part[1]):
        place = places[part[0], rows[at, column]]
        places[part[0], rows[at, column]] = place + 1
        for each in range(rows.shape[1]):
            out[place, each] = rows[at, each]


@final
class _Run:
    """Sorted rows in a file, of which the first few wait in `head`."""

    def __init__(self, file: IO[bytes], rows: Rows) -> None:
        self._file, self._position = file, file.tell()
        self.unread, self.head = len(rows), rows[:0]
        file.write(rows.data)

    def refill(self, buffer: Rows) -> None:
        held, fresh = len(self.head), min(self.unread, len(buffer) - len(self.head))
        if fresh:
            buffer[:held] = self.head
            self.head = buffer[: held + fresh]
            _read_into(self.head[held:], self._file, self._position)
            self._position += self.head[held:].nbytes
            self.unread -= fresh

    def take(self, count: int) -> Rows:
        taken, self.head = self.head[:count], self.head[count:]
        return taken


@final
@dataclass(frozen=True)
class Sorter:
    words: int  # ids are below this
    memory: int  # bytes
    folder: Path
    pool: Executor
    threads: int

    def sorted(self, blocks: Iterable[Rows], width: int, keys: int) -> Iterator[Rows]:
        """Sort by the first `keys` columns. Ties keep their order, so memory and threads change nothing.

        Each block that is yielded is overwritten by the next. Only one sort may be under way.
        """
        rows = np.empty((max(1, self.memory // (2 * width * _ID_BYTES)), width), np.int32)
        spare, held, runs = np.empty_like(rows), 0, list[_Run]()
        path = self.folder / "runs"  # it outlasts a failure, so that a full folder is known as the cause
        with path.open("w+b") as file:
            for block in blocks:
                while len(block):
                    if held == len(rows):
                        runs.append(_Run(file, self._sort(rows, spare, keys)))
                        held = 0
                    taken = min(len(block), len(rows) - held)
                    rows[held : held + taken], block = block[:taken], block[taken:]
                    held += taken
            last = self._sort(rows[:held], spare, keys)
            yield from self._merged([*runs, _Run(file, last)], rows, spare, keys) if runs else [last]
        path.unlink()

    def _sort(self, rows: Rows, spare: Rows, keys: int) -> Rows:
        """A counting sort for each key, from the last to the first. The result lies in either array."""
        parts = max(1, min(self.threads, len(rows) // (_ROWS_A_WORD * self.words)))
        spare = spare[: len(rows)]
        for column in reversed(range(keys)):
            counts = np.zeros((parts, self.words), np.int64)
            self._in_parts(_count_words.__name__, parts, rows, column, counts)
            totals = counts.sum(axis=0)
            places = (totals.cumsum() - totals) + (counts.cumsum(axis=0) - counts)
            self._in_parts(_place_rows.__name__, parts, rows, column, places, spare)
            rows, spare = spare, rows
        return rows

    def _in_parts(self, kernel: str, parts: int, *arguments: object) -> None:
        list(self.pool.map(bind(__name__, kernel, *arguments, parts=parts), range(parts)))

    def _merged(self, runs: list[_Run], rows: Rows, spare: Rows, keys: int) -> Iterator[Rows]:
        """Each round sorts the rows that nothing unread can precede. Of ties, an earlier run's come first."""

        def key(row: Rows) -> list[int]:
            return list(row[:keys].tolist())

        share = len(rows) // 2 // len(runs)
        if not share:  # there are too many runs for even a row of each
            share, rows = 1, np.empty((2 * len(runs), rows.shape[1]), np.int32)
            spare = np.empty_like(rows)
        buffers, batch = np.split(rows[: share * len(runs)], len(runs)), rows[share * len(runs) :]
        while any(run.unread or len(run.head) for run in runs):
            for run, buffer in zip(runs, buffers, strict=True):
                run.refill(buffer)
            ends = [(key(run.head[-1]), index) for index, run in enumerate(runs) if run.unread]
            bound, owner = min(ends, default=([self.words], len(runs)))
            safe = [
                run.take((bisect_right if index <= owner else bisect_left)(run.head, bound, key=key))
                for index, run in enumerate(runs)
            ]
            yield self._sort(np.concatenate(safe, out=batch[: sum(map(len, safe))]), spare, keys)
