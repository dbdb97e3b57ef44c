"""Sentences to score. Unlike in a corpus, an empty line is a sentence."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray


@final
class SentenceExamples:
    """`following` holds each sentence's ids and then `</s>`, end to end."""

    def __init__(self, following: NDArray[np.int32], lengths: Sequence[int]) -> None:
        self.offsets: NDArray[np.int64] = np.cumsum([0, *lengths])
        self._next = following
        self._tokens = np.roll(following, 1)  # so each sentence starts with the </s> of the one before

    def fetch(self, sequence: NDArray[np.int64], frame: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        rows = self.offsets[sequence] + frame
        return {"tokens": self._tokens[rows], "next": self._next[rows]}
