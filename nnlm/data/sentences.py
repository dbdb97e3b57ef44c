"""Text a line at a time. In scoring, unlike in a corpus, an empty line is a sentence."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.text import END, START, display_name, read_blocks
from nnlm.errors import InputError

MAX_LINE_BYTES = 1 << 24


def split_words(line: str) -> list[str]:
    """At ASCII whitespace only."""
    return re.findall(r"\S+", line, re.ASCII)


def without_markers(words: list[str]) -> list[str]:
    words = words[words[:1] == [START] :]
    return words[:-1] if words[-1:] == [END] else words


def read_lines(path: Path) -> Iterator[list[str]]:
    """Batches of the lines that have arrived, so that a pipe is answered without waiting for its end."""
    unfinished: list[bytes] = []
    line = 1
    for block in read_blocks(path):
        whole, newline, rest = block.rpartition(b"\n")
        if sum(map(len, unfinished)) + len(block.partition(b"\n")[0]) > MAX_LINE_BYTES:
            raise InputError(
                f"{display_name(path)}, line {line}: over {MAX_LINE_BYTES >> 20} MiB; break it up. "
                "Only the text of prepare, train and eval may have lines of any length"
            )
        line += block.count(b"\n")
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
