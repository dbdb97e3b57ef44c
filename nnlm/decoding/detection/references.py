"""The right answers of a detector: regions of time, or a label for each clip."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import final

from nnlm.data.speech.target_files import find_table_files
from nnlm.errors import InputError, suggest
from nnlm.formats.kaldi_tables import read_table, split_specifier
from nnlm.formats.regions import (
    MAX_OVERSHOOT,
    NO_LABEL,
    Part,
    Region,
    describe_overlap,
    read_regions,
    regions_between,
    warn_of_shared_keys,
)
from nnlm.formats.text import as_one_word, display_name

log = logging.getLogger(__name__)

_PAST_THE_FRAMES = 0.05  # seconds of audio that may follow the last frame


@final
class References:
    """A recording that they do not name holds nothing. `timed` is false for the labels of whole clips."""

    def __init__(self, regions: Mapping[str, list[Region]], paths: Sequence[Path], timed: bool) -> None:
        self._regions, self._name, self.timed = regions, ", ".join(map(display_name, paths)), timed

    def of(self, key: str, label: str) -> list[Region]:
        """In order of time."""
        return [region for region in self._regions.get(key, ()) if region.label == label]

    def follow_parts(self, parts: Sequence[Part], seconds: Mapping[str, float]) -> None:
        """A part without regions of its own takes those of its recording. `seconds` has all heard keys."""
        if not self.timed:
            return
        warn_of_shared_keys(parts, self._regions)
        given = self._regions
        cut = [
            each
            for each in parts
            if each.key in seconds and each.key not in given and each.recording in given
        ]
        replaced = {each.recording for each in cut} - seconds.keys()
        self._regions = {key: regions for key, regions in given.items() if key not in replaced}
        for key, recording, start in cut:
            self._regions[key] = [
                each._replace(start=max(each.start - start, 0), end=min(each.end - start, seconds[key]))
                for each in regions_between(given[recording], start, start + seconds[key])
            ]

    def check_keys(self, keys: Sequence[str]) -> None:
        unheard = sorted(self._regions.keys() - set(keys))
        if len(unheard) == len(self._regions):
            raise InputError(
                f"{self._name} has keys like {unheard[0]!r:.80}, but the audio has only others, like "
                f"{min(keys, default='')!r:.80}; a file's key is its name less the suffix"
            )
        if unheard:
            log.warning(
                "%s: %d of its %d keys, such as %.80r, are not in the audio, and do not count",
                self._name,
                len(unheard),
                len(self._regions),
                unheard[0],
            )

    def check_length(self, key: str, seconds: float) -> None:
        for region in self._regions.get(key, ()) if self.timed else ():
            if region.end > seconds + _PAST_THE_FRAMES + MAX_OVERSHOOT:
                raise InputError(
                    f"{region.description} lies outside the {seconds:g} s of '{key}'; correct it"
                )


def timed_references(
    paths: Sequence[Path], labels: Sequence[str], background: str, one_label: str | None
) -> References:
    """With `one_label`, all regions have that, and those that overlap are joined."""
    if one_label is not None and (one_label := as_one_word(one_label)) not in labels:
        raise InputError(f"--region-label {one_label}: the model lacks it; {suggest(one_label, labels):.200}")
    found: dict[str, list[Region]] = {}
    for file in _files(paths):
        for key, regions in read_regions(file).items():
            marked = [each for each in regions if each.label not in (background, NO_LABEL)]
            found.setdefault(key, []).extend(each._replace(label=one_label or each.label) for each in marked)
    for regions in found.values():
        regions[:] = _joined(sorted(regions)) if one_label else sorted(regions)
        for region in regions:
            _check_label(region, labels, "to count every region as one label, give --region-label")
        if overlap := describe_overlap(regions):
            raise InputError(overlap)
    return References(found, paths, timed=True)


def clip_references(paths: Sequence[Path], labels: Sequence[str], background: str) -> References:
    """`key label` lines. The label is somewhere in the clip."""
    found: dict[str, list[Region]] = {}
    for entry in (entry for file in _files(paths) for entry in read_table(file)):
        if entry.key in found:
            raise InputError(f"{entry.where}: the key {entry.key!r:.80} is repeated; give it one label")
        region = Region(0, math.inf, as_one_word(entry.value), entry.where)
        found[entry.key] = [] if region.label in (background, NO_LABEL) else [region]
        if found[entry.key]:
            _check_label(region, labels, f"write 'key label', with {NO_LABEL} for a clip that has none")
    return References(found, paths, timed=False)


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    return (Path(split_specifier(file)[1]) for path in paths for file in find_table_files(path))


def _joined(regions: Sequence[Region]) -> list[Region]:
    joined: list[Region] = []
    for region in regions:
        if joined and region.start < joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, region.end))
        else:
            joined.append(region)
    return joined


def _check_label(region: Region, labels: Sequence[str], mend: str) -> None:
    if region.label not in labels:
        known = ", ".join(labels)
        raise InputError(
            f"{region.where}: the model detects {known:.200}, and not {region.label!r:.80}; {mend}"
        )
