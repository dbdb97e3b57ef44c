"""Recordings with transcripts: the JSON lines of NeMo, wenet and lhotse, and Common Voice's TSV."""

import csv
import itertools
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnlm.errors import InputError, option
from nnlm.files import uncompressed
from nnlm.formats.labels import Segment
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.text import each_line

log = logging.getLogger(__name__)

_HEADER_LINES = 5  # a title may stand above the header
_TIME_COLUMNS = ("start", "start_time", "begin", "offset", "end", "end_time", "channel")
_OVERHANG = 0.002  # seconds by which a supervision may pass its cut's ends, as lhotse's recognizers allow


class Utterance(NamedTuple):
    """A recording or a part of one, as a manifest or any other list names it."""

    key: str  # empty until one is made from the file's name
    location: str  # a file, `archive:offset` or a command
    text: str | None = None
    start: float = 0.0  # seconds
    end: float | None = None
    channel: int | None = None
    recording: str = ""  # the key of that which a segment is cut from
    duration: float | None = None  # as a manifest rounds it; a clearly longer recording is cut to it
    text_fault: str | None = None  # why the text is not what the audio says
    where: str = ""  # it is listed, for messages

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end is None

    @property
    def segment(self) -> Segment:
        return Segment(self.key, self.recording, self.start, self.channel)


class _TsvHeader(NamedTuple):
    line: int
    separator: str
    columns: list[str]


def _is_json(first_lines: list[str]) -> bool:
    return "".join(first_lines).lstrip().startswith("{")


def is_manifest(first_lines: list[str]) -> bool:
    return _is_json(first_lines) or _find_header(first_lines) is not None


def read_manifest(path: Path, name: str, problems: Problems, channel: int | None) -> Iterator[Utterance]:
    """Read each line's utterance. `name` is the file's for messages, and `channel` is the user's choice."""
    lines, folder = each_line(path), path.parent
    first_lines = list(itertools.islice(lines, _HEADER_LINES))
    header = None if _is_json(first_lines) else _find_header(first_lines)
    if header and (unread := [column for column in header.columns if column in _TIME_COLUMNS]):
        raise InputError(
            f"{name} has a column '{unread[0]}', but each row of a table is a whole recording; "
            f"remove the column, or give parts of recordings as JSON lines or with {option('segments')}"
        )
    for number, line in enumerate(itertools.chain(first_lines, lines), 1):
        if not line.strip(" \t,;") or (header and number <= header.line):
            continue
        where = f"{name}, line {number}"
        try:
            if header:
                found: Utterance | None = _table_utterance(line, header, folder)
            else:
                found = _json_utterance(line, where, folder, channel)
        except BadUtterance as error:
            problems.add(line[:60], where, error)
            continue
        if found:
            yield found._replace(where=where, text=found.text and with_plain_spaces(found.text))


def with_plain_spaces(transcript: str) -> str:
    """Toolkits in Python separate words at any of Unicode's spaces, such as the no-break one."""
    return " ".join(transcript.split())


def _find_file(location: str, usual: Path, folder: Path) -> str:
    """Toolkits differ on what a relative path starts from, so this one's `usual` folder is tried first."""
    expanded = os.path.expanduser(location)  # noqa: PTH111 (it leaves an unknown user's name as it is)
    candidates = str(usual / location), expanded, str(folder / location), str(folder / "clips" / location)
    return next(filter(os.path.isfile, candidates), location)


def _cells(line: str, separator: str) -> list[str]:
    if separator != "\t":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    # Common Voice leaves quotation marks as they are, even unpaired, but a spreadsheet quotes whole cells.
    cells = [cell.strip() for cell in line.split("\t")]
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in cells]


def _find_header(lines: Iterable[str]) -> _TsvHeader | None:
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for separator in "\t,;|":
            columns = [cell.strip(' "').lower() for cell in line.split(separator)]
            if "path" in columns and "sentence" in columns:
                return _TsvHeader(number, separator, columns)
    return None


def _table_utterance(line: str, header: _TsvHeader, folder: Path) -> Utterance:
    try:
        cells = _cells(line, header.separator)
    except csv.Error as error:
        raise BadUtterance(f"the line can't be split into cells: {error}") from None
    if any(cells[len(header.columns) :]):
        raise BadUtterance(f"{len(cells)} cells, but the header has {len(header.columns)}")
    row = dict(zip(header.columns, cells, strict=False))
    if not row.get("path") or "sentence" not in row:
        raise BadUtterance("it has no 'path' or no 'sentence'")
    return Utterance("", _find_file(row["path"], folder / "clips", folder), row["sentence"])


def _json_utterance(line: str, where: str, folder: Path, channel: int | None) -> Utterance | None:
    """Return None for a line that NeMo passes over."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadUtterance(f"not a JSON object on one line ({error})") from None
    try:
        if isinstance(fields, dict) and fields.get("_skipme"):
            return None
        utterance = _known_utterance(fields, where, folder, channel)
    except KeyError as error:
        raise BadUtterance(f"it has no field {error}") from None
    except (TypeError, AttributeError) as error:
        raise BadUtterance(f"a field has the wrong type ({error})") from None
    if not isinstance(utterance.location, str) or not isinstance(utterance.text, str | None):
        raise BadUtterance("its path and its transcript must be strings")
    strings = f"{utterance.key}{utterance.recording}{utterance.location}{utterance.text}"
    if re.search("[\0\ud800-\udfff]", strings):  # JSON can escape these
        raise BadUtterance("it holds a NUL, or half of a surrogate pair")
    if not 0 <= utterance.start < (1e9 if utterance.end is None else utterance.end) <= 1e9:
        raise BadUtterance(f"it runs from {utterance.start} to {utterance.end} seconds")
    usual_folder = folder if _is_nemo(fields) else Path()
    return utterance._replace(location=_find_file(utterance.location, usual_folder, folder))


def _is_nemo(fields: dict[str, Any]) -> bool:
    return "audio_filepath" in fields or "audio_filename" in fields


def _known_utterance(fields: dict[str, Any], where: str, folder: Path, channel: int | None) -> Utterance:
    if _is_nemo(fields):
        return _nemo_utterance(fields, folder)
    if "wav" in fields:
        end = _seconds(fields, "end") if "end" in fields else None
        key = str(fields.get("key", ""))
        return Utterance(key, fields["wav"], fields.get("txt"), _seconds(fields, "start"), end)
    if "sources" in fields:
        return _lhotse_recording(fields, [])
    if "recording" in fields:
        return _lhotse_cut(fields, channel)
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


def _nemo_utterance(fields: dict[str, Any], folder: Path) -> Utterance:
    """Without an offset, the duration mostly just describes the file, and is often rounded."""
    location = fields["audio_filename" if "audio_filename" in fields else "audio_filepath"]
    utterance = Utterance("", location, _nemo_text(fields, folder), _seconds(fields, "offset"))
    if not (duration := _seconds(fields, "duration")):
        return utterance
    if fields.get("offset") is None:
        return utterance._replace(duration=duration if duration > 0 else None)
    return utterance._replace(end=utterance.start + duration)


def _nemo_text(fields: dict[str, Any], folder: Path) -> Any:
    if "text" in fields or "text_filepath" not in fields:
        return fields.get("text", fields.get("normalized_text"))
    path = _find_file(fields["text_filepath"], Path(), folder)
    if not Path(path).is_file():
        raise BadUtterance(f"its 'text_filepath' is {path!r:.200}, which is no file")
    return " ".join(each_line(Path(path).absolute()))


def _lhotse_channels(fields: dict[str, Any]) -> list[int]:
    channel = fields.get("channel")
    return [channel] if isinstance(channel, int) else list(channel or ())


def _lhotse_cut(fields: dict[str, Any], chosen: int | None) -> Utterance:
    """Of a cut with several channels, the `chosen` one has only its own supervisions' words."""
    start, duration = _seconds(fields, "start"), _seconds(fields, "duration")
    channels = _lhotse_channels(fields)
    utterance = _lhotse_recording(fields["recording"], channels)
    supervisions = [each for each in fields.get("supervisions") or () if each.get("text") is not None]
    supervisions.sort(key=lambda each: _seconds(each, "start"))
    has_text = bool(supervisions)
    if len(channels) > 1 and chosen is not None and chosen < len(channels):
        source = next(each for each in fields["recording"]["sources"] if channels[0] in each["channels"])
        channels = [source["channels"][chosen]]
        supervisions = [each for each in supervisions if _is_on(each, channels)]
    faults = (_supervision_fault(each, duration, channels) for each in supervisions if each["text"].strip())
    return utterance._replace(
        key=str(fields["id"]),
        recording=utterance.key,
        text=" ".join(each["text"] for each in supervisions) if has_text else None,
        text_fault=next(filter(None, faults), None),
        start=start,
        end=start + duration,
    )


def _is_on(supervision: dict[str, Any], channels: list[int]) -> bool:
    own = _lhotse_channels(supervision)
    return not own or not channels or not set(own).isdisjoint(channels)


def _supervision_fault(supervision: dict[str, Any], duration: float, channels: list[int]) -> str | None:
    name, start = f"its supervision {supervision.get('id')!r:.80}", _seconds(supervision, "start")
    end = start + _seconds(supervision, "duration")
    if not (start >= -_OVERHANG and end <= duration + _OVERHANG):
        return (
            f"{name} runs from {start:g} to {end:g} s of a {duration:g} s cut, so not all of its words "
            "are in the audio; cut with lhotse's trim_to_supervisions(keep_overlapping=False)"
        )
    if not _is_on(supervision, channels):
        return f"{name} is on channel {supervision['channel']}, which the cut lacks; filter its supervisions"
    return None


def _lhotse_recording(fields: dict[str, Any], wanted: list[int]) -> Utterance:
    """A recording's channels may lie in several files."""
    if fields.get("transforms"):
        raise BadUtterance("its recording has transforms; have lhotse save its audio first")
    sources = [each for each in fields["sources"] if set(wanted) <= set(each["channels"])]
    if len(sources) != 1 or 1 < len(wanted) < len(sources[0]["channels"]):
        raise BadUtterance("its channels are neither one channel nor all of one file")
    source = sources[0]
    if source["type"] not in ("file", "command"):
        raise BadUtterance(f"its source is of type {source['type']!r}; only files and commands are read")
    location = source["source"] + " |" if source["type"] == "command" else source["source"]
    in_file = source["channels"].index(wanted[0]) if len(wanted) == 1 else None
    return Utterance(str(fields["id"]), location, None, channel=in_file)


def as_key_word(name: str) -> str:
    """A key is one word of UTF-8, which a file's name need not be."""
    return re.sub(r"[\0- ]", "_", name.encode(errors="replace").decode())


def with_keys(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Those without a key are named after their file and, if it holds several, their start in ms."""
    counts = Counter(utterance.location for utterance in utterances if not utterance.key)
    names = _file_names(list(counts))

    def named(utterance: Utterance) -> Utterance:
        key = names[utterance.location]
        if counts[utterance.location] > 1 and not utterance.is_whole:
            key += f"-{round(1000 * utterance.start):08}"
        return utterance._replace(key=key, recording=names[utterance.location])

    return [utterance if utterance.key else named(utterance) for utterance in utterances]


def _file_names(locations: Sequence[str]) -> dict[str, str]:
    """Each file's stem. Files that share one get as much of their paths as tells them apart."""
    by_stem = defaultdict(list)
    for location in locations:
        by_stem[as_key_word(uncompressed(Path(location)).stem)].append(location)
    names: dict[str, str] = {}
    for stem, namesakes in by_stem.items():
        names |= _told_apart(namesakes) if len(namesakes) > 1 else {namesakes[0]: stem}
    if shared := [location for group in by_stem.values() if len(group) > 1 for location in group]:
        log.info(
            "%s files share names, so have longer keys, such as %s", f"{len(shared):,}", names[shared[0]]
        )
    return names


def _told_apart(locations: Sequence[str]) -> dict[str, str]:
    paths = [os.path.abspath(location) for location in locations]  # noqa: PTH100 (links keep their names)
    folder = os.path.commonpath([Path(path).parent for path in paths])
    names = [os.path.relpath(path, folder) for path in paths]
    without_suffixes = [name.removesuffix(Path(name).suffix) for name in names]
    if len(set(without_suffixes)) == len(set(names)):
        names = without_suffixes
    return dict(zip(locations, map(as_key_word, names), strict=True))
