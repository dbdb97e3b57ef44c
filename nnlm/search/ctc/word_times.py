"""The times and confidences of a transcript's words, from CTC's likeliest path through it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.formats.ctm import CtmWord
from nnlm.search.ctc.forced_path import GARBAGE, forced_path

Spell: TypeAlias = Callable[[Sequence[int]], list[str]]  # makes words of columns

_PAUSE = 0.5  # seconds without a symbol, which no word holds and which ends a stretch of speech
_PAUSE_COST = 20.0  # nats for each further second that a word is stretched over
_ADJOINING = 0.2  # seconds on each side of a word, in which more of it may be heard


class Word(NamedTuple):
    """A word's spelling, and its part of the labels."""

    text: str
    start: int
    stop: int


class Alignment(NamedTuple):
    words: list[CtmWord]
    passed_over: list[tuple[float, float]]  # the start and duration of each stretch of untranscribed speech


def _joins(first: int, second: int, spell: Spell) -> bool:
    """Whether the two symbols are parts of one word."""
    return len(spell([first])) == len(spell([second])) == len(spell([first, second])) == 1


def find_words(labels: Sequence[int], spell: Spell) -> Iterator[Word]:
    """Each word, without the symbols that only separate words."""
    start = stop = 0
    for index, label in enumerate(labels):
        if not spell([label]):
            continue
        if start == stop:
            start = index
        elif len(spell(labels[stop - 1 : index + 1])) > len(spell(labels[stop - 1 : stop])):
            yield Word("".join(spell(labels[start:stop])), start, stop)
            start = index
        stop = index + 1
    if stop > start:
        yield Word("".join(spell(labels[start:stop])), start, stop)


def align_words(
    log_probs: HostArray,
    labels: Sequence[int],
    words: Sequence[Word],
    spell: Spell,
    seconds: float,
    blank: int = 0,
) -> Alignment:
    """Align `labels`, which are columns of log_probs, whose frames are `seconds` apart.

    A label beyond the last column is a symbol that the recognizer lacks, and takes whatever is heard. Words
    that share a label divide their time evenly.
    """
    gaps, groups = np.ones(len(labels) + 1, bool), list[list[Word]]()
    for word in words:
        gaps[word.start + 1 : word.stop] = False
        if not groups or word.start >= groups[-1][-1].stop:
            groups.append([])
        groups[-1].append(word)
    path, timed = _Path(log_probs, np.array(labels, np.int64), gaps, spell, seconds, blank), list[CtmWord]()
    for group in groups:
        whole = path.timed(group[0]._replace(stop=group[-1].stop))
        part = whole.duration / len(group)
        timed += (
            CtmWord(word.text, whole.start + at * part, part, whole.confidence)
            for at, word in enumerate(group)
        )
    return Alignment(timed, path.passed_over())


@final
class _Path:
    def __init__(
        self,
        log_probs: HostArray,
        labels: HostArray,
        gaps: HostArray,
        spell: Spell,
        seconds: float,
        blank: int,
    ) -> None:
        self._spell, self._seconds, self._blank, self._labels = spell, seconds, blank, labels
        width, times = log_probs.shape[1], np.arange(len(log_probs))
        self._known, self._heard = labels < width, log_probs.argmax(axis=1)
        if not self._known.all():
            log_probs = np.column_stack([log_probs, np.delete(log_probs, blank, axis=1).max(axis=1)])
        columns = np.minimum(labels, width)
        silent = times - np.maximum.accumulate(np.where(self._heard == blank, -1, times))  # frames so far
        pause_costs = (silent * seconds > _PAUSE) * (_PAUSE_COST * seconds)
        self._path = forced_path(log_probs, columns, gaps, pause_costs, blank)

        best = log_probs[times, self._heard].astype(np.float64)
        # How far each frame falls short of its best symbol. Garbage counts as the blank.
        self._losses = best - log_probs[times, np.append(columns, [blank, blank])[self._path]]
        self._frames = np.flatnonzero(self._path >= 0)
        owners = self._path[self._frames]
        self._bounds = np.searchsorted(owners, np.arange(len(labels) + 1))  # each label's part of `_frames`
        self._peaks = np.maximum.reduceat(best[self._frames], self._bounds[:-1])

    def timed(self, word: Word) -> CtmWord:
        frames = self._frames[self._bounds[word.start] : self._bounds[word.stop]]
        start, stop = int(frames[0]), int(frames[-1]) + 1
        confidence, known = 0.0, self._known[word.start : word.stop]
        if known.any():
            loss = self._losses[start:stop].sum()
            loss += self._loss_beside(word.start, start, -1) + self._loss_beside(word.stop - 1, stop - 1, 1)
            confidence = math.exp(
                min(0, self._peaks[word.start : word.stop][known].sum() - loss) / known.sum()
            )
            pause = (int(np.diff(frames).max(initial=1)) - 1) * self._seconds
            confidence *= _PAUSE / max(_PAUSE, pause)
        return CtmWord(word.text, start * self._seconds, (stop - start) * self._seconds, confidence)

    def _loss_beside(self, edge: int, frame: int, step: int) -> float:
        """The loss from symbols that lengthen the word, as when "playing" is said for "play"."""
        loss, symbol = 0.0, int(self._labels[edge])
        for _ in range(round(_ADJOINING / self._seconds) if self._known[edge] else 0):
            frame += step
            if not 0 <= frame < len(self._path) or self._path[frame] >= 0:
                break
            if (heard := int(self._heard[frame])) != self._blank:
                first, second = (symbol, heard)[::step]
                if not _joins(first, second, self._spell):
                    break
                loss, symbol = loss + self._losses[frame], heard
        return loss

    def passed_over(self) -> list[tuple[float, float]]:
        garbage = (self._path == GARBAGE) & (self._heard != self._blank)
        spoken = [symbol for symbol in np.unique(self._heard[garbage]).tolist() if self._spell([symbol])]
        frames = np.flatnonzero(garbage & np.isin(self._heard, spoken))
        apart = (np.diff(frames) - 1) * self._seconds > _PAUSE
        apart |= np.diff(np.searchsorted(self._frames, frames)) > 0  # by a label
        runs = np.split(frames, np.flatnonzero(apart) + 1) if len(frames) else []
        return [(int(run[0]) * self._seconds, int(run[-1] + 1 - run[0]) * self._seconds) for run in runs]
