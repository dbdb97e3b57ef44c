"""Which keyword, if any, a clip is taken to hold, its max-pooling loss, and whether clips are short."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, final

import numpy as np
from pydantic import ValidationError

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.short_clips import ShortClips, Surrounded
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.frontend import Frontend
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.output import Task
from nnlm.network.graph import Graph

_THRESHOLD = math.log(0.5)
_TOO_EARLY = -1e30  # for each frame, so that the last frame of a short clip is its best
_SHORT_SECONDS = 1.5  # a clip of this length has little beside its keyword


def short_clips(graph: Graph, parts: Sequence[AlignedExamples]) -> ShortClips | None:
    """Describe a spotter's clips, if most keywords' clips end before `earliest` or are short in seconds."""
    (name, output), features = next(iter(graph.outputs.items())), graph.framing
    is_spotter = len(graph.outputs) == 1 and graph.task(name) is Task.KEYWORD
    if not is_spotter or graph.needs.inputs != [FEATURES] or features.symbolic:
        return None
    none, earliest, found = graph.schema[output.stream].symbols.index(NO_LABEL), output.pooling().earliest, []
    for part in parts:
        filled = np.flatnonzero(lengths := np.diff(part.offsets))
        labels = part.readers[output.stream](filled, np.zeros_like(filled))
        found.append(lengths[filled[(labels >= 0) & (labels != none)]])
    clips, most = ShortClips(output.stream, none, np.concatenate(found), earliest, features), float(earliest)
    with suppress(ValidationError):  # only nnlm's own features say how long a frame is
        shift = Frontend.model_validate_json(features.frontend or "").frame_shift / 1000
        most = max(most, _SHORT_SECONDS / (shift * features.subsample))
    return clips if len(clips.lengths) and clips.typical <= most else None


def as_evaluated(graph: Graph, examples: Examples) -> Examples:
    """Short clips are judged in surroundings, or a spotter that needs their edges would seem to work."""
    clips = short_clips(graph, [examples]) if isinstance(examples, AlignedExamples) else None
    return Surrounded(examples, clips, None) if clips else examples


def spotted(peaks: HostArray, none: int) -> int:
    """The keyword with the highest peak, if that is over one half; otherwise the class `none`.

    `peaks` are each class's highest log-posterior in the clip.
    """
    keywords = peaks.copy()
    keywords[none] = -math.inf
    return int(keywords.argmax()) if keywords.max() > _THRESHOLD else none


class _Choice(NamedTuple):
    score: float  # by which it was chosen
    frame: int
    loss: float  # times the frame's error weight


@final
class PooledClip:
    """Follows a clip as its frames come, and chooses among them as `Ops.pool_targets` does."""

    def __init__(self, label: int, none: int, earliest: int) -> None:
        self.label, self._none, self._earliest = label, none, earliest
        self.peaks: HostArray = np.array(-math.inf)
        self._choices: dict[str, _Choice] = {}

    def add(self, frames: HostArray, log_probs: HostArray, weights: HostArray) -> None:
        self.peaks = np.maximum(self.peaks, log_probs.max(axis=0))
        own, allowed = log_probs[:, self.label], [self.label, self._none]
        if self.label != self._none:
            timely = np.where(frames < self._earliest, _TOO_EARLY * (self._earliest - frames), own)
            self._choose("best", frames, timely, -own * weights)
        if (rivals := np.delete(log_probs, allowed, axis=1)).size:
            self._choose("worst", frames, rivals.max(axis=1), -log_probs[:, allowed].max(axis=1) * weights)

    def _choose(self, role: str, frames: HostArray, scores: HostArray, losses: HostArray) -> None:
        at = int(scores.argmax())
        if role not in self._choices or scores[at] > self._choices[role].score:
            self._choices[role] = _Choice(float(scores[at]), int(frames[at]), float(losses[at]))

    def losses(self) -> list[float]:
        """Return a loss for each chosen frame. One that is both the best and the worst counts as the best."""
        chosen = (self._choices[role] for role in ("worst", "best") if role in self._choices)
        return list({each.frame: each.loss for each in chosen}.values())
