"""CTC's likeliest path through a known transcript.

Label k has three states: 3k is the blank before it, 3k + 1 is garbage before it, and 3k + 2 is the label.
Garbage takes any speech at a cost, and may be left out like the blank.

The table of all frames and states is never filled. A narrow search first finds some path. The exact search
then drops each state that would stay behind that path even if it had the best symbol of every later frame.
So it never drops the best path, and the better the transcript matches, the fewer states it keeps.
"""

import math
from itertools import pairwise
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.formats.problems import BadUtterance

BLANK, GARBAGE = -1, -2  # in a path, where the others are labels' positions
_GARBAGE_ENTRY = 10.0  # nats for each stretch of garbage, so that a word is not picked out of its middle
_GARBAGE_FRAME = 1.0  # nats behind the frame's best symbol, unless the blank is closer

_BLOCK = 256  # frames from one pruning to the next
_NARROW = 1536  # states that the first search keeps on each side of its best
_MOST_LABELS = 100_000  # that the exact search keeps at once, which bounds its time for each frame
_PARTS = 32  # scores are saved where each part of the frames starts, and the way back searches it again
_NEVER = -1e6  # in place of the log of zero, so that such a path still beats no path
_ROUNDING = 1e-9  # of a sum of scores, relative to its size


class _Band(NamedTuple):
    """After `frame` frames, the best paths' scores in the states from `first` on."""

    frame: int
    first: int
    scores: HostArray


class _Goal(NamedTuple):
    """A path is known to be in `state` after `frame` frames, with `score`."""

    frame: int
    state: int
    score: float


def frames_needed(labels: HostArray) -> int:
    """A blank must separate two labels that are alike."""
    return len(labels) + int((labels[1:] == labels[:-1]).sum())


def forced_path(
    log_probs: HostArray, labels: HostArray, gaps: HostArray, pause_costs: HostArray, blank: int = 0
) -> HostArray:
    """For each frame, which of the labels it belongs to, or BLANK or GARBAGE.

    log_probs is [frames, symbols], and `labels` are its columns. `gaps` is true before each label, and after
    the last, unless that place is inside a word. There garbage is forbidden, and a blank costs its frame's
    `pause_costs`. A refusal's message follows the key.
    """
    if len(log_probs) < (needed := frames_needed(labels)):
        raise BadUtterance(f"has {len(log_probs):,} frames, and its transcript needs {needed:,}")
    if np.isnan(log_probs.max(initial=0)):
        raise BadUtterance("has NaN among the model's outputs")
    label, kind = np.divmod(_Trellis(log_probs, labels, gaps, pause_costs, blank).best_states(), 3)
    return np.choose(kind, [BLANK, GARBAGE, np.where(label < len(labels), label, BLANK)])


def viterbi(
    frames: HostArray, columns: HostArray, skips: HostArray, entries: HostArray, rows: HostArray
) -> None:
    """Compiled: from the states' scores in rows[0], those after each frame.

    The first columns of `frames` are the blank, garbage, and the blank inside a word. skips[k] is the score
    of going straight from the label before to label k, and entries[k] that of entering its garbage: -inf
    inside a word. The rows are used in turn, so two are enough.
    """
    for time in range(len(frames)):
        frame, old, new = frames[time], rows[time % len(rows)], rows[(time + 1) % len(rows)]
        in_gap, in_garbage, in_word, label_before = frame[0], frame[1], frame[2], -math.inf
        for k in range(len(columns)):
            blank, garbage, label = old[3 * k], old[3 * k + 1], old[3 * k + 2]
            between = max(blank, label_before)
            new[3 * k] = between + (in_word if entries[k] == -math.inf else in_gap)
            new[3 * k + 1] = max(garbage, between + entries[k]) + in_garbage
            new[3 * k + 2] = max(label, garbage, blank, label_before + skips[k]) + frame[columns[k]]
            label_before = label


@final
class _Trellis:
    def __init__(
        self, log_probs: HostArray, labels: HostArray, gaps: HostArray, pause_costs: HostArray, blank: int
    ) -> None:
        # One more label, which is a blank, ends every path. One more frame, of zeros, leaves room for it.
        used, columns = np.unique(labels, return_inverse=True)
        self._frames = np.zeros((len(log_probs) + 1, 3 + len(used)), log_probs.dtype)
        heard = self._frames[:-1]
        np.maximum(log_probs[:, [blank, blank, blank, *used]], _NEVER, out=heard)
        np.maximum(heard[:, 1], log_probs.max(axis=1) - _GARBAGE_FRAME, out=heard[:, 1])
        heard[:, 2] -= pause_costs
        self._best_sums = np.append(0, self._frames.max(axis=1).cumsum(dtype=np.float64))

        self._columns = np.append(columns + 3, 0).astype(np.uint32)
        repeats = np.diff(self._columns, prepend=1) == 0
        self._skips, self._entries = np.where(repeats, -np.inf, 0), np.where(gaps, -_GARBAGE_ENTRY, -np.inf)
        # From one state to a later one, a path takes at least as many frames as their ranks differ by.
        self._ranks = (np.cumsum(1 + repeats)[:, None] - [1, 1, 0]).ravel()
        self._states = np.empty(len(self._frames), np.int64)

    def best_states(self) -> HostArray:
        start, goal = _Band(0, 0, np.zeros(1)), _Goal(len(self._frames), len(self._ranks) - 1, -np.inf)
        band = start
        while band.frame < goal.frame:
            band = self._after_block(band, goal)
            low = max(0, int(band.scores.argmax()) - _NARROW)
            band = _Band(band.frame, band.first + low, band.scores[low : low + 2 * _NARROW + 1])
        self._trace(start, goal._replace(score=band.scores.item(goal.state - band.first)))
        return self._states[:-1]

    def _rows(self, band: _Band, goal: _Goal, count: int) -> tuple[int, HostArray]:
        """Search the next block. Returns the first state, and `count` rows as the kernel leaves them."""
        frames = self._frames[band.frame : min(band.frame + _BLOCK, goal.frame)].astype(np.float64)
        scores = band.scores[: goal.state + 1 - band.first]
        highest = min(band.first + len(scores) - 1 + 3 * len(frames), goal.state)
        own = slice(band.first // 3, highest // 3 + 1)
        rows = np.full((count, 3 * (own.stop - own.start)), -np.inf)
        rows[0, band.first % 3 :][: len(scores)] = scores
        bind(__name__, "viterbi", frames, self._columns[own], self._skips[own], self._entries[own], rows)()
        return 3 * own.start, rows

    def _after_block(self, band: _Band, goal: _Goal) -> _Band:
        if len(band.scores) > 3 * _MOST_LABELS:
            raise BadUtterance(
                f"matches its transcript too badly for its length: over {_MOST_LABELS:,} symbols "
                f"could be the one at frame {band.frame:,}"
            )
        first, rows = self._rows(band, goal, 2)
        frame = min(band.frame + _BLOCK, goal.frame)
        scores = rows[(frame - band.frame) % 2, : goal.state + 1 - first]
        return self._pruned(_Band(frame, first, scores), goal)

    def _pruned(self, band: _Band, goal: _Goal) -> _Band:
        """Without the states at either end that cannot reach the goal in time, or not with its score."""
        frame, first, scores = band
        in_time = self._ranks[goal.state] - self._ranks[first : first + len(scores)] <= goal.frame - frame
        best_rest = self._best_sums[goal.frame] - self._best_sums[frame]
        floor = goal.score - best_rest - _ROUNDING * (1 + abs(goal.score))
        low, high = np.flatnonzero(in_time & (scores > floor))[[0, -1]].tolist()
        return _Band(frame, first + low, scores[low : high + 1].copy())

    def _trace(self, band: _Band, goal: _Goal) -> int:
        """Note the best path from the band to the goal, and return the state that it starts from."""
        band = self._pruned(band._replace(scores=band.scores[: goal.state + 1 - band.first]), goal)
        blocks = -(-(goal.frame - band.frame) // _BLOCK)
        if blocks == 1:
            return self._trace_block(band, goal)
        saved, part = [band], -(-blocks // _PARTS)
        for block in range(1, blocks + 1):
            band = self._after_block(band, goal)
            if block % part == 0 or block == blocks:
                saved.append(band)
        state = goal.state
        for end, start in pairwise(reversed(saved)):
            state = self._trace(start, _Goal(end.frame, state, end.scores.item(state - end.first)))
        return state

    def _trace_block(self, band: _Band, goal: _Goal) -> int:
        first, rows = self._rows(band, goal, goal.frame - band.frame + 1)
        state = goal.state
        for frame in reversed(range(band.frame, goal.frame)):
            self._states[frame] = state
            before = rows[frame - band.frame]
            ways = [
                (before.item(at - first) + score, at) for at, score in self._ways_into(state) if at >= first
            ]
            state = max(ways)[1]
        return state

    def _ways_into(self, state: int) -> list[tuple[int, float]]:
        """The kernel's moves: the states that lead to this one, each with the score of that move."""
        label, kind = divmod(state, 3)
        if kind == 0:
            return [(state, 0), (state - 1, 0)]
        if kind == 1:
            entry = self._entries.item(label)
            return [(state, 0), (state - 1, entry), (state - 2, entry)]
        return [(state, 0), (state - 1, 0), (state - 2, 0), (state - 3, self._skips.item(label))]
