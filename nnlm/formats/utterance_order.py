"""Which utterances belong to one recording, and in what order they were spoken."""

import logging
import math
import re
from collections import defaultdict
from pathlib import Path

from nnlm.errors import InputError
from nnlm.formats.kaldi_tables import TableEntry

log = logging.getLogger(__name__)

_TIMED = re.compile(r"(.+)[-_.]([0-9]{5,18})[-_]([0-9]{5,18})")  # a start and an end: sw02001-A_000098-001156
_NUMBERED = re.compile(r"(.+)[-_.]([0-9]{1,18})")


def place_of_key(key: str) -> tuple[str, float]:
    """The recording that an utterance's id suggests, and its place there."""
    if (timed := _TIMED.fullmatch(key)) and len(timed[2]) == len(timed[3]) and timed[2] < timed[3]:
        return timed[1], int(timed[2])
    if numbered := _NUMBERED.fullmatch(key):
        return numbered[1], int(numbered[2])
    return f"{key} alone", 0


def place_of_segment(entry: TableEntry) -> tuple[str, float]:
    try:
        recording, first, last, *_ = entry.words()
        start, _ = float(first), float(last)
    except ValueError:
        start = math.nan
    if not math.isfinite(start):
        raise InputError(
            f"{entry.where}: the key has {entry.value!r:.80}; "
            "write 'key recording start end', with seconds like 1.5"
        )
    return recording, start


def in_recordings(places: dict[str, tuple[str, float]], source: Path) -> list[list[str]]:
    """Each recording's utterances, in order."""
    found = defaultdict(list)
    for key in sorted(places, key=lambda key: (places[key], key)):
        found[places[key][0]].append(key)
    if len(places) > 1 and 2 * len(found) > len(places):
        log.warning(
            "%s: its %d utterances seem to be of %d recordings, so there is little context; "
            "a file 'segments' in its folder says which belong together",
            source,
            len(places),
            len(found),
        )
    return list(found.values())
