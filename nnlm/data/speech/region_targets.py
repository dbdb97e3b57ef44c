"""Regions of time as a label for each frame."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.extraction import Extent
from nnlm.data.speech.recordings import Utterance
from nnlm.data.speech.target_files import find_table_files
from nnlm.errors import InputError
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.regions import (
    MAX_OVERSHOOT,
    NO_LABEL,
    Region,
    describe_overlap,
    read_regions,
    regions_between,
    warn_of_shared_keys,
)
from nnlm.formats.text import as_one_word, display_name

_ROUNDING = 1e-6


@final
class RegionTargets:
    """Regions are timed within the utterance of their key or, for a segment without any, its recording."""

    def __init__(self, paths: Sequence[Path], label: str | None) -> None:
        """With `label`, all regions have that one, and so they may overlap."""
        self._name, self._may_overlap = ", ".join(map(display_name, paths)), label is not None
        self._regions: dict[str, list[Region]] = {}
        for file in (file for path in paths for file in find_table_files(path)):
            for key, regions in read_regions(file).items():
                self._regions.setdefault(key, []).extend(regions)
        for regions in self._regions.values():
            if label is not None:
                regions[:] = [each._replace(label=as_one_word(label)) for each in regions if _is_marked(each)]
            regions.sort()
        labels = {each.label for regions in self._regions.values() for each in regions}
        self.vocabulary = [NO_LABEL, *sorted(labels - {NO_LABEL})]
        self._ids = {label: index for index, label in enumerate(self.vocabulary)}
        self._unmarked = 0

    def note_unmatched(
        self, utterances: Sequence[Utterance], keys: Collection[str], problems: Problems
    ) -> None:
        """`keys` are those of all utterances, with the ones that are among the problems already."""
        known = {*keys, *(each.recording for each in utterances)}
        if known and known.isdisjoint(self._regions):
            raise InputError(
                f"{self._name} has keys like {next(iter(self._regions))!r:.80}, but the inputs have only "
                f"others, like {min(keys, default='')!r:.80}; a file's key is its name less the suffix"
            )
        for key, regions in self._regions.items():
            if key not in known:
                problems.add(key, regions[0].where if regions else self._name, "it is not among the inputs")
        warn_of_shared_keys((each.part for each in utterances), self._regions)

    def check(self, utterance: Utterance, extent: Extent) -> None:
        self._within(utterance, extent)

    def labels(self, utterance: Utterance, extent: Extent, shift: float) -> NDArray[np.int32]:
        """Frame t stands for the `shift` seconds from t * shift on, and has the label of their middle."""
        ids, regions = np.zeros(extent.frames, np.int32), self._within(utterance, extent)
        for region in regions:
            first, stop = (max(0, int(np.ceil(time / shift - 0.5 - _ROUNDING))) for time in region[:2])
            ids[first:stop] = self._ids[region.label]
        self._unmarked += not regions
        return ids

    def summary(self) -> str:
        unmarked = f", all {NO_LABEL} in {self._unmarked:,} of the utterances" if self._unmarked else ""
        return f"frame labels of {len(self.vocabulary):,} symbols{unmarked}"

    def _within(self, utterance: Utterance, extent: Extent) -> list[Region]:
        """Those that reach into the utterance, timed from its start."""
        if utterance.key in self._regions:
            regions, start, seconds = self._regions[utterance.key], 0.0, extent.seconds
        else:
            regions = self._regions.get(utterance.recording, [])
            start, seconds = utterance.start, extent.recording_seconds
        for each in regions:
            if each.end > seconds + MAX_OVERSHOOT or seconds <= each.start < each.end:
                raise BadUtterance(f"{each.description} lies outside its {seconds:g} s of audio")
        regions = regions_between(regions, start, start + extent.seconds)
        if not self._may_overlap and (overlap := describe_overlap(regions)):
            raise BadUtterance(overlap)
        return [each._replace(start=each.start - start, end=each.end - start) for each in regions]


def _is_marked(region: Region) -> bool:
    return region.label != NO_LABEL
