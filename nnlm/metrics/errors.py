"""What counts as an error in a transcript."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import final

from nnlm.errors import InputError
from nnlm.formats.text import UNSPACED_SCRIPT
from nnlm.requests.shared import ErrorOptions

_TAG, _UNSPACED = "<[A-Za-z_]+>", UNSPACED_SCRIPT.pattern
_UNITS = {
    "auto": re.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})\S)+"),
    "word": re.compile(r"\S+"),
    "char": re.compile(rf"{_TAG}|\S"),
}


def count_words(words: Sequence[str]) -> int:
    """In scripts without spaces each character counts, as it does in an error rate."""
    text = " ".join(words)
    return len(words) if text.isascii() else len(_UNITS["auto"].findall(text))


def edit_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    # With a hint it searches a band that widens as needed, so a long, good transcript costs little.
    return Levenshtein.distance(reference, hypothesis, score_hint=32)


@final
class ErrorRules:
    """The unit `auto` is the character in scripts without spaces, and the word in all others."""

    def __init__(self, options: ErrorOptions) -> None:
        if any(word.split() != [word] for word in options.ignore):
            raise InputError(f"ignore {options.ignore!r}: give each word to ignore by itself")
        self.options = options
        self.is_plain = options.error_unit != "char" and not options.ignore and not options.fold_case
        self._ignored = set(map(self._compared, options.ignore))

    def _compared(self, text: str) -> str:
        """Return the one spelling of all that count as equal."""
        folded = unicodedata.normalize("NFD", text).casefold() if self.options.fold_case else text
        return unicodedata.normalize("NFC", folded)

    def spoken(self, words: Iterable[str]) -> list[str]:
        """Return the words that are not ignored, as they were spelled."""
        return [word for word in words if not self._ignored or self._compared(word) not in self._ignored]

    def units(self, words: Iterable[str], unit: str | None = None) -> list[str]:
        """Return what is compared. Any Unicode space separates words, and a tag such as <unk> is one unit."""
        divided = self._compared(" ".join(words)).replace("\u200b", " ").split()
        kept = [word for word in divided if word not in self._ignored]
        unit, text = unit or self.options.error_unit, " ".join(kept)
        return kept if unit != "char" and text.isascii() else _UNITS[unit].findall(text)

    def unit_of(self, references: Iterable[str]) -> str:
        """Say what these sentences are counted in: `word`, `char`, or `mixed` for some of each."""
        if self.options.error_unit != "auto":
            return self.options.error_unit
        units = {unit for text in references for unit in self.units([text])}
        if not any(map(UNSPACED_SCRIPT.match, units)):
            return "word"
        return "char" if all(map(_UNITS["char"].fullmatch, units)) else "mixed"
