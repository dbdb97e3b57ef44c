"""Reading one table, a block of rows at a time. docs/reference/tables.md says which forms are understood.

The csv module splits the cells. The rest is what pandas' and DuckDB's readers must be told file by file,
or do not offer: where the header is, which rows are units, repeats or totals, and how numbers are spelled.
csv.Sniffer is of no use here: a title, a row of units or a decimal comma misleads it.
"""

import csv
import itertools
import logging
import math
import re
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, option, suggest
from nnlm.formats.text import display_name, each_line, plain, trimmed

log = logging.getLogger("nnlm")

HEAD_LINES = 200  # in which the header must be
BLOCK_CELLS = 1 << 16
UNIT_ROWS = 2  # at most, below the header
MOST_PADDING = 1 << 24  # cells that rows may leave out, beyond 100 for each that they have
FOOTER_ROWS = 5  # the last ones, which are searched for totals

_POSITIONS = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_TOTAL = re.compile(r"(grand |sub)?(totals?( .*)?|sum|summe|gesamt|average|mean):?")
# What stands where a reading or formula failed.
_FAILED = re.compile(r"#.+|[-+]?inf(inity)?|null|none|err(or)?")

_Row = tuple[int, list[str]]  # a line number, and cells

MISSING = frozenset(["", "na", "nan", "n/a", "#n/a"])
NOT_A_NUMBER = math.inf  # no cell may be infinite, so this can stand for a bad one

SEPARATORS = "\t;|, "  # those that are least often part of a cell come first
COMMENT = "# "
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


class Dialect(NamedTuple):
    """What the user has said about the files. The rest is found from each."""

    separator: str | None = None
    decimal: str | None = None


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
        self._decimal = dialect.decimal
        self._separator, rows, header = _find_separator(head, dialect, wanted, self.name)
        self.header = header.cells if header else None
        if header:
            self._start, self.width = header.last_line, len(header.cells)
        else:
            data = [row for row in rows if _is_data(row, head)] or rows
            if not data:
                raise self._empty()
            if _numbers_columns(data):
                cause = (
                    "0, 1, ... may be data or the column numbers that pandas writes; "
                    "delete the row if it is no data, and otherwise put a header above it"
                )
                raise self.error(data[0].last_line, None, cause)
            self._start, self.width = data[0].last_line - 1, max(len(row.cells) for row in data)
        self._repeats = _Repeats(row.cells for row in rows if row.last_line <= self._start)
        self._body = itertools.chain(head[self._start :], lines)

    def find(self, item: str) -> list[int]:
        """Return the columns that a name, position or range stands for."""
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
        """Yield the rows of data. Units are known by the `numeric` columns; a `label` may be any word."""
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
        """Return an array of [rows, columns], with NaN for empty cells."""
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
        """Return the mark of the first number that can be read in only one way; None while all are whole."""
        doubt = None
        found = None
        for column in columns:
            for line, cell in zip(block.lines, block.columns[column], strict=True):
                marks = possible_decimals(cell)
                if len(marks) == 1:
                    return marks
                if marks and self._separator == "," and "." in cell:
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
        """Yield each row of data, at the table's width."""
        units_left = UNIT_ROWS if self.header else 0
        first_blank_line, padding = None, 0
        for line, cells in self._split_body():
            is_quoted_gap = self.width == 1 and cells == [""]
            if not any(map(str.strip, cells)) and not is_quoted_gap:
                first_blank_line = first_blank_line or line
                continue
            if cells in self._repeats:
                first_blank_line = None
                continue
            if (padding := padding + self.width - 101 * len(cells)) > MOST_PADDING:
                cause = f"the rows so far lack nearly all {self.width:,} columns; check the header"
                raise self.error(line, None, cause)
            if len(cells) != self.width:
                cells = self._fitted(cells, line)
            if units_left and _holds_units(cells, numeric):
                log.warning("%s, line %d: skipped as units: %.60s", self.name, line, " ".join(cells))
                self._repeats.add(cells)
                units_left -= 1
                continue
            if first_blank_line and self.width == 1:
                cause = "in a single column, a blank line may be a missing value; write NA or delete it"
                raise self.error(first_blank_line, None, cause)
            units_left = 0
            yield line, cells

    def _split_body(self) -> Iterator[_Row]:
        """Yield the line numbers and cells below the header, without comments."""
        # A comment's text goes, as it may hold a quote. Its line stays until it has been counted.
        body = (COMMENT if text.startswith(COMMENT) else text for text in self._body)
        line = self._start
        try:
            for count, cells in split_lines(body, self._separator, strict=True):
                line = self._start + count
                if len(cells) != 1 or cells[0].strip() != COMMENT.strip():
                    yield line, cells
        except csv.Error as error:
            cause = f"a quote is misplaced or not closed ({error}); fix it"
            raise self.error(line + 1, None, cause) from None

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        """Empty cells at the end may be left out or added, but spaces can't show which one is empty."""
        if len(cells) < self.width:
            if self._separator != " ":
                return cells + [""] * (self.width - len(cells))
            advice = "write NA for a missing value"
        else:
            if not trimmed(cells[self.width :]):
                return cells[: self.width]
            advice = "quote cells that hold the separator"
        cause = (
            f"{len(trimmed(cells))} cells, but the table has {self.width} columns; {advice}, "
            f"or give {option('separator')} if it is not {self._separator!r}"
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
    """Return the first and last position in `3` or `2-5`, or None for a name."""
    match = _POSITIONS.fullmatch(item)
    return (int(match[1]), int(match[2] or match[1])) if match else None


def _holds_units(cells: Sequence[str], numeric: Sequence[int]) -> bool:
    """Units are words where numbers belong, in a row with no number and no failure such as #DIV/0!."""
    words = [plain(cells[column]) for column in numeric if not is_missing(cells[column])]
    return bool(words) and not any(map(is_number, cells)) and not any(map(_FAILED.fullmatch, words))


# Numbers. Spreadsheets write either decimal mark, and may group thousands.


def _spelling(decimal: str, grouping: str) -> re.Pattern[str]:
    """The pattern's groups are the sign, the whole part, the fraction and the exponent."""
    mark = f"[{grouping}'\u2019 \u00a0\u2009\u202f]"  # also apostrophes, and spaces of any width
    thousands = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+"  # 1,234,567
    lakhs = rf"[1-9]\d?(?:,\d\d)+{mark}\d{{3}}"  # 12,34,567, as in India
    has_a_digit = rf"(?=[{decimal}]?\d)"
    return re.compile(rf"([-+]?){has_a_digit}(\d*|{thousands}|{lakhs})(?:[{decimal}](\d*))?([eE][-+]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    return any(math.isfinite(read_number(cell, decimal)) for decimal in _SPELLINGS)


def read_number(cell: str, decimal: str) -> float:
    """Return NaN if the cell is empty, and NOT_A_NUMBER if it is no number with this decimal mark."""
    match = _SPELLINGS[decimal].fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if not match:
        return math.nan if is_missing(cell) else NOT_A_NUMBER
    sign, whole, fraction, exponent = match.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    return float(f"{sign}{digits}.{fraction}{exponent}")


def read_numbers(cells: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """Apply `read_number` to each cell, several times faster where they are plain."""
    joined = "\0".join(cells)
    float_would_misread = "_" in joined or (decimal == "," and "." in joined)
    if not float_would_misread:
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in joined.replace(decimal, ".").split("\0")])
    return np.array([read_number(cell, decimal) for cell in cells])


def possible_decimals(cell: str) -> str:
    """Return the decimal marks under which a cell is a number: both for 1.234, one for 1.23."""
    if "." not in cell and "," not in cell:
        return ""
    return "".join(decimal for decimal in _SPELLINGS if math.isfinite(read_number(cell, decimal)))


# Finding the separator and the header in the first lines


class _HeadRow(NamedTuple):
    """One of the first rows, as some separator splits it."""

    cells: list[str]
    last_line: int  # a quoted cell may span lines
    filled: int  # how many cells are not empty
    numbers: int  # and how many are numbers


def split_lines(lines: Iterable[str], separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row, after the number of lines read so far."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((reader.line_num, cells) for cells in reader)


def _find_separator(
    head: Sequence[str], dialect: Dialect, wanted: Sequence[str], where: str
) -> tuple[str, list[_HeadRow], _HeadRow | None]:
    """Return the separator, the rows that it gives, and their header. The best clue is what is `wanted`."""
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    separators = dialect.separator or (hint[1] if hint else SEPARATORS)
    readings = {separator: _read_head(head, separator) for separator in separators}
    if named := _find_names(readings, {plain(item) for item in wanted if not _positions(item)}):
        separator, named_row = named
        return separator, readings[separator], named_row
    separator = _likeliest_separator(readings)
    header = _find_header(readings[separator])
    last_position = max((span[1] for span in map(_positions, wanted) if span), default=0)
    could_be_one_column = len(separators) > 1 and last_position < 2 and (not header or header.filled < 2)
    if could_be_one_column and separator in ", " and (line := _single_number(head, readings[separator])):
        if not dialect.decimal:
            raise InputError(
                f"{where}, line {line}: {head[line - 1].strip()!r} may be one number or several; "
                f"give {option('separator')} '{separator}' for several, or {option('decimal')} for one"
            )
        separator = SEPARATORS[0]
        header = _find_header(readings[separator])
    return separator, readings[separator], header


def _read_head(head: Sequence[str], separator: str) -> list[_HeadRow]:
    rows = []
    with suppress(csv.Error):  # reported, with its line, when the rows are read
        # NumPy writes the header as a comment.
        for line, cells in split_lines((re.sub("^#+ +", "", line) for line in head), separator, strict=False):
            if cells := trimmed(cells):
                numbers = 0 if head[line - 1].startswith(COMMENT) else sum(map(is_number, cells))
                rows.append(_HeadRow(cells, line, sum(map(bool, cells)), numbers))
    return rows


def _find_names(readings: dict[str, list[_HeadRow]], names: set[str]) -> tuple[str, _HeadRow] | None:
    """Find the row with most of the names. Spaces lose a tie, as they also split a title into words."""
    best_score = (0, True, 0)
    found = None
    for separator, rows in readings.items():
        for row in rows:
            matches = len(names.intersection(map(plain, row.cells)))
            score = (matches, separator != " ", row.filled)
            if matches and score > best_score:
                best_score = score
                found = separator, row
    return found


def _likeliest_separator(readings: dict[str, list[_HeadRow]]) -> str:
    """Choose the first separator that splits at least half of the rows that have numbers."""
    numeric_rows = max(sum(row.numbers > 0 for row in rows) for rows in readings.values())

    def splits_enough(rows: Iterable[_HeadRow]) -> bool:
        count = sum(len(row.cells) > 1 for row in rows)
        return count > 0 and 2 * count >= numeric_rows

    fitting = [each for each, rows in readings.items() if splits_enough(row for row in rows if row.numbers)]
    if not fitting:
        return next(iter(readings))
    separator = fitting[0]
    if separator == ",":  # which may be a decimal mark between spaces, as in `1,5 2,5` but not `1, 2`
        spaced = readings.get(" ", [])
        has_no_list_comma = any(row.numbers > 1 and not row.cells[0].endswith(",") for row in spaced)
        if has_no_list_comma and splits_enough(row for row in spaced if row.numbers == row.filled):
            return " "
    return separator


def _find_header(rows: Sequence[_HeadRow]) -> _HeadRow | None:
    """Find the fullest row of words above the numbers, unless it is so short that it must be a title."""
    data = [row for row in rows if row.numbers]
    if not data:
        return rows[0] if rows else None
    usual = statistics.median_low(row.numbers for row in data)
    typical = [row for row in data if row.numbers >= usual]  # unlike a title with a number in it
    narrowest = min(len(row.cells) for row in typical)
    above = [
        row
        for row in rows
        if row.last_line < typical[0].last_line
        and not row.numbers
        and len(row.cells) >= narrowest
        and not all(map(is_missing, row.cells))
        and not _EXCEL_HINT.fullmatch(row.cells[0])
    ]
    widest = max(len(row.cells) for row in data)
    return max(above, key=lambda row: (len(row.cells) <= widest, row.filled), default=None)


def _numbers_columns(rows: Sequence[_HeadRow]) -> bool:
    """Whether the first row counts from 0, above a row that has no whole number."""
    if len(rows) < 2 or len(first := rows[0].cells) < 3 or first != list(map(str, range(len(first)))):
        return False
    return not any(cell.lstrip("-").isdigit() for cell in rows[1].cells)


def _is_data(row: _HeadRow, head: Sequence[str]) -> bool:
    if head[row.last_line - 1].startswith(COMMENT):
        return False
    return row.numbers > 0 or all(map(is_missing, row.cells))


def _single_number(head: Sequence[str], rows: Sequence[_HeadRow]) -> int | None:
    """Return the first line that was split, if each such line is also a number as a whole."""
    lines = [row.last_line for row in rows if row.numbers and row.filled > 1]
    return lines[0] if lines and all(is_number(head[line - 1]) for line in lines) else None
