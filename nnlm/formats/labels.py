"""Labels of recordings and of stretches of time, as tools write them and spreadsheets save them.

They may be tables, NIST's RTTM, CTM, STM or UEM, or Audacity's labels.
"""

import csv
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnlm.errors import InputError
from nnlm.files import format_suffix, uncompressed
from nnlm.formats.kaldi_tables import TableEntry
from nnlm.formats.text import display_name, each_line, split_words, trimmed, unguarded_cell

NO_LABEL = "<none>"  # of a clip without a keyword, and of the time outside all regions
SPEECH = "speech"  # what a voice activity detector finds
UNSCORED = "<unscored>"  # the label of time that counts neither way
SCORED = "<scored>"  # that of a UEM file's regions, outside which all is unscored
NO_END = "-"  # in a line of `nnlm detect` that only announces a start

_SEPARATORS = "\t;,| "
_MOST_TITLE_LINES = 20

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
_MILLISECONDS = {"ms", "msec", "millis", "milliseconds"}
_QUALIFIERS = "time in s sec secs second seconds hh mm ss"
_HEADING_WORDS = {*" ".join([*_HEADINGS.values(), _QUALIFIERS]).split(), *_MILLISECONDS}

_SECONDS = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,5}):)?(\d{1,5}):([0-5]\d(?:[.,]\d*)?)", re.ASCII)
_SCORE = re.compile(r"-?\d*[.,]\d+([eE][-+]?\d+)?", re.ASCII)
_CHANNEL = re.compile(r"\w+|<NA>", re.ASCII)
# A damaged row, or a header whose times are not a start and an end in seconds.
_NO_MERE_TITLE = re.compile(r"\d|(?<![a-z])(min|hour|ms|milli|frame|sample|dur|len)", re.IGNORECASE)
_LONGEST = 1e9  # seconds
_RTTM_FIELDS = 10  # the last may be missing
_RTTM_TYPES = re.compile(
    r"SPEAKER|SPKR-INFO|SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P",
    re.IGNORECASE,
)
_UNSCORED_TYPES = "NOSCORE", "NON-LEX"  # as in NIST's md-eval; the second is a laugh or a cough


class Line(NamedTuple):
    text: str
    where: str

    def separators(self) -> list[str]:
        """Return the separators that it may have, the likeliest first."""
        return [mark for mark in _SEPARATORS if mark in self.text or mark == " "]

    def cells(self, separator: str) -> list[str]:
        """Split the line, dropping quotes, outer spaces, a closing comment and empty cells at the end."""
        text = _QUOTED_OR_COMMENT.sub(r"\1", self.text) if "#" in self.text else self.text
        if separator == " " or (separator == "\t" and "\t" not in text):
            separator, text = " ", " ".join(text.split())
        try:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{self.where}: {error}; give a table with a short line for each row") from None
        return trimmed(" ".join(cell.split()) for cell in cells)


class Header(NamedTuple):
    row: int
    separator: str
    headings: list[str]
    columns: dict[str, int]  # by their roles, which are the keys of _HEADINGS

    def rows(self, lines: Sequence[Line]) -> Iterator[tuple[dict[str, str], Line]]:
        """Yield the cells of each row below the header, by their roles. Joined files repeat their header."""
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
            yield (
                {role: unguarded_cell("".join(cells[at : at + 1])) for role, at in self.columns.items()},
                line,
            )


def _table_lines(path: Path) -> list[Line]:
    """Read a table's lines, without comments and empty rows."""
    name, lines = display_name(path), each_line(path)
    return [
        Line(text, f"{name}, line {number}")
        for number, text in enumerate(lines, 1)
        if re.search(r'[^\s,;|"]', text) and not _COMMENT_LINE.match(text.lstrip())
    ]


def _heading_words(heading: str) -> set[str]:
    """Split a heading so that `startTime`, `start_time` and `Start time` give the same words."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def _find_header(lines: Sequence[Line], needed: Collection[str]) -> Header | None:
    """Find the first line that has a heading for each role in `needed`. Titles may stand above it."""
    for row, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in line.separators():
            headings = line.cells(separator)
            columns = _columns(headings)
            is_sentence = separator == " " and len(headings) >= 2 * len(columns)
            if columns.keys() >= set(needed) and not is_sentence:
                return Header(row, separator, headings, columns)
    return None


def _columns(headings: Sequence[str]) -> dict[str, int]:
    free = {at: words for at, words in enumerate(map(_heading_words, headings)) if words <= _HEADING_WORDS}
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


def _as_key(cell: str) -> str:
    """Drop a cell's quotes, and write `_` for each space, as in the key of a file."""
    return re.sub(r"^(['\"])(.+)\1$", r"\2", cell).replace(" ", "_")


def read_labels(path: Path) -> Iterator[TableEntry]:
    """Read `key label` rows. A value has spaces only where those are what separates the cells."""
    lines = _table_lines(path)
    header = _find_header(lines, ("key", "label"))
    if not lines[header.row + 1 if header else 0 :]:
        raise InputError(f"{display_name(path)} is empty; give a line of 'key label' for each utterance")
    if header:
        for row, line in header.rows(lines):
            yield TableEntry(_as_key(row["key"]), row["label"].replace(" ", "_"), line.where)
        return
    separator = _label_separator(lines, format_suffix(path))
    for line in lines:
        key, *labels = filter(None, line.cells(separator) or [line.text])
        yield TableEntry(_as_key(key), " ".join(each.replace(" ", "_") for each in labels), line.where)


def _label_separator(lines: Sequence[Line], suffix: str) -> str:
    """Choose a mark that most lines have, unless it is only part of the keys in a plain `key label` file."""
    words = (line.cells(" ") for line in lines)
    if suffix != ".csv" and all(len(each) == 2 and each[0][-1:] not in _SEPARATORS for each in words):
        return " "
    return next(
        (mark for mark in _SEPARATORS if 2 * sum(mark in each.text for each in lines) > len(lines)), " "
    )


def common_spellings(labels: Iterable[str], known: Collection[str] = ()) -> dict[str, str]:
    """Map each label to one spelling for all those that differ only in case or in Unicode form.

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


# Regions


class Region(NamedTuple):
    start: float  # seconds
    end: float
    label: str  # empty if the file gives none
    where: str  # its file and line
    channel: str = ""  # as the file names it; empty for all

    @property
    def description(self) -> str:
        return f"the region from {self.start:g} to {self.end:g} s ({self.where})"


class Segment(NamedTuple):
    """Where an utterance lies in its recording."""

    key: str
    recording: str
    start: float  # seconds
    channel: int | None = None  # from 0; None for the mean of all


_Keyed: TypeAlias = Iterator[tuple[str, Region]]
_Row: TypeAlias = tuple[dict[str, str], Line]  # a table's cells, by their roles


def read_regions(path: Path, may_be_empty: bool = False) -> dict[str, list[Region]]:
    """Read each key's regions, in order of start. They may overlap. Without keys, the file's name is one."""
    lines, regions = _table_lines(path), dict[str, list[Region]]()
    if may_be_empty and not lines:
        return {_as_key(uncompressed(path).stem): [Region(0, 0, NO_LABEL, display_name(path))]}
    read = _NIST_READERS.get(format_suffix(path)) or (_nist_reader(lines[0]) if lines else None)
    for key, region in read(lines) if read else _table(lines, uncompressed(path).stem):
        regions.setdefault(_as_key(key), []).append(region)
    if not regions:
        raise InputError(
            f"{display_name(path)} has no regions; give RTTM's SPEAKER lines, CTM, or 'key start end label'"
        )
    return {key: sorted(own) for key, own in regions.items()}


# NIST's formats


def _nist_reader(first: Line) -> Callable[[Sequence[Line]], _Keyed] | None:
    fields = first.cells("\t" if first.text.count("\t") >= 3 else " ")
    if len(fields) >= 8 and _RTTM_TYPES.fullmatch(fields[0]):
        return _rttm
    if len(fields) < 4 or not _CHANNEL.fullmatch(fields[1]):
        return None
    third, fourth, fifth = (at < len(fields) and _is_time(fields[at]) for at in (2, 3, 4))
    if fourth and fifth and (not third or (fields[2].isdecimal() and "." in fields[4])):
        return _stm  # whose third field, the speaker, may be a number
    if len(fields) == 4:
        return _uem if third and _SCORE.fullmatch(fields[3]) else None
    return _ctm if (third and fourth) or fields[2:4] == ["*", "*"] else None


def _fields(line: Line, fewest: int, form: str) -> list[str]:
    """Split a line of one of NIST's formats, whose second field is its channel."""
    fields = split_words(line.text)
    if len(fields) < fewest or not _CHANNEL.fullmatch(fields[1]):
        raise _wrong_form(line, form)
    return fields


def _rttm(lines: Sequence[Line]) -> _Keyed:
    for line in lines:
        fields = split_words(line.text)
        if len(fields) < 8 or not _RTTM_TYPES.fullmatch(fields[0]):
            raise _wrong_form(line, "SPEAKER key 1 start duration <NA> <NA> label <NA> <NA>")
        kind, key, channel, start, duration, _, _, name = fields[:8]
        if kind.upper() in _UNSCORED_TYPES:
            name = UNSCORED
        elif kind.upper() != "SPEAKER":
            continue
        if len(fields) > _RTTM_FIELDS:
            raise InputError(
                f"{line.where} has {len(fields)} fields, and RTTM has {_RTTM_FIELDS}; "
                "write _ for each space in a key or a name"
            )
        times = {"start": start.rstrip("*"), "duration": duration.rstrip("*")}  # a star marks an estimate
        yield key, _region(times, SPEECH if name.upper() == "<NA>" else name, line, channel)


def _ctm(lines: Sequence[Line]) -> _Keyed:
    """The first of several alternatives counts. If one of them is empty, the others' time is unscored."""
    alternatives: list[list[tuple[str, Region]]] = []
    for line in lines:
        key, channel, start, duration, word, *rest = _fields(line, 5, "key 1 start duration word")
        marker = word.upper()
        if marker == "<ALT_BEGIN>" and not alternatives:
            alternatives, opening = [[]], line
        elif marker == "<ALT>" and alternatives:
            alternatives.append([])
        elif marker == "<ALT_END>" and alternatives:
            if all(alternatives):
                yield from alternatives[0]
            else:
                yield from ((own, each._replace(label=UNSCORED)) for one in alternatives for own, each in one)
            alternatives = []
        elif marker in ("<ALT_BEGIN>", "<ALT>", "<ALT_END>"):
            raise InputError(f"{line.where}: {word} is out of place; write <ALT_BEGIN>, <ALT>..., <ALT_END>")
        elif not (alternatives and word == "@"):
            kind = "".join(rest[1:2]).upper()  # it follows the confidence
            label = UNSCORED if kind in _UNSCORED_TYPES or _is_ignored(word) else word
            keyed = key, _region({"start": start, "duration": duration}, label, line, channel)
            if alternatives:
                alternatives[-1].append(keyed)
            else:
                yield keyed
    if alternatives:
        raise InputError(f"{opening.where}: these alternatives never end; add <ALT_END> after the last")


def _is_ignored(word: str) -> bool:
    return word.upper() == "IGNORE_TIME_SEGMENT_IN_SCORING"


def _stm(lines: Sequence[Line]) -> _Keyed:
    for line in lines:
        key, channel, label, start, end, *words = _fields(line, 5, "key 1 speaker start end words...")
        if any(map(_is_ignored, words)) or label.lower() == "excluded_region":
            label = UNSCORED
        elif label.lower() in ("inter_segment_gap", "intersegment_gap"):
            label = NO_LABEL
        yield key, _region({"start": start, "end": end}, label, line, channel)


def _uem(lines: Sequence[Line]) -> _Keyed:
    for line in lines:
        key, channel, start, end, *_ = _fields(line, 4, "key 1 start end")
        yield key, _region({"start": start, "end": end}, SCORED, line, channel)


_NIST_READERS = {".rttm": _rttm, ".ctm": _ctm, ".stm": _stm, ".uem": _uem}


# Tables of regions


def _table(lines: Sequence[Line], own_key: str) -> _Keyed:
    lines = [line for line in lines if not line.text.startswith("\\\t")]  # Audacity's range of frequencies
    above = list(takewhile(lambda line: not _layout(line), lines[: _MOST_TITLE_LINES + 1]))
    header = _find_header(above, ("start", "end")) or _find_header(above, ("start", "duration"))
    rows = list(header.rows(lines) if header else _rows_in_order(lines, len(above)))
    _check_commas(rows)
    units = _units(header) if header else {}
    for row, line in _without_starts(rows):
        label = row.get("label", "").replace(" ", "_")
        yield row.get("key", own_key), _region(row, label, line, row.get("channel", ""), units)


def _without_starts(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Pass over a detector's announcements. One whose event never follows stays, to be refused."""

    def event(row: Mapping[str, str]) -> tuple[str | None, ...]:
        return tuple(map(row.get, ("key", "start", "label")))

    ended = {event(row) for row, _ in rows if row.get("end") != NO_END}
    return ((row, line) for row, line in rows if row.get("end") != NO_END or event(row) not in ended)


def _layout(line: Line) -> tuple[str, list[str]] | None:
    """Return the separator and the columns' roles, if this line is a row of data."""
    for separator in line.separators():
        cells = list(filter(None, line.cells(separator)))
        is_time = [_is_time(cell) or (cell == NO_END and len(cells) == 5) for cell in cells]
        if is_time[1:3] == [True, True] and not (is_time[0] and len(is_time) == 3):
            return separator, ["key", "start", "end"]
        if is_time[:2] == [True, True]:
            return separator, ["start", "end"]
    return None


def _rows_in_order(lines: Sequence[Line], titles: int) -> Iterator[_Row]:
    """Read rows that have no header to name their columns. Titles are passed over, unless they may matter."""
    layout = _layout(lines[titles]) if titles < len(lines) else None
    if unclear := [line for line in lines[:titles] if not layout or _NO_MERE_TITLE.search(line.text)]:
        raise _wrong_form(unclear[0], "key start end label")
    separator, roles = layout or ("", [])
    for line in lines[titles:]:
        cells = list(filter(None, line.cells(separator)))
        words = cells[len(roles) :]
        if len(words) > 1 and _SCORE.fullmatch(words[-1]):
            words.pop()  # a detector's score
        is_spaced = separator in "\t " and cells == line.cells(" ")
        if len(cells) < len(roles) or (len(words) > 1 and not is_spaced):
            raise _wrong_form(line, " ".join([*roles, "label"]))
        yield dict(zip(roles, cells, strict=False)) | {"label": " ".join(words)}, line


def _units(header: Header) -> dict[str, float]:
    """Return the unit, in seconds, of each column that is headed as milliseconds."""
    words = {role: _heading_words(header.headings[column]) for role, column in header.columns.items()}
    return {role: 0.001 for role, own in words.items() if own & _MILLISECONDS}


def _check_commas(rows: Sequence[_Row]) -> None:
    times = [(row[role], line) for row, line in rows for role in ("start", "end", "duration") if role in row]
    if any("." in time for time, _ in times):
        for time, line in times:
            if re.fullmatch(r"[1-9]\d{0,2},\d{3}", time):
                raise InputError(
                    f"{line.where}: the comma of {time!r} may mark decimals or thousands, since other times "
                    "have a point; write them all with a point, and no mark for thousands"
                )


# Times


def _region(
    times: Mapping[str, str], label: str, line: Line, channel: str, units: Mapping[str, float] = {}
) -> Region:
    """`times` has the start, and the end or the duration."""
    second = "end" if "end" in times else "duration"
    start, end = (_seconds(times[role], line.where) * units.get(role, 1) for role in ("start", second))
    if second == "duration":
        end += start
    if end < start:
        raise InputError(
            f"{line.where}: the region runs from {start:g} back to {end:g} s; give its end, not its duration"
        )
    channel = "" if channel.upper() in ("NA", "<NA>") else channel.upper()
    return Region(round(start, 9), round(end, 9), label, line.where, channel)


def _is_time(cell: str) -> bool:
    return bool(_SECONDS.fullmatch(cell) or _CLOCK.fullmatch(cell))


def _seconds(cell: str, where: str) -> float:
    if clock := _CLOCK.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if _SECONDS.fullmatch(cell) and (seconds := float(cell.replace(",", "."))) < _LONGEST:
        return seconds
    raise InputError(f"{where}: {cell!r:.40} is not a time; write seconds from 0 on, like 1.5 or 0:00:01.5")


def _wrong_form(line: Line, form: str) -> InputError:
    return InputError(
        f"{line.where} has {line.text.strip()!r:.80}; write '{form}', with times in seconds like 1.5. "
        "A table with a title or other columns needs a header that has those names"
    )
