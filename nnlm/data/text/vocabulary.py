"""The symbols that a model knows, and the rules that choose them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnlm.data.text.units import SPACE
from nnlm.errors import InputError
from nnlm.formats.text import END, START, UNKNOWN, read_blocks, split_words

__all__ = ["END", "UNKNOWN", "Vocabulary", "VocabularyRule", "read_symbols", "repeated_word"]


class Vocabulary:
    """Words in the order of their ids. `</s>` and the unknown word are appended if they are missing."""

    def __init__(self, words: Iterable[str], unknown: str = UNKNOWN) -> None:
        self.words = list(words)
        self.words += [word for word in (END, unknown) if word not in self.words]
        self._ids = {word: index for index, word in enumerate(self.words)}
        if len(self._ids) < len(self.words):
            raise InputError(f"the vocabulary repeats {repeated_word(self.words)!r}; list each word once")
        self.end = self._ids[END]
        self.unknown = self._ids[unknown]

    def __len__(self) -> int:
        return len(self.words)

    def ids(self, words: Iterable[str]) -> NDArray[np.int32]:
        """The id of each word, or -1 where it is not in the vocabulary."""
        return np.fromiter(map(self._ids.get, words, itertools.repeat(-1)), np.int32)


@dataclass(frozen=True)
class VocabularyRule:
    """Which words to keep: by default, all. `size` counts `</s>` and the unknown word."""

    size: int | None = None
    min_count: int = 1
    file: Path | None = None
    unknown: str = UNKNOWN

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 3:
            raise InputError(f"the vocabulary size is {self.size}; give 3 or more: it counts </s> and <unk>")
        if self.min_count < 1:
            raise InputError(f"the minimum count is {self.min_count}; give 1 or more")
        if self.file is not None and (self.size is not None or self.min_count > 1):
            raise InputError("a vocabulary file is used as it is; give no size or minimum count with it")
        if split_words(self.unknown) != [self.unknown] or not self.unknown.isprintable():
            raise InputError(f"the unknown word is {self.unknown!r}; give one word, as the text spells it")
        if self.unknown in (START, END, SPACE):
            raise InputError(f"{self.unknown} has another meaning, so it cannot be the unknown word")

    def choose(self, words: Sequence[str], counts: NDArray[np.int64]) -> Vocabulary:
        """The two markers, then the words that size and count allow, by falling count; ties keep order."""
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= self.min_count)]
        kept = (words[index] for index in order.tolist() if words[index] not in (END, self.unknown))
        return Vocabulary([END, self.unknown, *kept][: self.size], self.unknown)


def repeated_word(words: Sequence[str]) -> str | None:
    return next((word for word, count in Counter(words).items() if count > 1), None)


def read_symbols(path: Path) -> list[str]:
    """Read one word a line, or a Kaldi table of `word id` lines, keeping the order or the ids."""
    content = b"".join(read_blocks(path))
    if re.search(rb"(?m)^\S+[ \t]+[0-9]+$", content):  # in a table, the symbol may itself be a space
        content = re.sub(rb"(?m)^ (?=[ \t][0-9]+$)", SPACE.encode(), content)
    lines = content.split(b"\n")
    rows = [(number, fields) for number, line in enumerate(lines, 1) if (fields := line.split())]
    if not rows:
        raise InputError(f"{path} lists no words; give one word a line")
    is_table = len(rows[0][1]) > 1
    words: dict[int, str] = {}
    line_of: dict[str, int] = {}
    for number, fields in rows:
        where, word = f"{path}, line {number}", fields[0].decode()
        if len(fields) != 1 + is_table or (is_table and not (fields[1].isdigit() and len(fields[1]) < 20)):
            found = b" ".join(fields).decode()[:60]
            raise InputError(f"{where}: found {found!r}; give one word on every line, or 'word id' on all")
        if line_of.setdefault(word, number) != number:
            raise InputError(f"{where}: {word!r} is also on line {line_of[word]}; list each word once")
        index = int(fields[1]) if is_table else len(words)
        if index in words or index >= len(rows):
            raise InputError(
                f"{where}: {word!r} has id {index}, but the ids must be 0 to {len(rows) - 1}, each once. "
                "If these are counts, or the ids don't matter, keep only the words: awk '{print $1}'"
            )
        words[index] = word
    return [words[index] for index in range(len(words))]
