"""Writing a detector's events, in forms that `formats/regions.py` reads back."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from nnlm.errors import InputError, option
from nnlm.files import format_suffix
from nnlm.formats.ctm import CtmWord, ctm_lines, nist_channel
from nnlm.outputs import EVENT_FORMATS

# Other programs would take plain lines under these for a damaged file.
_OTHER_SUFFIXES = (
    "stm uem lab textgrid eaf srt vtt json jsonl xml yaml yml xls xlsx ods parquet "
    "h5 hdf5 npy npz ark scp wav flac mp3 ogg opus png svg pdf"
)


def events_format(output: Path, given: str | None) -> str:
    """Return the given format, or the one for the suffix. A suffix that names no format takes plain lines."""
    suffix = format_suffix(output).removeprefix(".")
    if not given and suffix in _OTHER_SUFFIXES.split():
        raise InputError(
            f"{output}: events can't be written as .{suffix}; use .txt, .rttm, .ctm, .csv or .tsv, or give "
            f"{option('format')}. For JSON, run `nnlm detect --json` without {option('output')}"
        )
    return given or (suffix if suffix in EVENT_FORMATS else "plain")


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
    cells = key, f"{start:.3f}", f"{end:.3f}", label, f"{score:.3f}"
    if key.startswith(("#", ";;")):  # which would be read back as a comment
        return '"' + key.replace('"', '""') + '"' + _row(form, ("", *cells[1:]))
    return " ".join(cells) + "\n" if form == "plain" else _row(form, cells)


def _row(form: str, cells: Iterable[str]) -> str:
    delimiter = {"csv": ",", "tsv": "\t"}.get(form, " ")
    csv.writer(row := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(cells)
    return row.getvalue()
