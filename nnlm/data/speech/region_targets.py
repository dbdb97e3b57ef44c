"""Regions of time as a label for each frame."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.annotations import Annotations, Marks
from nnlm.data.speech.extraction import Extent
from nnlm.data.speech.recordings import Utterance
from nnlm.errors import InputError
from nnlm.formats.labels import NO_LABEL
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.formats.regions import UNSCORED
from nnlm.formats.text import as_one_word

_ROUNDING = 1e-6
_DONT_CARE = -1


@final
class RegionTargets:
    def __init__(self, paths: Sequence[Path], label: str | None, allow_unmarked: bool = False) -> None:
        """With `label`, all regions have that one, and so they may overlap."""
        self._annotations = Annotations(paths, label and as_one_word(label))
        for region in self._annotations.marked():
            if region.start == region.end and not region.channel:  # NIST's words may be rounded to nothing
                raise InputError(f"{region.description} is a point, which marks no frame; give it an end")
        self.vocabulary = [NO_LABEL, *sorted({each.label for each in self._annotations.marked()})]
        self._ids = {label: index for index, label in enumerate(self.vocabulary)} | {UNSCORED: _DONT_CARE}
        self._allow_unmarked, self._unmarked = allow_unmarked, 0

    def note_unmatched(
        self, utterances: Sequence[Utterance], keys: Collection[str], problems: Problems
    ) -> None:
        """`keys` are those of all utterances, with the ones that are among the problems already."""
        known = {*keys, *(each.recording for each in utterances if each.recording)}
        for key, where in self._annotations.match(known).items():
            problems.add(key, where, "it is not among the inputs")

    def check(self, utterance: Utterance, extent: Extent) -> None:
        self._marks(utterance, extent)

    def labels(self, utterance: Utterance, extent: Extent, shift: float) -> NDArray[np.int32]:
        """Frame t stands for the `shift` seconds from t * shift on, and has the label of their middle."""
        ids, (regions, unscored) = np.zeros(extent.frames, np.int32), self._marks(utterance, extent)
        for region in *regions, *unscored:
            first, stop = (max(0, int(np.ceil(time / shift - 0.5 - _ROUNDING))) for time in region[:2])
            ids[first:stop] = self._ids[region.label]
        self._unmarked += not regions
        return ids

    def summary(self) -> str:
        unmarked = f", all {NO_LABEL} in {self._unmarked:,} of the utterances" if self._unmarked else ""
        return f"frame labels of {len(self.vocabulary):,} symbols{unmarked}"

    def _marks(self, utterance: Utterance, extent: Extent) -> Marks:
        part = utterance.part
        if not self._annotations.has(part) and not self._allow_unmarked:
            raise BadUtterance(
                f"it is not in {self._annotations.name}; if nothing is heard in it, give the line "
                f"'{part.key} 0 0 {NO_LABEL}', or prepare it with --allow-unmarked"
            )
        return self._annotations.of(part, extent.seconds, extent.recording_seconds)
