"""Recordings with transcripts: the JSON lines of NeMo, wenet and lhotse, and Common Voice's TSV."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nnlm.errors import InputError
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import read_lines

_HEADER_LINES = 5  # a title may stand above the header


class Clip(NamedTuple):
    """A line of a manifest."""

    key: str | None
    location: str
    text: str | None
    start: float = 0.0  # seconds
    end: float | None = None
    channel: int | None = None


class _Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]


def is_manifest(first_lines: list[str]) -> bool:
    return "".join(first_lines).lstrip().startswith("{") or _find_header(first_lines) is not None


def read_manifest(path: Path, name: str, problems: Problems) -> Iterator[tuple[str, Clip]]:
    """Each clip, with where it is listed. `name` is the file's for messages."""
    lines = itertools.chain.from_iterable(read_lines(path))
    first_lines = list(itertools.islice(lines, _HEADER_LINES))
    header = None if "".join(first_lines).lstrip().startswith("{") else _find_header(first_lines)
    for number, line in enumerate(itertools.chain(first_lines, lines), 1):
        if not line.strip(" \t,;") or (header and number <= header.line):
            continue
        where = f"{name}, line {number}"
        try:
            clip = _table_clip(line, header) if header else _json_clip(line, where)
        except BadUtterance as error:
            problems.add(line[:60], where, error)
        else:
            yield where, clip._replace(location=_find_file(clip.location, path.parent))


def _find_file(location: str, folder: Path) -> str:
    """Toolkits differ on what a relative path starts from. Common Voice's start from clips/."""
    candidates = location, str(folder / location), str(folder / "clips" / location)
    return next(filter(os.path.isfile, candidates), location)


def _cells(line: str, separator: str) -> list[str]:
    if separator != "\t":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    # Common Voice leaves quotation marks as they are, even unpaired, but a spreadsheet quotes whole cells.
    cells = [cell.strip() for cell in line.split("\t")]
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in cells]


def _find_header(lines: Iterable[str]) -> _Header | None:
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for separator in "\t,;|":
            columns = [cell.strip(' "').lower() for cell in line.split(separator)]
            if "path" in columns and "sentence" in columns:
                return _Header(number, separator, columns)
    return None


def _table_clip(line: str, header: _Header) -> Clip:
    try:
        cells = _cells(line, header.separator)
    except csv.Error as error:
        raise BadUtterance(f"the line can't be split into cells: {error}") from None
    if any(cells[len(header.columns) :]):
        raise BadUtterance(f"{len(cells)} cells, but the header has {len(header.columns)}")
    row = dict(zip(header.columns, cells, strict=False))
    if not row.get("path") or "sentence" not in row:
        raise BadUtterance("it has no 'path' or no 'sentence'")
    return Clip(None, row["path"], row["sentence"])


def _json_clip(line: str, where: str) -> Clip:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadUtterance(f"not a JSON object on one line ({error})") from None
    try:
        clip = _known_clip(fields, where)
    except BadUtterance:
        raise
    except KeyError as error:
        raise BadUtterance(f"it has no field {error}") from None
    except (TypeError, AttributeError) as error:
        raise BadUtterance(f"a field has the wrong type ({error})") from None
    if not isinstance(clip.location, str) or not isinstance(clip.text, str | None):
        raise BadUtterance("its path and its transcript must be strings")
    if re.search("[\0\ud800-\udfff]", f"{clip.key}{clip.location}{clip.text}"):  # JSON can escape these
        raise BadUtterance("it holds a NUL, or half of a surrogate pair")
    if not 0 <= clip.start < (1e9 if clip.end is None else clip.end) <= 1e9:
        raise BadUtterance(f"it runs from {clip.start} to {clip.end} seconds")
    return clip


def _known_clip(fields: dict[str, Any], where: str) -> Clip:
    if "audio_filepath" in fields:
        return _nemo_clip(fields)
    if "wav" in fields:
        end = _seconds(fields, "end") if "end" in fields else None
        key = str(fields["key"]) if "key" in fields else None
        return Clip(key, fields["wav"], fields.get("txt"), _seconds(fields, "start"), end)
    if "sources" in fields:
        return _lhotse_recording(fields, None)
    if "recording" in fields:
        return _lhotse_cut(fields)
    if "tracks" in fields:
        raise BadUtterance("it is a mixed cut; have lhotse save its audio first")
    raise InputError(
        f"{where} names no recording; give lines with NeMo's 'audio_filepath' or wenet's 'wav', "
        "or lhotse's cuts or recordings"
    )


def _seconds(fields: dict[str, Any], name: str) -> float:
    try:
        return float(fields.get(name) or 0)
    except (ValueError, OverflowError):
        raise BadUtterance(f"its '{name}' is {fields[name]!r:.40}; write seconds like 1.5") from None


def _nemo_clip(fields: dict[str, Any]) -> Clip:
    """Without an offset, the duration only describes the file, and is often rounded."""
    start, duration = _seconds(fields, "offset"), _seconds(fields, "duration")
    end = start + duration if duration and fields.get("offset") is not None else None
    return Clip(None, fields["audio_filepath"], fields.get("text"), start, end)


def _lhotse_cut(fields: dict[str, Any]) -> Clip:
    supervisions = sorted(fields.get("supervisions") or (), key=lambda each: _seconds(each, "start"))
    texts = [each["text"] for each in supervisions if each.get("text") is not None]
    start = _seconds(fields, "start")
    return _lhotse_recording(fields["recording"], fields.get("channel"))._replace(
        key=str(fields["id"]),
        text=" ".join(texts) if texts else None,
        start=start,
        end=start + _seconds(fields, "duration"),
    )


def _lhotse_recording(fields: dict[str, Any], channel: int | list[int] | None) -> Clip:
    """A recording's channels may lie in several files."""
    if fields.get("transforms"):
        raise BadUtterance("its recording has transforms; have lhotse save its audio first")
    wanted = [channel] if isinstance(channel, int) else channel or []
    sources = [each for each in fields["sources"] if set(wanted) <= set(each["channels"])]
    if len(sources) != 1 or 1 < len(wanted) < len(sources[0]["channels"]):
        raise BadUtterance("its channels are neither one channel nor all of one file")
    source = sources[0]
    if source["type"] not in ("file", "command"):
        raise BadUtterance(f"its source is of type {source['type']!r}; only files and commands are read")
    location = source["source"] + " |" if source["type"] == "command" else source["source"]
    in_file = source["channels"].index(wanted[0]) if len(wanted) == 1 else None
    return Clip(str(fields["id"]), location, None, channel=in_file)
