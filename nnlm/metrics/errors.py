"""What counts as an error in a transcript."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, final

from nnlm.errors import InputError

ErrorUnit: TypeAlias = Literal["word", "char"]

_CHARACTER = re.compile(r"<[A-Za-z_]+>|\S")


def edit_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    from kaldialign import edit_distance

    return int(edit_distance(reference, hypothesis)["total"]) if reference else len(hypothesis)


@final
@dataclass(frozen=True)
class ErrorRules:
    unit: ErrorUnit = "word"
    ignore: Sequence[str] = ()  # words such as [laugh], which count on neither side
    fold_case: bool = False

    def __post_init__(self) -> None:
        if self.unit not in ("word", "char"):
            raise InputError(f"the error unit is '{self.unit}'; choose from word, char")
        if isinstance(self.ignore, str) or any(word.split() != [word] for word in self.ignore):
            raise InputError(f"ignore {self.ignore!r}: give each word to ignore by itself")

    @property
    def is_plain(self) -> bool:
        return self.unit == "word" and not self.ignore and not self.fold_case

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(self._folded, self.ignore))

    def _folded(self, word: str) -> str:
        return word.casefold() if self.fold_case else word

    def spoken(self, words: Iterable[str]) -> list[str]:
        """The words that are not ignored, as they were spelled."""
        return [word for word in words if self._folded(word) not in self._ignored]

    def units(self, words: Iterable[str]) -> list[str]:
        """What is compared: words, or characters without spaces. A tag such as <unk> is one character."""
        kept = list(map(self._folded, self.spoken(words)))
        return kept if self.unit == "word" else [unit for word in kept for unit in _CHARACTER.findall(word)]
