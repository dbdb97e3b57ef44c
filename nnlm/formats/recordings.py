"""Which recording each utterance is part of, and the order in which they were spoken."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import TableEntry, find_table, read_keyed, require_keys

log = logging.getLogger(__name__)

_TIMED = re.compile(r"(.+)[-_.]([0-9]{5,18})[-_]([0-9]{5,18})")  # a start and an end: sw02001-A_000098-001156
_NUMBERED = re.compile(r"(.+)[-_.]([0-9]{1,18})")


class Place(NamedTuple):
    """Without times, `start` is any number that gives the order."""

    recording: str
    start: float
    end: float | None = None


def place_of_key(key: str) -> Place:
    """The place that an utterance's id suggests."""
    if (timed := _TIMED.fullmatch(key)) and len(timed[2]) == len(timed[3]) and timed[2] < timed[3]:
        return Place(timed[1], int(timed[2]))
    if numbered := _NUMBERED.fullmatch(key):
        return Place(numbered[1], int(numbered[2]))
    return Place(f"{key}/alone", 0)


def _place_of_segment(entry: TableEntry) -> Place:
    with suppress(ValueError):
        recording, first, last, *_ = entry.words()
        start, end = float(first), float(last)
        if math.isfinite(start):
            return Place(recording, start, end if math.isfinite(end) else None)
    raise InputError(
        f"{entry.where}: the key has {entry.value!r:.80}; "
        "write 'key recording start end', with seconds like 1.5"
    )


def stated_places(path: Path, segments: Path | None = None) -> dict[str, Place]:
    """What `segments` says, or that file in or beside `path`. It is only passed on, so may be bad."""
    segments = segments or find_table(path.parent if path.is_file() else path, "segments")
    if segments and segments.is_file():
        with suppress(InputError):
            return {key: _place_of_segment(entry) for key, entry in read_keyed(segments).items()}
    return {}


def find_recordings(
    origins: Mapping[str, str], path: Path, segments: Path | None = None, stated: Mapping[str, Place] = {}
) -> list[list[str]]:
    """List each recording's utterances in order: as `stated`, by `segments` or that file in `path`, or by id.

    If `path` is a file, a `segments` beside it may be another set's, so it counts only if it has these keys.
    """
    if not (segments or stated) and path.is_file() and (beside := find_table(path.parent, "segments")):
        segments = beside if origins.keys() <= read_keyed(beside).keys() else None
    if segments := segments or find_table(path, "segments"):
        entries = read_keyed(segments)
        require_keys(origins, entries, segments)
        stated = {key: _place_of_segment(entries[key]) for key in origins}
    places = {key: stated.get(key) or place_of_key(key) for key in origins}
    recordings = defaultdict(list)
    for key in sorted(places, key=lambda key: (places[key].recording, places[key].start, key)):
        recordings[places[key].recording].append(key)
    if len(places) > 1 and 2 * len(recordings) > len(places):
        log.warning(
            f"{segments or path}: its {len(places)} utterances seem to be of {len(recordings)} recordings, "
            "so there is little context; a file 'segments' in its folder says which belong together"
        )
    return list(recordings.values())
