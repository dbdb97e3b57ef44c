"""Labelled stretches of time: NIST's RTTM and CTM, or lines of `key start end label`."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import plain_suffix
from nnlm.formats.text import display_name, read_lines, split_words

log = logging.getLogger("nnlm")

NO_LABEL = "<none>"  # of the time outside all regions
MAX_OVERSHOOT = 0.1  # seconds past a recording's end, which the last frame of a subsampling model may reach

_MAX_OVERLAP = 0.010001  # seconds, as when a start and a duration are each rounded
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_CHANNEL = re.compile(r"\w+", re.ASCII)
_LONGEST = 1e9  # seconds
_RTTM_FIELDS = 10  # the last may be missing
_RTTM_TYPES = re.compile(
    r"SPEAKER|SPKR-INFO|SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P"
)


class Region(NamedTuple):
    start: float  # seconds
    end: float
    label: str
    where: str  # its file and line

    @property
    def description(self) -> str:
        return f"the region from {self.start:g} to {self.end:g} s ({self.where})"


class Part(NamedTuple):
    """Where an utterance lies in its recording."""

    key: str
    recording: str
    start: float  # seconds


def regions_between(regions: Iterable[Region], start: float, stop: float) -> list[Region]:
    return [each for each in regions if max(each.start, start) < min(each.end, stop)]


def warn_of_shared_keys(parts: Iterable[Part], regions: Mapping[str, list[Region]]) -> None:
    """A manifest's only part of a file has the file's key, so its regions' times could be either's."""
    late = [each for each in parts if each.start and each.key == each.recording]
    if unclear := [each for each in late if regions.get(each.key)]:
        log.warning(
            "%.80r names both a recording and its part from %g s on (%d such in all), and its regions "
            "are timed from the part's start; if they are the recording's, give the part a key of its "
            "own with --segments",
            unclear[0].key,
            unclear[0].start,
            len(unclear),
        )


def describe_overlap(regions: Sequence[Region]) -> str | None:
    """The first overlap among regions that are sorted by their starts, if there is one."""
    for earlier, later in pairwise(regions):
        if earlier.end - later.start > _MAX_OVERLAP:
            return f"{later.description} overlaps {earlier.description}; --region-label would join them"
    return None


_Keyed: TypeAlias = tuple[str, Region] | None  # None for a line that marks no region


def read_regions(path: Path) -> dict[str, list[Region]]:
    """Each key's regions, by their starts. They may overlap. The first line tells the format."""
    regions: dict[str, list[Region]] = {}
    parse = None
    for fields, where in _lines(path):
        if parse is None:
            parse = _rttm if _is_rttm(path, fields) else _ctm if _is_ctm(path, fields) else _plain
        if keyed := parse(fields, where):
            key, region = keyed
            if region.label.lower() == NO_LABEL:
                region = region._replace(label=NO_LABEL)
            regions.setdefault(key, []).append(region)
    if not regions:
        raise InputError(
            f"{display_name(path)} has no regions; give RTTM's SPEAKER lines, CTM, or 'key start end label'"
        )
    return {key: sorted(own) for key, own in regions.items()}


def _lines(path: Path) -> Iterator[tuple[list[str], str]]:
    """Without blank lines and comments."""
    lines = (line for batch in read_lines(path) for line in batch)
    for number, fields in enumerate(map(split_words, lines), 1):
        if fields and fields[0] != "#" and not fields[0].startswith(";;"):
            yield fields, f"{display_name(path)}, line {number}"


def _is_rttm(path: Path, fields: list[str]) -> bool:
    return plain_suffix(path) == ".rttm" or (len(fields) >= 8 and bool(_RTTM_TYPES.fullmatch(fields[0])))


def _is_ctm(path: Path, fields: list[str]) -> bool:
    has_channel = len(fields) >= 5 and _CHANNEL.fullmatch(fields[1])
    return plain_suffix(path) == ".ctm" or bool(has_channel and all(map(_NUMBER.fullmatch, fields[2:4])))


def _rttm(fields: list[str], where: str) -> _Keyed:
    if len(fields) < 8 or not _RTTM_TYPES.fullmatch(fields[0]):
        raise _wrong_form(fields, where, "SPEAKER key 1 start duration <NA> <NA> label <NA> <NA>")
    if fields[0] != "SPEAKER":
        return None
    if len(fields) > _RTTM_FIELDS:
        raise InputError(
            f"{where} has {len(fields)} fields, and RTTM has {_RTTM_FIELDS}; "
            "write _ for each space in a key or a name"
        )
    start, duration = _seconds(fields[3], where), _seconds(fields[4], where)
    label = "speech" if fields[7] == "<NA>" else fields[7]
    return fields[1], Region(start, round(start + duration, 9), label, where)


def _ctm(fields: list[str], where: str) -> _Keyed:
    if len(fields) < 5 or not _CHANNEL.fullmatch(fields[1]):
        raise _wrong_form(fields, where, "key 1 start duration word")
    start, duration = _seconds(fields[2], where), _seconds(fields[3], where)
    return fields[0], Region(start, round(start + duration, 9), fields[4], where)


def _plain(fields: list[str], where: str) -> _Keyed:
    if len(fields) < 4:
        raise _wrong_form(fields, where, "key start end label")
    start, end, words = _seconds(fields[1], where), _seconds(fields[2], where), fields[3:]
    if end < start:
        raise InputError(
            f"{where}: the region runs from {start:g} back to {end:g} s; give its end, not its duration"
        )
    if len(words) > 1 and "." in words[-1] and _NUMBER.fullmatch(words[-1]):
        words.pop()  # a detector's score
    return fields[0], Region(start, end, "_".join(words), where)


def _seconds(field: str, where: str) -> float:
    if not _NUMBER.fullmatch(field) or not 0 <= float(field) < _LONGEST:
        raise InputError(
            f"{where}: {field!r:.40} is not a time; write seconds from 0 on, like 1.5, and no header or title"
        )
    return float(field)


def _wrong_form(fields: list[str], where: str, form: str) -> InputError:
    return InputError(
        f"{where} has {' '.join(fields)!r:.80}; write '{form}', "
        "with spaces or tabs between the fields, and no header or title"
    )
