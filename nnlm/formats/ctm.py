"""Writing words and events with their times: as CTM, other forms of regions, or Kaldi's segments."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, get_args

from nnlm.errors import InputError, option
from nnlm.files import format_suffix, uncompressed
from nnlm.formats.labels import NO_END, Segment
from nnlm.formats.text import as_one_word, guarded_cell
from nnlm.requests.inference import EventFormat

# Other programs would take plain lines under these for a damaged file.
_OTHER_SUFFIXES = (
    "stm uem lab textgrid eaf srt vtt json jsonl xml yaml yml xls xlsx ods parquet "
    "h5 hdf5 npy npz ark scp wav flac mp3 ogg opus png svg pdf"
)


class CtmWord(NamedTuple):
    word: str
    start: float  # seconds
    duration: float
    confidence: float  # from 0 to 1


def nist_channel(channel: int | None) -> int:
    """NIST counts channels from 1, and calls the mean of all 1 too."""
    return (channel or 0) + 1


def ctm_lines(key: str, words: Iterable[CtmWord], channel: int | None = None) -> str:
    """Return a line of `key channel start duration word confidence` for each word."""
    if key.encode().split() != [key.encode()]:
        raise InputError(f"the key {key!r} is empty or has a space, which CTM cannot hold; rename it")
    return "".join(
        f"{key} {nist_channel(channel)} {start:.3f} {duration:.3f} {as_one_word(word)} {confidence:.3f}\n"
        for word, start, duration, confidence in words
    )


def events_format(output: Path, given: str | None, has_starts: bool = False) -> str:
    """Return the given format, or the one for the suffix. A suffix that names no format takes plain lines."""
    suffix = format_suffix(output).removeprefix(".")
    if uncompressed(output).name == "segments":  # as in a Kaldi data folder
        suffix = "segments"
    if not given and suffix in _OTHER_SUFFIXES.split():
        raise InputError(
            f"{output}: events can't be written as .{suffix}; use .txt, .rttm, .ctm, .csv or .tsv, or give "
            f"{option('format')}. For JSON, run `nnlm detect --json` without {option('output')}"
        )
    form = given or (suffix if suffix in get_args(EventFormat) else "plain")
    if has_starts and form not in ("plain", "csv", "tsv"):
        raise InputError(
            f"{form} has no line for a start; leave out {option('starts')}, or use plain, csv or tsv"
        )
    return form


def events_header(form: str) -> str:
    return _row(form, ("key", "start", "end", "label", "score")) if form in ("csv", "tsv") else ""


def event_line(form: str, key: str, event: tuple[float, float, str, float], channel: int | None) -> str:
    start, end, label, score = event
    duration = round(end, 3) - round(start, 3)
    if form == "rttm":
        times = f"{start:.3f} {duration:.3f}"
        return f"SPEAKER {key} {nist_channel(channel)} {times} <NA> <NA> {label} {score:.3f} <NA>\n"
    if form == "ctm":
        return ctm_lines(key, [CtmWord(label, start, duration, score)], channel)
    if form != "plain":
        key, label = guarded_cell(key), guarded_cell(label)
    cells = key, f"{start:.3f}", NO_END if end == math.inf else f"{end:.3f}", label, f"{score:.3f}"
    if key.startswith(("#", ";;")):  # which would be read back as a comment
        return '"' + key.replace('"', '""') + '"' + _row(form, ("", *cells[1:]))
    return " ".join(cells) + "\n" if form == "plain" else _row(form, cells)


def segment_line(name: str, within: Segment, start: float, end: float) -> str:
    """Kaldi counts times from the start of the whole recording, and channels from 0."""
    times = f"{within.start + start:.3f} {within.start + end:.3f}"
    channel = "" if within.channel is None else f" {within.channel}"
    return f"{name} {within.recording or within.key} {times}{channel}\n"


def _row(form: str, cells: Iterable[str]) -> str:
    delimiter = {"csv": ",", "tsv": "\t"}.get(form, " ")
    csv.writer(row := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(cells)
    return row.getvalue()
