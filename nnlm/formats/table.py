"""Reading one table, a block of rows at a time. docs/reference/tables.md says which forms are understood.

The csv module splits the cells. The rest is what pandas' and DuckDB's readers must be told file by file,
or do not offer: where the header is, which rows are units, repeats or totals, and how numbers are spelled.
"""

import csv
import itertools
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, option, suggest
from nnlm.formats.table_layout import (
    COMMENT,
    Dialect,
    find_layout,
    is_missing,
    is_number,
    plain,
    possible_decimals,
    read_numbers,
    split_lines,
    trimmed,
)
from nnlm.formats.text import display_name, each_line

HEAD_LINES = 200  # in which the header must be
BLOCK_CELLS = 1 << 16
UNIT_ROWS = 2  # at most, below the header
MOST_PADDING = 1 << 24  # cells that rows may leave out, beyond 100 for each that they have
FOOTER_ROWS = 5  # the last ones, which are searched for totals

_POSITIONS = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_TOTAL = re.compile(r"(grand |sub)?(totals?( .*)?|sum|summe|gesamt|average|mean):?")

_FAILED = re.compile(
    r"#.+|[-+]?inf(inity)?|null|none|err(or)?"
)  # what stands where a reading or formula failed

_Row = tuple[int, list[str]]  # a line number, and cells

log = logging.getLogger("nnlm")


class Block(NamedTuple):
    lines: Sequence[int]  # each row's line number
    columns: list[tuple[str, ...]]


class _Repeats:
    """Titles, the header and units, which come again in files that were joined."""

    def __init__(self, rows: Iterable[list[str]]) -> None:
        self._rows: set[tuple[str, ...]] = set()
        self._first_cells: set[str] = set()  # to dismiss most rows quickly
        for cells in rows:
            self.add(cells)

    def add(self, cells: list[str]) -> None:
        self._rows.add(tuple(map(plain, trimmed(cells))))
        self._first_cells.add(plain(cells[0]))

    def __contains__(self, cells: list[str]) -> bool:
        return plain(cells[0]) in self._first_cells and tuple(map(plain, trimmed(cells))) in self._rows


class Table:
    """A file of rows and columns, which can be read once."""

    def __init__(self, path: Path, dialect: Dialect, wanted: Sequence[str]) -> None:
        """`wanted` has the names, positions and ranges that the user gave."""
        self.name = display_name(path)
        lines = (f"{line}\n" for line in each_line(path))
        head = list(itertools.islice(lines, HEAD_LINES))
        names = [item for item in wanted if _positions(item) is None]
        last_position = max((span[1] for span in map(_positions, wanted) if span), default=0)
        self._layout = find_layout(head, dialect, names, last_position, self.name)
        self._body = itertools.chain(head[self._layout.preamble_lines :], lines)
        self._decimal = dialect.decimal
        self.header = self._layout.header
        self.width = self._layout.width
        if not self.width:
            raise self._empty()

    def find(self, item: str) -> list[int]:
        """The columns that a name, position or range stands for."""
        span = _positions(item)
        if span and 1 <= span[0] <= span[1] <= self.width:
            return list(range(span[0] - 1, span[1]))
        found = [column for column, name in enumerate(self.header or ()) if plain(name) == plain(item)]
        if len(found) == 1:
            return found
        if found:
            cause = f"columns {found[0] + 1} and {found[1] + 1} are both called '{item}'; give the number"
        elif span:
            cause = (
                f"there is no column {item}; count upwards from 1 to {self.width}, "
                f"or give {option('separator')}"
            )
        elif not self.header:
            cause = f"there is no header to find '{item}' in; give column numbers, or {option('separator')}"
        else:
            cause = f"there is no column '{item}'; {suggest(item, filter(None, map(plain, self.header)))}"
        raise InputError(f"{self.name}: {cause}")

    def error(self, line: int, column: int | None, cause: str) -> InputError:
        where = f"{self.name}, line {line}"
        if column is not None:
            name = self.header[column] if self.header else ""
            where += f", column '{name}'" if name else f", column {column + 1}"
        return InputError(f"{where}: {cause}")

    def blocks(self, numeric: Sequence[int], label: int | None) -> Iterator[Block]:
        """The rows of data. Units are known by the `numeric` columns; a `label` may be any word."""
        rows = self._rows(numeric)
        block_rows = BLOCK_CELLS // self.width
        last: deque[_Row] = deque(maxlen=FOOTER_ROWS + 1)  # each is compared with the one above
        while batch := list(itertools.islice(rows, max(1, block_rows))):
            last.extend(batch)
            if len(batch) < block_rows:  # at the end, but before a total's other cells cause vaguer errors
                self._refuse_totals(last, label)
            lines, cells = zip(*batch, strict=True)
            yield Block(lines, list(zip(*cells, strict=True)))
        if not last:
            raise self._empty()
        self._refuse_totals(last, label)

    def numbers(self, block: Block, columns: Sequence[int]) -> NDArray[np.float64]:
        """[rows, columns], with NaN for empty cells."""
        self._decimal = self._decimal or self._find_decimal(block, columns)
        values = np.empty((len(block.lines), len(columns)))
        for index, column in enumerate(columns):
            values[:, index] = read_numbers(block.columns[column], self._decimal or ".")
        bad = np.argwhere(np.isinf(values))
        if len(bad):
            row, index = bad[0]
            cell = block.columns[columns[index]][row].strip()
            if is_number(cell):
                cause = (
                    f"does not have the decimal mark '{self._decimal}'; "
                    f"use one mark in a file, or give {option('decimal')}"
                )
            else:
                cause = (
                    "is not a finite number; correct it, delete the row if it is a footer, "
                    "or leave the column out"
                )
            raise self.error(block.lines[row], columns[index], f"{cell!r:.60} {cause}")
        return values

    def _find_decimal(self, block: Block, columns: Sequence[int]) -> str | None:
        """The mark of the first number that can be read in only one way; None while all are whole."""
        doubt = None
        found = None
        for column in columns:
            for line, cell in zip(block.lines, block.columns[column], strict=True):
                marks = possible_decimals(cell)
                if len(marks) == 1:
                    return marks
                if marks and self._layout.separator == "," and "." in cell:
                    found = "."  # where points group thousands, commas do not separate cells
                elif marks and not doubt:
                    doubt = self.error(
                        line,
                        column,
                        f"{cell.strip()!r} may have decimals or thousands; "
                        f"name the decimal mark, with {option('decimal', '.')} or {option('decimal', ',')}",
                    )
        if doubt:
            raise doubt
        return found

    def _rows(self, numeric: Sequence[int]) -> Iterator[_Row]:
        """Each row of data, at the table's width."""
        repeats = _Repeats(self._layout.preamble)
        units_left = UNIT_ROWS if self.header else 0
        first_blank_line, padding = None, 0
        for line, cells in self._split_body():
            is_quoted_gap = self.width == 1 and cells == [""]
            if not any(map(str.strip, cells)) and not is_quoted_gap:
                first_blank_line = first_blank_line or line
                continue
            if cells in repeats:
                first_blank_line = None
                continue
            if (padding := padding + self.width - 101 * len(cells)) > MOST_PADDING:
                cause = f"the rows so far lack nearly all {self.width:,} columns; check the header"
                raise self.error(line, None, cause)
            if len(cells) != self.width:
                cells = self._fitted(cells, line)
            if units_left and _holds_units(cells, numeric):
                log.warning("%s, line %d: skipped as units: %.60s", self.name, line, " ".join(cells))
                repeats.add(cells)
                units_left -= 1
                continue
            if first_blank_line and self.width == 1:
                cause = "in a single column, a blank line may be a missing value; write NA or delete it"
                raise self.error(first_blank_line, None, cause)
            units_left = 0
            yield line, cells

    def _split_body(self) -> Iterator[_Row]:
        """Line numbers and cells below the header, without comments."""
        # A comment's text goes, as it may hold a quote. Its line stays until it has been counted.
        body = (COMMENT if text.startswith(COMMENT) else text for text in self._body)
        line = start = self._layout.preamble_lines
        try:
            for count, cells in split_lines(body, self._layout.separator, strict=True):
                line = start + count
                if len(cells) != 1 or cells[0].strip() != COMMENT.strip():
                    yield line, cells
        except csv.Error as error:
            cause = f"a quote is misplaced or not closed ({error}); fix it"
            raise self.error(line + 1, None, cause) from None

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        """Empty cells at the end may be left out or added, but spaces can't show which one is empty."""
        if len(cells) < self.width:
            if self._layout.separator != " ":
                return cells + [""] * (self.width - len(cells))
            advice = "write NA for a missing value"
        else:
            if not trimmed(cells[self.width :]):
                return cells[: self.width]
            advice = "quote cells that hold the separator"
        cause = (
            f"{len(trimmed(cells))} cells, but the table has {self.width} columns; {advice}, "
            f"or give {option('separator')} if it is not {self._layout.separator!r}"
        )
        raise self.error(line, None, cause)

    def _refuse_totals(self, last: Iterable[_Row], label: int | None) -> None:
        """A total would pass for data when its caption is in a column that holds no numbers."""
        for (_, above), (line, cells) in itertools.pairwise(last):
            column = next((column for column, cell in enumerate(cells) if cell.strip()), 0)
            caption = plain(cells[column])
            if column != label and _TOTAL.fullmatch(caption) and caption != plain(above[column]):
                raise self.error(line, None, f"{cells[column]!r} starts a summary, not data; delete the row")

    def _empty(self) -> InputError:
        return InputError(f"{self.name} has no rows of data; give a table with one frame a row")


def _positions(item: str) -> tuple[int, int] | None:
    """The first and last position in `3` or `2-5`; None for a name."""
    match = _POSITIONS.fullmatch(item)
    return (int(match[1]), int(match[2] or match[1])) if match else None


def _holds_units(cells: Sequence[str], numeric: Sequence[int]) -> bool:
    """Words where numbers belong, but no number anywhere and no failed value such as #DIV/0! or inf."""
    words = [plain(cells[column]) for column in numeric if not is_missing(cells[column])]
    return bool(words) and not any(map(is_number, cells)) and not any(map(_FAILED.fullmatch, words))
