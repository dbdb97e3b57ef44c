"""Which keyword, if any, a clip is taken to hold, and its max-pooling loss."""

import math
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray

_THRESHOLD = math.log(0.5)
_TOO_EARLY = -1e30  # for each frame, so that the last frame of a short clip is its best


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
class Clip:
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
        """One for each chosen frame. A frame that is both the best and the worst counts as the best."""
        chosen = (self._choices[role] for role in ("worst", "best") if role in self._choices)
        return list({each.frame: each.loss for each in chosen}.values())
