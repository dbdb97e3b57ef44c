"""Finding a table's separator, header and first row of data, and reading its numbers.

Spreadsheets write either decimal mark, and may group thousands. csv.Sniffer is of no use here: a title, a row
of units or a decimal comma misleads it.
"""

import csv
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, option

MISSING = frozenset(["", "na", "nan", "n/a", "#n/a"])
NOT_A_NUMBER = math.inf  # no cell may be infinite, so this can stand for a bad one

SEPARATORS = "\t;|, "  # those that are least often part of a cell come first
COMMENT = "# "
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


def _spelling(decimal: str, grouping: str) -> re.Pattern[str]:
    """Its groups are the sign, the whole part, the fraction and the exponent."""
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
    """NaN if the cell is empty, and NOT_A_NUMBER if it is not a number with this decimal mark."""
    match = _SPELLINGS[decimal].fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if not match:
        return math.nan if is_missing(cell) else NOT_A_NUMBER
    sign, whole, fraction, exponent = match.groups("")
    digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
    return float(f"{sign}{digits}.{fraction}{exponent}")


def read_numbers(cells: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """`read_number` of each cell, several times faster where they are plain."""
    joined = "\0".join(cells)
    float_would_misread = "_" in joined or (decimal == "," and "." in joined)
    if not float_would_misread:
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in joined.replace(decimal, ".").split("\0")])
    return np.array([read_number(cell, decimal) for cell in cells])


def possible_decimals(cell: str) -> str:
    """The marks under which a cell with a point or comma is a number: both for 1.234, one for 1.23."""
    if "." not in cell and "," not in cell:
        return ""
    return "".join(decimal for decimal in _SPELLINGS if math.isfinite(read_number(cell, decimal)))


@dataclass(frozen=True)
class Dialect:
    """What the user has said about the files. The rest is found from each."""

    separator: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class TableLayout:
    """What a file's first lines show."""

    separator: str
    header: list[str] | None
    width: int
    preamble: list[list[str]]  # titles and the header, which joined files repeat
    preamble_lines: int


class _Row(NamedTuple):
    """One of the first rows, as some separator splits it."""

    cells: list[str]
    last_line: int  # a quoted cell may span lines
    filled: int  # how many cells are not empty
    numbers: int  # and how many are numbers


def plain(name: str) -> str:
    """A name as it is compared."""
    return " ".join(name.split()).casefold()


def trimmed(cells: Iterable[str]) -> list[str]:
    """Without surrounding spaces and trailing separators."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def split_lines(lines: Iterable[str], separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of lines read so far."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((reader.line_num, cells) for cells in reader)


def find_layout(
    head: Sequence[str], dialect: Dialect, names: Sequence[str], last_position: int, where: str
) -> TableLayout:
    """`names` and `last_position` are of the columns that the user asked for: the best clue there is."""
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    separators = dialect.separator or (hint[1] if hint else SEPARATORS)
    readings = {separator: _read_head(head, separator) for separator in separators}
    header: _Row | None
    if named := _find_names(readings, set(map(plain, names))):
        separator, header = named
    else:
        separator = _likeliest_separator(readings)
        header = _find_header(readings[separator])
        could_be_one_column = len(separators) > 1 and last_position < 2 and (not header or header.filled < 2)
        if could_be_one_column and separator in ", " and (line := _single_number(head, readings[separator])):
            if not dialect.decimal:
                raise InputError(
                    f"{where}, line {line}: {head[line - 1].strip()!r} may be one number or several; "
                    f"give {option('separator')} '{separator}' for several, or {option('decimal')} for one"
                )
            separator = SEPARATORS[0]
            header = _find_header(readings[separator])
    rows = readings[separator]
    if header:
        start = header.last_line
        width = len(header.cells)
    else:
        data = [row for row in rows if _is_data(row, head)] or rows
        if _numbers_columns(data):
            raise InputError(
                f"{where}, line {data[0].last_line}: 0, 1, ... may be data or the column numbers that pandas "
                "writes; delete the row if it is no data, and otherwise put a header above it"
            )
        start = data[0].last_line - 1 if data else len(head)
        width = max((len(row.cells) for row in data), default=0)
    preamble = [row.cells for row in rows if row.last_line <= start]
    return TableLayout(separator, header.cells if header else None, width, preamble, start)


def _read_head(head: Sequence[str], separator: str) -> list[_Row]:
    rows = []
    with suppress(csv.Error):  # reported, with its line, when the rows are read
        # NumPy writes the header as a comment.
        for line, cells in split_lines((re.sub("^#+ +", "", line) for line in head), separator, strict=False):
            if cells := trimmed(cells):
                numbers = 0 if head[line - 1].startswith(COMMENT) else sum(map(is_number, cells))
                rows.append(_Row(cells, line, sum(map(bool, cells)), numbers))
    return rows


def _find_names(readings: dict[str, list[_Row]], names: set[str]) -> tuple[str, _Row] | None:
    """The row that has most of the names. Spaces lose a tie, because they also split a title into words."""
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


def _likeliest_separator(readings: dict[str, list[_Row]]) -> str:
    """The first that splits at least half of the rows that have numbers."""
    numeric_rows = max(sum(row.numbers > 0 for row in rows) for rows in readings.values())

    def splits_enough(rows: Iterable[_Row]) -> bool:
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


def _find_header(rows: Sequence[_Row]) -> _Row | None:
    """The fullest row of words above the numbers, unless it is so short that it must be a title."""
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


def _numbers_columns(rows: Sequence[_Row]) -> bool:
    """Whether the first row counts from 0, above a row that has no whole number."""
    if len(rows) < 2 or len(first := rows[0].cells) < 3 or first != list(map(str, range(len(first)))):
        return False
    return not any(cell.lstrip("-").isdigit() for cell in rows[1].cells)


def _is_data(row: _Row, head: Sequence[str]) -> bool:
    if head[row.last_line - 1].startswith(COMMENT):
        return False
    return row.numbers > 0 or all(map(is_missing, row.cells))


def _single_number(head: Sequence[str], rows: Sequence[_Row]) -> int | None:
    """The first line that was split, if each such line is also a number as a whole."""
    lines = [row.last_line for row in rows if row.numbers and row.filled > 1]
    return lines[0] if lines and all(is_number(head[line - 1]) for line in lines) else None
