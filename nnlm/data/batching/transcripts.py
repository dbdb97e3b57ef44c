"""Transcripts as CTC reads them: written along an utterance's frames."""

from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Stream


@final
class Transcripts:
    """Frame i holds the class of label i, counted from 1, and the frames after the last label hold 0.

    An utterance holds -1, and has no loss, if it has more labels than frames or a symbol without a class.
    """

    def __init__(
        self, stream: Stream, ids: NDArray[np.int32] | None, classes: int, frames: NDArray[Any]
    ) -> None:
        self._stream, self._ids, self._classes = stream, ids, classes
        self._lengths = np.diff(stream.offsets)
        self.longest = int(np.minimum(self._lengths, frames).max())
        needed, self._unusable = self._lengths.copy(), self._lengths > frames
        start, before = 0, -1
        for block in stream.blocks():
            rows = np.arange(start, start + len(block))
            sequence = np.searchsorted(stream.offsets, rows, side="right") - 1
            repeated = (block == np.append(before, block[:-1])) & (rows > stream.offsets[sequence])
            np.add.at(needed, sequence[repeated], 1)  # a blank must come between the two
            self._unusable[sequence[self._model_ids(block) < 0]] = True
            start, before = start + len(block), block[-1]
        self.frames_needed = needed
        self.too_short = np.flatnonzero(needed > frames)

    def _model_ids(self, labels: NDArray[Any]) -> NDArray[Any]:
        return np.where(labels < self._classes, labels, -1) if self._ids is None else self._ids[labels]

    def read(self, sequence: NDArray[np.int64], frame: NDArray[np.int64]) -> NDArray[np.int32]:
        classes, labelled = np.zeros(len(frame), np.int32), frame < self._lengths[sequence]
        rows = (self._stream.offsets[sequence] + frame)[labelled]
        classes[labelled] = self._model_ids(self._stream.take(rows)) + 1
        classes[self._unusable[sequence]] = -1
        return classes

    def symbols(self, sequence: int) -> list[str] | None:
        """As the corpus spells them; None if the transcript has a -1."""
        labels = self._stream.take(np.arange(*self._stream.offsets[sequence : sequence + 2])).tolist()
        names = self._stream.vocabulary
        return None if -1 in labels else [names[label] if names else str(label) for label in labels]
