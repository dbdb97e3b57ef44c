"""Where a transcript's symbols and words lie in time, by CTC's likeliest path."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.formats.ctm import CtmWord
from nnlm.search.ctc.forced_path import forced_path


def _word_ranges(symbols: Sequence[str], spell: Callable[[Iterable[str]], list[str]]) -> Iterator[slice]:
    """Each word's symbols, without those that only part words."""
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
