"""Labelled stretches of time: NIST's RTTM, CTM, STM and UEM, Audacity's labels, and plain tables."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnlm.errors import InputError
from nnlm.files import format_suffix, uncompressed
from nnlm.formats.labels import (
    MILLISECONDS,
    MOST_TITLE_LINES,
    NO_LABEL,
    Header,
    Line,
    as_key,
    find_header,
    heading_words,
    table_lines,
)
from nnlm.formats.text import display_name, split_words

UNSCORED = "<unscored>"  # the label of time that counts neither way
SCORED = "<scored>"  # that of a UEM file's regions, outside which all is unscored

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
    """Each key's regions, by their starts. They may overlap. A file without keys is its own name's."""
    lines, regions = table_lines(path), dict[str, list[Region]]()
    if may_be_empty and not lines:
        return {as_key(uncompressed(path).stem): [Region(0, 0, NO_LABEL, display_name(path))]}
    read = _NIST_READERS.get(format_suffix(path)) or (_nist_reader(lines[0]) if lines else None)
    for key, region in read(lines) if read else _table(lines, uncompressed(path).stem):
        regions.setdefault(as_key(key), []).append(region)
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
    """Of a line whose second field is its channel."""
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
        yield key, _region(times, "speech" if name.upper() == "<NA>" else name, line, channel)


def _ctm(lines: Sequence[Line]) -> _Keyed:
    """Of alternatives the first counts. If one of them is to say nothing, the others' time is unscored."""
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


# Tables


def _table(lines: Sequence[Line], own_key: str) -> _Keyed:
    lines = [line for line in lines if not line.text.startswith("\\\t")]  # Audacity's range of frequencies
    above = list(takewhile(lambda line: not _layout(line), lines[: MOST_TITLE_LINES + 1]))
    header = find_header(above, ("start", "end")) or find_header(above, ("start", "duration"))
    rows = list(header.rows(lines) if header else _rows_in_order(lines, len(above)))
    _check_commas(rows)
    units = _units(header) if header else {}
    for row, line in rows:
        label = row.get("label", "").replace(" ", "_")
        yield row.get("key", own_key), _region(row, label, line, row.get("channel", ""), units)


def _layout(line: Line) -> tuple[str, list[str]] | None:
    """The separator and the roles of a row of data."""
    for separator in line.separators():
        is_time = [_is_time(cell) for cell in line.cells(separator) if cell]
        if is_time[1:3] == [True, True] and not (is_time[0] and len(is_time) == 3):
            return separator, ["key", "start", "end"]
        if is_time[:2] == [True, True]:
            return separator, ["start", "end"]
    return None


def _rows_in_order(lines: Sequence[Line], titles: int) -> Iterator[_Row]:
    """Without a header that names the columns. Titles are passed over, unless they may matter."""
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
    """In seconds, for the columns that are not."""
    words = {role: heading_words(header.headings[column]) for role, column in header.columns.items()}
    return {role: 0.001 for role, own in words.items() if own & MILLISECONDS}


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
