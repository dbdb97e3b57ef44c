"""Where a transcript's symbols and words lie in time, by CTC's likeliest path."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.formats.ctm import CtmWord

_MOVES_HELD = 1 << 26  # bytes. A longer utterance is worked out twice, a block of frames at a time
_IMPOSSIBLE = -1e30  # stands for a log-probability of -inf, so that such a path still beats no path


def frames_needed(labels: HostArray) -> int:
    """A blank must part two labels that are alike."""
    return len(labels) + int((labels[1:] == labels[:-1]).sum())


def forced_path(log_probs: HostArray, labels: HostArray, blank: int = 0) -> HostArray:
    """For each frame, which of the labels it belongs to, or -1 for a blank.

    log_probs is [frames, symbols], with at least `frames_needed`, and `labels` are its columns.
    """
    # State 2k + 1 is label k, and the even ones are the blanks around them.
    columns = np.full(2 * len(labels) + 1, blank)
    columns[1::2] = labels
    skip = np.full(len(columns), -np.inf)  # the cost of coming from two states back
    skip[3::2] = np.where(labels[1:] != labels[:-1], 0, -np.inf)

    def advance(scores: HostArray, frames: HostArray) -> tuple[HostArray, HostArray]:
        """The scores after these frames, and how many states back each frame's best way in starts."""
        moves, ways = np.empty((len(frames), len(columns)), np.int8), np.full((3, len(columns)), -np.inf)
        for move, frame in zip(moves, frames, strict=True):
            ways[0], ways[1, 1:], ways[2, 2:] = scores, scores[:-1], scores[:-2] + skip[2:]
            move[:] = ways.argmax(axis=0)
            scores = ways.max(axis=0) + np.maximum(frame.astype(np.float64), _IMPOSSIBLE)[columns]
        return scores, moves

    # 1. Forward, keeping the scores at the start of each block.
    size = max(1, _MOVES_HELD // len(columns))
    scores, moves = np.append(0, np.full(len(columns) - 1, -np.inf)), np.empty((0, 0), np.int8)
    starts = []
    for first in range(0, len(log_probs), size):
        starts.append((first, scores))
        scores, moves = advance(scores, log_probs[first : first + size])

    # 2. Backward, from the better of the two last states.
    state, states = len(columns) - 1 - int(scores[::-1][:2].argmax()), np.empty(len(log_probs), np.int64)
    for first, before in reversed(starts):
        if first + size < len(log_probs):
            _, moves = advance(before, log_probs[first : first + size])
        for frame in reversed(range(len(moves))):
            states[first + frame] = state
            state -= int(moves[frame, state])
    return np.where(states % 2, states // 2, -1)


def _word_ranges(symbols: Sequence[str], spell: Callable[[Iterable[str]], list[str]]) -> Iterator[slice]:
    """Each word's symbols, without those that only part words."""
    start = stop = 0
    for index, symbol in enumerate(symbols):
        if not spell([symbol]):
            continue
        if start == stop:
            start = index
        elif len(spell(symbols[start : index + 1])) > len(spell(symbols[start:stop])):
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
