"""Text a line at a time, for scoring. Unlike in a corpus, an empty line is a sentence."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.text import END, START, read_blocks


def split_words(line: str) -> list[str]:
    """At ASCII whitespace only."""
    return re.findall(r"\S+", line, re.ASCII)


def without_markers(words: list[str]) -> list[str]:
    words = words[words[:1] == [START] :]
    return words[:-1] if words[-1:] == [END] else words


def read_lines(path: Path) -> Iterator[list[str]]:
    """Batches of the lines that have arrived, so that a pipe is answered without waiting for its end."""
    unfinished: list[bytes] = []
    for block in read_blocks(path):
        whole, newline, rest = block.rpartition(b"\n")
        if newline:
            yield b"".join([*unfinished, whole]).decode().split("\n")
            unfinished = []
        unfinished.append(rest)
    if any(unfinished):
        yield [b"".join(unfinished).decode()]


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
