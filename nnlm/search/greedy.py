"""The words that an output's likeliest symbols make."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import StreamSpec
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.output import Task
from nnlm.layers.softmax import collapse
from nnlm.metrics.figures import spotted


def _transcript(parts: Iterable[HostArray]) -> Iterator[int]:
    before = 0
    for log_probs in parts:
        best = log_probs.argmax(axis=1)
        yield from collapse(best, before).tolist()
        before = best[-1]


def best_words(parts: Iterable[HostArray], task: Task, target: StreamSpec) -> Iterable[str]:
    """A sequence's transcript, its label, or each frame's class. `parts` are its log-probabilities."""
    symbols = target.symbols
    if task is Task.TRANSCRIPT:
        return target.transcript_units.words(symbols[index] for index in _transcript(parts))
    if task is Task.SEQUENCE_LABEL:
        total = sum((part.sum(axis=0, dtype=np.float64) for part in parts), np.float64(0))
        return [symbols[total.argmax()]] if total.ndim else []
    if task is Task.KEYWORD:
        peaks = reduce(np.maximum, (part.max(axis=0) for part in parts), np.full(len(symbols), -np.inf))
        return [symbols[spotted(peaks, symbols.index(NO_LABEL))]]
    return (symbols[index] for part in parts for index in part.argmax(axis=1))
