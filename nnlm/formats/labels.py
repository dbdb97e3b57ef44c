"""Tables of labels, as tools write them and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnlm.errors import InputError
from nnlm.files import format_suffix
from nnlm.formats.kaldi_tables import TableEntry
from nnlm.formats.text import display_name, each_line

NO_LABEL = "<none>"  # of a clip without a keyword, and of the time outside all regions
_SEPARATORS = "\t;,| "
MOST_TITLE_LINES = 20

# A row may start with empty cells, with a key like #1, or with a spreadsheet's #N/A.
_COMMENT_LINE = re.compile(r";;\s|;;(?!.*\d;)|#(?!\d|N/A|[A-Z/0]+[!?])")
_QUOTED_OR_COMMENT = re.compile(r'("[^"]*")|\s#(?!\d|\s*$).*')  # but not `speaker #2`, or the label #
# The words that give a column its role. An earlier one wins: `event onset` is a start, and `id` is the
# key only if there is no `file`.
_HEADINGS = {
    "start": "start begin onset from tmin",
    "end": "end stop to tmax",
    "offset": "offset",
    "duration": "duration dur length len",
    "channel": "channel",
    "label": "label class keyword category event word tag annotation target",
    "key": "key file filename fname path filepath audio wav recording clip utterance utt uri id name",
}
MILLISECONDS = {"ms", "msec", "millis", "milliseconds"}
_QUALIFIERS = "time in s sec secs second seconds hh mm ss"
_HEADING_WORDS = {*" ".join([*_HEADINGS.values(), _QUALIFIERS]).split(), *MILLISECONDS}


class Line(NamedTuple):
    text: str
    where: str

    def separators(self) -> list[str]:
        """Those that it may have, the likeliest first."""
        return [mark for mark in _SEPARATORS if mark in self.text or mark == " "]

    def cells(self, separator: str) -> list[str]:
        """Without quotes, surrounding spaces, a closing comment, or empty cells at the end."""
        text = _QUOTED_OR_COMMENT.sub(r"\1", self.text) if "#" in self.text else self.text
        if separator == " " or (separator == "\t" and "\t" not in text):
            separator, text = " ", " ".join(text.split())
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{self.where}: {error}; give a table with a short line for each row") from None
        cells = [" ".join(cell.split()) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        return cells


class Header(NamedTuple):
    row: int
    separator: str
    headings: list[str]
    columns: dict[str, int]  # by their roles, which are the keys of _HEADINGS

    def rows(self, lines: Sequence[Line]) -> Iterator[tuple[dict[str, str], Line]]:
        """The cells below it, by their roles. Joined files repeat their header."""
        for line in lines[self.row + 1 :]:
            if (cells := line.cells(self.separator)) == self.headings:
                continue
            last = len(self.headings) - 1
            if self.separator == " " and self.columns.get("label") == last:
                cells[last:] = [" ".join(cells[last:])]
            if len(cells) > len(self.headings):
                raise InputError(
                    f"{line.where} has {len(cells)} cells, and the header {len(self.headings)}; "
                    f"put quotes around a cell that has '{self.separator}' in it"
                )
            yield {role: "".join(cells[at : at + 1]) for role, at in self.columns.items()}, line


def table_lines(path: Path) -> list[Line]:
    """Without comments and empty rows."""
    name, lines = display_name(path), each_line(path)
    return [
        Line(text, f"{name}, line {number}")
        for number, text in enumerate(lines, 1)
        if re.search(r'[^\s,;|"]', text) and not _COMMENT_LINE.match(text.lstrip())
    ]


def heading_words(heading: str) -> set[str]:
    """`startTime`, `start_time` and `Start time` have the same."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def find_header(lines: Sequence[Line], needed: Collection[str]) -> Header | None:
    """The first line that has a heading for each role in `needed`. Titles may stand above it."""
    for row, line in enumerate(lines[:MOST_TITLE_LINES]):
        for separator in line.separators():
            headings = line.cells(separator)
            columns = _columns(headings)
            is_sentence = separator == " " and len(headings) >= 2 * len(columns)
            if columns.keys() >= set(needed) and not is_sentence:
                return Header(row, separator, headings, columns)
    return None


def _columns(headings: Sequence[str]) -> dict[str, int]:
    free = {at: words for at, words in enumerate(map(heading_words, headings)) if words <= _HEADING_WORDS}
    columns = {}
    for role, names in _HEADINGS.items():
        if named := [at for name in names.split() for at, words in free.items() if name in words]:
            columns[role] = named[0]
            free = {at: words for at, words in free.items() if at not in named}
    if "offset" in columns:  # the end beside an onset, and otherwise the start
        columns.setdefault("end" if "start" in columns else "start", columns.pop("offset"))
    if columns.get("start") == 1 and 0 not in columns.values() and headings[0]:
        columns.setdefault("key", 0)  # where it stands without a header
    return columns


def as_key(cell: str) -> str:
    """With `_` for each space, as in the key of a file."""
    return re.sub(r"^(['\"])(.+)\1$", r"\2", cell).replace(" ", "_")


def read_labels(path: Path) -> Iterator[TableEntry]:
    """`key label` rows. A value has spaces only where those are what separates the cells."""
    lines = table_lines(path)
    header = find_header(lines, ("key", "label"))
    if not lines[header.row + 1 if header else 0 :]:
        raise InputError(f"{display_name(path)} is empty; give a line of 'key label' for each utterance")
    if header:
        for row, line in header.rows(lines):
            yield TableEntry(as_key(row["key"]), row["label"].replace(" ", "_"), line.where)
        return
    separator = _label_separator(lines, format_suffix(path))
    for line in lines:
        key, *labels = filter(None, line.cells(separator) or [line.text])
        yield TableEntry(as_key(key), " ".join(each.replace(" ", "_") for each in labels), line.where)


def _label_separator(lines: Sequence[Line], suffix: str) -> str:
    """A mark that most lines have, unless it is only a part of the keys in a plain `key label` file."""
    words = (line.cells(" ") for line in lines)
    if suffix != ".csv" and all(len(each) == 2 and each[0][-1:] not in _SEPARATORS for each in words):
        return " "
    return next(
        (mark for mark in _SEPARATORS if 2 * sum(mark in each.text for each in lines) > len(lines)), " "
    )


def common_spellings(labels: Iterable[str], known: Collection[str] = ()) -> dict[str, str]:
    """For each label, the spelling that it shares with those that differ only in case or in Unicode form.

    That is the one in `known`, or else the one nearest to lower case.
    """
    distinct = set(labels)
    chosen = {_folded(each): each for each in (*sorted(distinct), *known, NO_LABEL)}
    return {each: each if each in known else chosen[_folded(each)] for each in distinct}


def _folded(label: str) -> str:
    """Case does tell phones apart: `s` from `S`, and `ts` from `tS`."""
    label = unicodedata.normalize("NFC", label)
    is_word = re.search(r"[^\W\d_]{2}", label) and not re.search("[a-z][A-Z]", label)
    return label.casefold() if is_word else label
