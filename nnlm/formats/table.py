"""Reading one table, a block of rows at a time. docs/data.md says which forms are understood."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, suggest
from nnlm.formats.table_layout import COMMENT, Dialect, find_layout, plain, split_lines, trimmed
from nnlm.formats.table_numbers import is_missing, is_number, possible_decimals, read_numbers
from nnlm.formats.text import display_name, read_lines

HEAD_LINES = 200  # in which the header must be
BLOCK_CELLS = 1 << 16
UNIT_ROWS, FOOTER_ROWS = 2, 5  # at most

_POSITIONS = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_TOTAL = re.compile(r"(grand |sub)?(totals?( .*)?|sum|summe|gesamt|average|mean):?")

log = logging.getLogger("nnlm")


class Block(NamedTuple):
    lines: Sequence[int]
    columns: list[tuple[str, ...]]


class Table:
    def __init__(self, path: Path, dialect: Dialect, wanted: Sequence[str]) -> None:
        """`wanted` has the names, positions and ranges that the user gave."""
        self.name = display_name(path)
        lines = (f"{line}\n" for batch in read_lines(path) for line in batch)
        head = list(itertools.islice(lines, HEAD_LINES))
        matches = {item: _POSITIONS.fullmatch(item) for item in wanted}
        names = [item for item, match in matches.items() if not match]
        last_position = max((int(match[2] or match[1]) for match in matches.values() if match), default=0)
        self._layout = find_layout(head, dialect, names, last_position, self.name)
        self._body = itertools.chain(head[self._layout.preamble_lines :], lines)
        self._decimal = dialect.decimal
        self.header, self.width = self._layout.header, self._layout.width
        if not self.width:
            raise self._empty()

    def find(self, item: str) -> list[int]:
        """The columns that a name, position or range stands for."""
        match = _POSITIONS.fullmatch(item)
        if match and 1 <= int(match[1]) <= int(match[2] or match[1]) <= self.width:
            return list(range(int(match[1]) - 1, int(match[2] or match[1])))
        found = [column for column, name in enumerate(self.header or ()) if plain(name) == plain(item)]
        if len(found) == 1:
            return found
        if found:
            cause = f"columns {found[0] + 1} and {found[1] + 1} are both called '{item}'; give the number"
        elif match:
            cause = f"there is no column {item}; count upwards from 1 to {self.width}, or give --separator"
        elif not self.header:
            cause = f"there is no header to find '{item}' in; give column numbers, or --separator"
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
        last: list[tuple[int, list[str]]] = []
        while batch := list(itertools.islice(rows, max(1, BLOCK_CELLS // self.width))):
            last = (last + batch[-FOOTER_ROWS - 1 :])[-FOOTER_ROWS - 1 :]
            if len(batch) < BLOCK_CELLS // self.width:  # before a total's other cells cause vaguer errors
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
        for row, index in np.argwhere(np.isinf(values))[:1]:
            cell = block.columns[columns[index]][row].strip()
            cause = (
                f"does not have the decimal mark '{self._decimal}'; use one mark in a file, or give --decimal"
                if is_number(cell)
                else "is not a finite number; correct it, delete the row if it is a footer, "
                "or leave the column out"
            )
            raise self.error(block.lines[row], columns[index], f"{cell!r:.60} {cause}")
        return values

    def _find_decimal(self, block: Block, columns: Sequence[int]) -> str | None:
        """The mark of the first number that can be read in only one way; None while all are whole."""
        doubt, found = None, None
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
                        "name the decimal mark, with --decimal . or --decimal ,",
                    )
        if doubt:
            raise doubt
        return found

    def _rows(self, numeric: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """Each row of data, at the table's width, after the number of its line."""
        layout, width = self._layout, self.width
        repeats = {tuple(map(plain, cells)) for cells in layout.preamble}
        openings = {cells[0] for cells in repeats}
        body = (COMMENT if text.startswith(COMMENT) else text for text in self._body)
        units_left, blank, line = UNIT_ROWS if self.header else 0, 0, layout.preamble_lines
        try:
            for count, cells in split_lines(body, layout.separator, strict=True):
                line = layout.preamble_lines + count
                opening = cells[0].strip() if cells else ""
                if not opening and not "".join(cells).strip() and not (width == 1 and cells == [""]):
                    blank = blank or line
                    continue
                if opening == "#" and len(cells) == 1:
                    continue
                if openings and plain(opening) in openings and tuple(map(plain, trimmed(cells))) in repeats:
                    blank = 0
                    continue
                if len(cells) != width:
                    cells = self._fitted(cells, line)
                if units_left and _holds_units(cells, numeric):
                    log.warning("%s, line %d: skipped as units: %.60s", self.name, line, " ".join(cells))
                    repeats.add(tuple(map(plain, trimmed(cells))))
                    openings.add(plain(opening))
                    units_left -= 1
                    continue
                if blank and width == 1:
                    cause = "in a single column, a blank line may be a missing value; write NA or delete it"
                    raise self.error(blank, None, cause)
                units_left = 0
                yield line, cells
        except csv.Error as error:
            raise self.error(
                line + 1, None, f"a quote is misplaced or not closed ({error}); mend it"
            ) from None

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        """Empty cells at the end may be left out or added, but spaces can't show which one is empty."""
        short = len(cells) < self.width
        if self._layout.separator == " " if short else "".join(cells[self.width :]).strip():
            raise self.error(
                line,
                None,
                f"{len(trimmed(cells))} cells, but the table has {self.width} columns; "
                + ("write NA for a missing value" if short else "quote cells that hold the separator")
                + f", or give --separator if it is not {self._layout.separator!r}",
            )
        return cells + [""] * (self.width - len(cells)) if short else cells[: self.width]

    def _refuse_totals(self, last: Sequence[tuple[int, list[str]]], label: int | None) -> None:
        """A total would pass for data when its caption is in a column that holds no numbers."""
        for (_, above), (line, cells) in itertools.pairwise(last):
            column = next((column for column, cell in enumerate(cells) if cell.strip()), 0)
            caption = plain(cells[column])
            if column != label and _TOTAL.fullmatch(caption) and caption != plain(above[column]):
                raise self.error(line, None, f"{cells[column]!r} starts a summary, not data; delete the row")

    def _empty(self) -> InputError:
        return InputError(f"{self.name} has no rows of data; give a table with one frame a row")


def _holds_units(cells: Sequence[str], numeric: Sequence[int]) -> bool:
    """Words where numbers belong, but no number anywhere and no spreadsheet error such as #DIV/0!."""
    words = [cells[column].strip() for column in numeric if not is_missing(cells[column])]
    return bool(words) and not any(map(is_number, cells)) and not any(re.match("#.", word) for word in words)
