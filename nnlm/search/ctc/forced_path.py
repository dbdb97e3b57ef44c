"""CTC's likeliest path through a known transcript, and the times of its words.

The table of all frames and states is never filled.
State 2k + 1 is label k, and the even states are the blanks around the labels. A narrow search first finds
some path. The exact search then drops each state that would stay behind that path even if it had the best
symbol of every later frame. So it never drops the best path, and the better the transcript matches, the
fewer states it keeps.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.formats.ctm import CtmWord
from nnlm.formats.problems import BadUtterance

_BLOCK = 256  # frames from one pruning to the next
_NARROW = 1024  # states that the first search keeps on each side of its best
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


def forced_path(log_probs: HostArray, labels: HostArray, blank: int = 0) -> HostArray:
    """For each frame, which of the labels it belongs to, or -1 for a blank.

    log_probs is [frames, symbols], and `labels` are its columns. A refusal's message follows the key.
    """
    if len(log_probs) < (needed := frames_needed(labels)):
        raise BadUtterance(f"has {len(log_probs):,} frames, and its transcript needs {needed:,}")
    if np.isnan(log_probs.max(initial=0)):
        raise BadUtterance("has NaN among the model's outputs")
    states = _Trellis(log_probs, labels, blank).best_states()
    return np.where(states % 2, states // 2, -1)


def _word_ranges(symbols: Sequence[str], spell: Callable[[Iterable[str]], list[str]]) -> Iterator[slice]:
    """Each word's symbols, without those that only separate words."""
    start = stop = 0
    for index, symbol in enumerate(symbols):
        if not spell([symbol]):
            continue
        if start == stop:
            start = index
        elif len(spell(symbols[stop - 1 : index + 1])) > len(spell(symbols[stop - 1 : stop])):
            yield slice(start, stop)
            start = index
        stop = index + 1
    if stop > start:
        yield slice(start, stop)


def timed_words(
    log_probs: HostArray,
    labels: HostArray,
    symbols: Sequence[str],
    spell: Callable[[Iterable[str]], list[str]],
    frame_seconds: float,
    blank: int = 0,
) -> list[CtmWord]:
    """`symbols` names each of the labels, and `spell` makes words of symbols.

    A word lasts from its first symbol's first frame to its last one's last. Its confidence is the mean of its
    symbols' highest posteriors.
    """
    path = forced_path(log_probs, labels, blank)
    frames = np.flatnonzero(path >= 0)
    owners = path[frames]
    bounds = np.searchsorted(owners, np.arange(len(labels) + 1))  # each label's part of `frames`
    peaks = np.zeros(len(labels))
    np.maximum.at(peaks, owners, np.exp(log_probs[frames, labels[owners]]))
    words = []
    for own in _word_ranges(symbols, spell):
        start, stop = int(frames[bounds[own.start]]), int(frames[bounds[own.stop] - 1]) + 1
        word, confidence = "".join(spell(symbols[own])), min(1.0, float(peaks[own].mean()))
        words.append(CtmWord(word, start * frame_seconds, (stop - start) * frame_seconds, confidence))
    return words


def viterbi(frames: HostArray, columns: HostArray, skips: HostArray, rows: HostArray) -> None:
    """Compiled: from the states' scores in rows[0], those after each frame.

    State 2k is the blank before label k, and the blank is column 0 of `frames`. skips[k] is 0 if label k may
    follow the one before without a blank, and else -inf. The rows are used in turn, so two are enough.
    """
    for time in range(len(frames)):
        frame, old, new = frames[time], rows[time % len(rows)], rows[(time + 1) % len(rows)]
        in_blank, label_before = frame[0], -math.inf
        for k in range(len(columns)):
            blank, label = old[2 * k], old[2 * k + 1]
            new[2 * k] = max(blank, label_before) + in_blank
            new[2 * k + 1] = max(label, blank, label_before + skips[k]) + frame[columns[k]]
            label_before = label


@final
class _Trellis:
    def __init__(self, log_probs: HostArray, labels: HostArray, blank: int) -> None:
        # One more frame, in which all symbols score 0, takes every whole path to the last blank.
        used, columns = np.unique(labels, return_inverse=True)
        self._frames = np.zeros((len(log_probs) + 1, 1 + len(used)), log_probs.dtype)
        np.maximum(log_probs[:, [blank, *used]], _NEVER, out=self._frames[:-1])
        self._best_sums = np.append(0, self._frames.max(axis=1).cumsum(dtype=np.float64))

        # The kernel takes pairs of a blank and a label, so the last blank gets a label that leads nowhere.
        self._columns = np.append(columns + 1, 0).astype(np.uint32)
        repeats = np.diff(self._columns, prepend=0) == 0
        self._skips = np.where(repeats, -np.inf, 0)
        # From one state to a later one, a path takes at least as many frames as their ranks differ by.
        self._ranks = (np.cumsum(1 + repeats)[:, None] - [1, 0]).ravel()
        self._last_blank = 2 * len(labels)
        self._ranks[self._last_blank] = self._ranks[-1]
        self._states = np.empty(len(self._frames), np.int64)

    def best_states(self) -> HostArray:
        start, goal = _Band(0, 0, np.zeros(1)), _Goal(len(self._frames), self._last_blank, -np.inf)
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
        highest = min(band.first + len(scores) - 1 + 2 * len(frames), goal.state)
        pairs = slice(band.first // 2, highest // 2 + 1)
        rows = np.full((count, 2 * (pairs.stop - pairs.start)), -np.inf)
        rows[0, band.first % 2 :][: len(scores)] = scores
        bind(__name__, "viterbi", frames, self._columns[pairs], self._skips[pairs], rows)()
        return 2 * pairs.start, rows

    def _after_block(self, band: _Band, goal: _Goal) -> _Band:
        if len(band.scores) > 2 * _MOST_LABELS:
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
            may_skip = state % 2 and self._skips.item(state // 2) == 0
            sources = range(state - first, max(-1, state - first - (3 if may_skip else 2)), -1)
            state = first + max(sources, key=rows[frame - band.frame].item)
        return state
