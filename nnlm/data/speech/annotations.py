"""Which regions of the user's files hold for an utterance. Training and scoring both ask here."""

import difflib
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, final

import numpy as np

from nnlm.data.speech.targets import match_keys, plain_files
from nnlm.errors import InputError, first_few, option
from nnlm.formats.labels import (
    NO_LABEL,
    SCORED,
    SPEECH,
    UNSCORED,
    Region,
    Segment,
    common_spellings,
    read_regions,
)
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import display_name

MAX_OVERSHOOT = 0.1  # seconds past a recording's end, which the last frame of a subsampling model may reach

_MAX_OVERLAP = 0.010001  # seconds, as when a start and a duration are each rounded
_NOT_MARKED = NO_LABEL, UNSCORED, SCORED
# What aligners and labellers call a pause. One label for all regions must not make speech of it.
_PAUSES = re.compile(r"<eps>|<sil>|!?sil|<silence>|\[silence]|non?[-_]?speech", re.IGNORECASE)
_SOUNDS = {SPEECH, "music", "noise"}  # a table with one of these names kinds of sound, and not speakers

log = logging.getLogger(__name__)


class Marks(NamedTuple):
    """An utterance's regions in order, timed from its start."""

    regions: list[Region]
    unscored: list[Region]


def _is_pause(region: Region) -> bool:
    """In NIST's files, which have channels, "silence" is a word like any other."""
    return bool(_PAUSES.fullmatch(region.label)) or (region.label.lower() == "silence" and not region.channel)


def _joined(regions: Iterable[Region], gap: float = 0.0) -> list[Region]:
    """Those that overlap, or are less than `gap` apart, become one."""
    result: list[Region] = []
    for region in sorted(regions):
        if result and region.start < result[-1].end + gap:
            result[-1] = result[-1]._replace(end=max(result[-1].end, region.end))
        else:
            result.append(region)
    return result


@final
class _Timeline:
    """Regions in order, in which those of any stretch are found by bisection."""

    def __init__(self, regions: list[Region]) -> None:
        self.regions = regions
        self._starts, self._ends = np.reshape([each[:2] for each in regions], (-1, 2)).T.copy()
        self._reached = np.maximum.accumulate(self._ends)

    def furthest(self) -> list[Region]:
        """The one that starts last, and the one that ends last."""
        if not self.regions:
            return []
        return [self.regions[-1], self.regions[self._reached.searchsorted(self._reached[-1])]]

    def cut(self, start: float, seconds: float) -> list[Region]:
        first, stop = self._reached.searchsorted(start), self._starts.searchsorted(start + seconds)
        reaches_in = (self._ends[first:stop] > start) | (self._starts[first:stop] >= start)
        return [
            each._replace(start=max(each.start - start, 0), end=min(each.end - start, seconds))
            for each in map(self.regions.__getitem__, first + np.flatnonzero(reaches_in))
        ]


@final
class Annotations:
    """With `one_label`, all regions have that, and those less than `gap` apart are joined.

    Labels are spelled as in `known`, if they are there. Regions labelled `background` mark nothing.
    For a model that `detects_speech`, neither do pauses, and speakers and words all become speech.
    `merged` gives new labels to some, whose regions are then joined in the same way.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        one_label: str | None,
        gap: float = 0.0,
        known: Collection[str] = (),
        background: str = NO_LABEL,
        detects_speech: bool = False,
        merged: Mapping[str, str] = {},
    ) -> None:
        self.name, self._one_label, self._gap = ", ".join(map(display_name, paths)), one_label, gap
        self._merged = merged
        self._regions: dict[str, list[Region]] = {}
        self._files_by_origin: dict[bool, Path] = {}  # by whether they have a channel 0
        files = list(plain_files(paths))
        for file in files:
            found = read_regions(file, may_be_empty=len(files) > 1)  # as a silent recording's own file is
            for key, regions in found.items():
                self._regions.setdefault(key, []).extend(regions)
            if numbers := {
                each.channel for own in found.values() for each in own if each.channel.isdecimal()
            }:
                self._files_by_origin["0" in numbers] = file
        if detects_speech and not one_label:
            self._take_as_speech(known)
        given = (each.label for regions in self._regions.values() for each in regions)
        spellings = common_spellings(given, {*known, *merged, background, *_NOT_MARKED})
        for regions in self._regions.values():
            regions[:] = [self._relabelled(each, spellings[each.label], background) for each in regions]
        if all(each.label == SCORED for regions in self._regions.values() for each in regions):
            raise InputError(f"{self.name} is UEM, which only says what is scored; give the regions too")
        self._channels = _channel_numbers({each.channel for own in self._regions.values() for each in own})
        self._timelines: dict[tuple[str, int | None], tuple[_Timeline, _Timeline]] = {}

    def _take_as_speech(self, known: Collection[str]) -> None:
        """Kinds of sound keep their labels, since music must not become speech."""
        for regions in self._regions.values():
            regions[:] = [each._replace(label=NO_LABEL) if _is_pause(each) else each for each in regions]
        spellings = common_spellings((each.label for each in self.marked()), {*known, *_SOUNDS})
        labels = set(spellings.values()).difference(_NOT_MARKED)
        in_tables = {spellings[each.label] for each in self.marked() if not each.channel} & labels
        if labels == {SPEECH}:
            self._one_label = SPEECH
        elif labels <= set(known) or in_tables & {*known, *_SOUNDS}:
            self._check_new(sorted(labels.difference(known)), known)
        elif len(in_tables) > 1:
            raise InputError(
                f"{self.name}: the labels {first_few(sorted(in_tables)):.200} could be speakers or kinds of "
                f"sound; give {option('region_label', SPEECH)} if all are speech, or else label the speech "
                f"'{SPEECH}'"
            )
        else:
            self._one_label = SPEECH
            if others := sorted(labels - {SPEECH, ""}):
                log.info("%s: these labels count as %s: %.200s", self.name, SPEECH, first_few(others))

    def _check_new(self, labels: list[str], known: Collection[str]) -> None:
        """A mistyped label would become a class, and take its speech away from `speech`."""
        for label in labels:
            if near := difflib.get_close_matches(unicodedata.normalize("NFKC", label), known, 1, 0.75):
                raise InputError(
                    f"{self.name}: the label {label!r:.80} is nearly the model's '{near[0]}'; "
                    "correct it, or give a new kind of sound a clearly different name"
                )
        if labels:
            log.warning("%s: the model will learn these new labels: %.200s", self.name, first_few(labels))

    def _relabelled(self, region: Region, label: str, background: str) -> Region:
        if (label := self._merged.get(label, label)) == background:
            label = NO_LABEL
        elif self._one_label and label not in (*_NOT_MARKED, self._one_label):
            label = NO_LABEL if _is_pause(region) else self._one_label
        elif not label:
            raise InputError(
                f"{region.description} has no label; write one, under the heading 'label' if there is a "
                f"header, or give {_one_label_option()}"
            )
        return region._replace(label=label)

    def marked(self) -> Iterator[Region]:
        return (each for own in self._regions.values() for each in own if each.label not in _NOT_MARKED)

    def match(self, keys: Collection[str]) -> dict[str, str]:
        """Take the keys of all utterances and recordings. Returns the files' other keys, with their lines."""
        matches = match_keys(self._regions, keys, self.name)
        given, self._regions = self._regions, {}
        for spelling, key in matches.items():
            self._regions.setdefault(key, []).extend(given[spelling])
        return {key: regions[0].where for key, regions in given.items() if key not in matches}

    def has(self, segment: Segment) -> bool:
        return segment.key in self._regions or segment.recording in self._regions

    def of(self, segment: Segment, seconds: float, recording_seconds: float, slack: float = 0.0) -> Marks:
        """Regions are timed within the utterance of their key or, for a segment without any, its recording.

        The utterance may last up to `slack` longer than `seconds`.
        """
        if self._has_its_own(segment, seconds + slack):
            # A segment's key stands for one channel already.
            channel = segment.channel if segment.recording in ("", segment.key) else None
            (marked, unscored), start, length = self._timelines_of(segment.key, channel), 0.0, seconds + slack
        else:
            marked, unscored = self._timelines_of(segment.recording, segment.channel)
            start, length = segment.start, recording_seconds
        for each in marked.furthest():
            if each.end > length + MAX_OVERSHOOT or length <= each.start < each.end:
                raise BadUtterance(f"{each.description} lies outside its {length:g} s of audio")
        for earlier, later in pairwise(regions := marked.cut(start, seconds)):
            if earlier.end - later.start > _MAX_OVERLAP:
                choice = f"choose a channel with {option('channel')}, or " * (
                    later.channel != earlier.channel
                )
                raise BadUtterance(
                    f"the region at {later.where} overlaps that at {earlier.where}; "
                    f"{choice}join them with {_one_label_option()}"
                )
        # The last frame of a subsampling model may reach past the end.
        return Marks(regions, unscored.cut(start, seconds + 1))

    def _has_its_own(self, segment: Segment, seconds: float) -> bool:
        """A manifest's only part of a file has the file's key, so its regions' times could be either's."""
        if segment.key not in self._regions or not segment.start or segment.key != segment.recording:
            return segment.key in self._regions
        regions = [each for each in self._regions[segment.key] if each.label != NO_LABEL]
        if regions and max(each.end for each in regions) <= seconds + MAX_OVERSHOOT:
            raise BadUtterance(
                f"its key names both a recording and the part from {segment.start:g} s on, so "
                f"{regions[0].description} may be timed in either; "
                f"give the part a key of its own with {option('segments')}"
            )
        return False

    def _timelines_of(self, key: str, channel: int | None) -> tuple[_Timeline, _Timeline]:
        """What is marked, and what is unscored."""
        if (key, channel) not in self._timelines:
            regions = self._on_channel(self._regions.get(key, []), channel)
            joined = {self._one_label, *self._merged.values()}.difference(_NOT_MARKED)
            marked = [each for each in regions if each.label not in joined and each.label not in _NOT_MARKED]
            for label in joined:
                marked += _joined((each for each in regions if each.label == label), self._gap)
            unscored = [each for each in regions if each.label == UNSCORED]
            if scored := _joined(each for each in regions if each.label == SCORED):
                starts, ends = (
                    [0, *(each.end for each in scored)],
                    [*(each.start for each in scored), math.inf],
                )
                unscored += [Region(*span, UNSCORED, "") for span in zip(starts, ends, strict=True)]
            self._timelines[key, channel] = (
                _Timeline(sorted(marked)),
                _Timeline(_joined(each for each in unscored if each.start < each.end)),
            )
        return self._timelines[key, channel]

    def _on_channel(self, regions: list[Region], channel: int | None) -> list[Region]:
        if channel is None or not any(each.channel for each in regions):
            return regions
        if len(self._files_by_origin) > 1:
            raise InputError(
                f"{self._files_by_origin[True]} counts channels from 0, and {self._files_by_origin[False]} "
                "may count them from 1; number them from 1 in all files, as NIST does"
            )
        if channel not in self._channels.values():
            raise InputError(
                f"the audio's channel {channel} is used, which NIST's formats call {channel + 1}, but "
                f"{self.name} has only the channels {', '.join(sorted(self._channels)):.80}; choose one of "
                "those or, if the regions hold for every channel, write NA in that column"
            )
        return [each for each in regions if not each.channel or self._channels[each.channel] == channel]


def _one_label_option() -> str:
    """Evaluation reads regions too, but has no such option."""
    return f"{option('region_label')} (of prepare and detect)"


def _channel_numbers(names: Collection[str]) -> dict[str, int | None]:
    """From 0. NIST counts from 1 or from A, and files that have a channel 0 from that."""
    first = 0 if "0" in names else 1
    letters = {letter: number for number, letter in enumerate("ABCDEFGH")}
    return {name: int(name[:9]) - first if name.isdecimal() else letters.get(name) for name in names if name}
