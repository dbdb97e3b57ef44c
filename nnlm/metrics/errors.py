"""What counts as an error in a transcript."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, final, get_args

from nnlm.errors import InputError
from nnlm.formats.text import UNSPACED_SCRIPT

ErrorUnit: TypeAlias = Literal["auto", "word", "char"]

_TAG, _UNSPACED = "<[A-Za-z_]+>", UNSPACED_SCRIPT.pattern
_UNITS = {
    "auto": re.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})\S)+"),
    "word": re.compile(r"\S+"),
    "char": re.compile(rf"{_TAG}|\S"),
}


def edit_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    # With a hint it searches a band that widens as needed, so a long, good transcript costs little.
    return Levenshtein.distance(reference, hypothesis, score_hint=32)


@final
@dataclass(frozen=True)
class ErrorRules:
    """The unit `auto` is the character in scripts without spaces, and the word in all others."""

    unit: ErrorUnit = "auto"
    ignore: Sequence[str] = ()  # words such as [laugh], which count on neither side
    fold_case: bool = False

    def __post_init__(self) -> None:
        if self.unit not in _UNITS:
            raise InputError(f"the error unit is '{self.unit}'; choose from {', '.join(get_args(ErrorUnit))}")
        if isinstance(self.ignore, str) or any(word.split() != [word] for word in self.ignore):
            raise InputError(f"ignore {self.ignore!r}: give each word to ignore by itself")

    @property
    def is_plain(self) -> bool:
        return self.unit != "char" and not self.ignore and not self.fold_case

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(self._compared, self.ignore))

    def _compared(self, text: str) -> str:
        """The one spelling of all that count as equal."""
        folded = unicodedata.normalize("NFD", text).casefold() if self.fold_case else text
        return unicodedata.normalize("NFC", folded)

    def spoken(self, words: Iterable[str]) -> list[str]:
        """The words that are not ignored, as they were spelled."""
        return [word for word in words if self._compared(word) not in self._ignored]

    def units(self, words: Iterable[str]) -> list[str]:
        """What is compared. Any of Unicode's spaces separates words, and a tag such as <unk> is one unit."""
        divided = self._compared(" ".join(words)).replace("\u200b", " ").split()
        kept = [word for word in divided if word not in self._ignored]
        return _UNITS[self.unit].findall(" ".join(kept))

    def unit_of(self, references: Iterable[str]) -> str:
        """For a report, what these sentences are counted in: `word`, `char`, or `mixed` for some of each."""
        if self.unit != "auto":
            return self.unit
        units = {unit for text in references for unit in self.units([text])}
        if not any(map(UNSPACED_SCRIPT.match, units)):
            return "word"
        return "char" if all(map(_UNITS["char"].fullmatch, units)) else "mixed"
