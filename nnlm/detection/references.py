"""The right answers of a detector: regions of time, or a label for each clip."""

import logging
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import ClassVar, final

from nnlm.data.speech.annotations import Annotations, Marks
from nnlm.data.speech.targets import match_keys, plain_files
from nnlm.detection.events import EventRules
from nnlm.errors import InputError, option, suggest
from nnlm.formats.labels import NO_LABEL, Region, Segment, common_spellings, read_labels
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import as_one_word, display_name
from nnlm.requests.base import as_paths
from nnlm.requests.inference import TruthOptions

log = logging.getLogger(__name__)

_PAST_THE_FRAMES = 0.05  # seconds of audio that may follow the last frame
_NOTHING = Marks([], [])


class GroundTruth(ABC):
    """First `match` them with the audio. With `allow_unmarked`, audio that they do not name holds nothing."""

    timed: ClassVar[bool]

    def __init__(self, name: str, allow_unmarked: bool) -> None:
        self._name, self._allow_unmarked = name, allow_unmarked
        self._marks: dict[str, Marks] = {}

    @abstractmethod
    def match(self, segments: Sequence[Segment]) -> None: ...

    def set_length(self, segment: Segment, seconds: float) -> None:  # noqa: B027 (clips have no times)
        """Call this before it is scored. A live stream gives infinity, and its length once it ends."""

    def of(self, key: str) -> Marks:
        return self._marks.get(key, _NOTHING)

    def _check_keys(self, unmarked: list[str], unused: Collection[str], total: int, hint: str = "") -> None:
        """Refuse recordings that have no answer, and warn of answers that have no recording."""
        if unmarked and not self._allow_unmarked:
            raise InputError(
                f"{self._name} does not name {len(unmarked):,} of the {total:,} recordings, such as "
                f"{unmarked[0]!r:.80}{hint}; if there is nothing to detect in those, "
                f"give {option('allow_unmarked', True)}"
            )
        if unused:
            keys = f"{len(unused)} of its keys, such as {min(unused)!r:.80}"
            log.warning("%s: %s, are not in the audio, and do not count", self._name, keys)


@final
class RegionTruth(GroundTruth):
    """With `region_label`, all regions have that, and are joined as the rules would join such events."""

    timed = True

    def __init__(self, options: TruthOptions, rules: EventRules) -> None:
        paths, labels, one_label = as_paths(options.references), rules.labels, options.region_label
        if one_label is not None and (one_label := as_one_word(one_label)) not in labels:
            raise InputError(
                f"{option('region_label', one_label)}: the model lacks it; {suggest(one_label, labels):.200}"
            )
        self._annotations = Annotations(
            paths, one_label, rules.min_gap, labels, rules.background, merged=rules.merged
        )
        for region in self._annotations.marked():
            _check_label(region, labels, f"to count every region as one label, give {option('region_label')}")
        super().__init__(self._annotations.name, options.allow_unmarked)

    def match(self, segments: Sequence[Segment]) -> None:
        unused = self._annotations.match({name for each in segments for name in each[:2] if name})
        unmarked = [each.key for each in segments if not self._annotations.has(each)]
        self._check_keys(unmarked, unused, len(segments))

    def set_length(self, segment: Segment, seconds: float) -> None:
        try:
            regions, unscored = self._annotations.of(segment, seconds, math.inf, _PAST_THE_FRAMES)
        except BadUtterance as error:
            raise InputError(f"{segment.key!r:.80}: {error}") from None
        starts = [each.start for each in unscored]

        def is_scored(region: Region) -> bool:
            before = bisect_right(starts, region.start)
            return not before or unscored[before - 1].end < region.end

        self._marks[segment.key] = Marks(list(filter(is_scored, regions)), unscored)


@final
class ClipTruth(GroundTruth):
    """It reads `key label` lines. The label is somewhere in the clip."""

    timed = False

    def __init__(self, options: TruthOptions, rules: EventRules) -> None:
        paths, labels, background = as_paths(options.labels), rules.labels, rules.background
        super().__init__(", ".join(map(display_name, paths)), options.allow_unmarked)
        self._given: dict[str, Marks] = {}
        entries = [entry for file in plain_files(paths) for entry in read_labels(file)]
        known = {*labels, *rules.merged, background}
        spellings = common_spellings((as_one_word(entry.value) for entry in entries), known)
        for key, value, where in entries:
            if key in self._given:
                raise InputError(f"{where}: the key {key!r:.80} is repeated; give it one label")
            label = spellings[as_one_word(value)]
            region = Region(0, math.inf, rules.merged.get(label, label), where)
            self._given[key] = _NOTHING if region.label in (background, NO_LABEL) else Marks([region], [])
            if self._given[key].regions:
                _check_label(region, labels, f"write 'key label', with {NO_LABEL} for a clip that has none")

    def match(self, segments: Sequence[Segment]) -> None:
        """A list of keywords need not name the other audio, unless it seems to have misspelled some."""
        matches = match_keys(self._given, {each.key for each in segments}, self._name)
        for spelling, key in matches.items():
            if key in self._marks:
                raise InputError(
                    f"{self._name} names {key!r:.80} twice, once as {spelling!r:.80}; give it one label"
                )
            self._marks[key] = self._given[spelling]
        if unused := self._given.keys() - matches.keys():
            unmarked = [each.key for each in segments if each.key not in self._marks]
            hint = f", and its key {min(unused)!r:.80} has no audio"
            self._check_keys(unmarked, unused, len(segments), hint)


def _check_label(region: Region, labels: Sequence[str], fix: str) -> None:
    if region.label not in labels:
        known = ", ".join(labels)
        raise InputError(
            f"{region.where}: the model detects {known:.200}, and not {region.label!r:.80}; {fix}"
        )
