"""What counts as an error in a transcript."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import final

from nnlm.data.text.cleaning import TextSettings, speller
from nnlm.errors import InputError
from nnlm.formats.text import UNSPACED_SCRIPT
from nnlm.requests.shared import ErrorOptions

_TAG, _UNSPACED = "<[A-Za-z_]+>", UNSPACED_SCRIPT.pattern
_UNITS = {
    "auto": re.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})\S)+"),
    "word": re.compile(r"\S+"),
    "char": re.compile(rf"{_TAG}|\S"),
}
_TAGS = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]")  # they have a case of their own
# Besides ASCII's: the ellipsis, and the marks of Arabic, Devanagari, Chinese and Japanese.
_ENDS = r"[.,;:?!](?![0-9A-Za-z_])|[\u2026\u060c\u061f\u0964\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]"
_MARK = re.compile(_ENDS)
_SENTENCE_MARK = re.compile(rf"(?!\.)(?:{_ENDS})|\.\W*$")  # plain transcripts may have "mr." or "u. s."
_NO_PUNCTUATION = TextSettings(punctuation="remove")
_RARE = 10  # a side lacks what the other has in this many times more of its utterances


def count_words(words: Sequence[str]) -> int:
    """In scripts without spaces each character counts, as it does in an error rate."""
    text = " ".join(words)
    return len(words) if text.isascii() else len(_UNITS["auto"].findall(text))


def edit_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    # With a hint it searches a band that widens as needed, so a long, good transcript costs little.
    return Levenshtein.distance(reference, hypothesis, score_hint=32)


def _without_punctuation(words: Sequence[str]) -> list[str]:
    """As training text is cleaned: a hyphen separates words, and an apostrophe inside one stays."""
    return speller(_NO_PUNCTUATION).sentence(words)


@final
class ErrorRules:
    """The unit `auto` is the character in scripts without spaces, and the word in all others."""

    def __init__(self, options: ErrorOptions, strict: bool = False) -> None:
        """`strict` rules are never relaxed for a set."""
        if any(word.split() != [word] for word in options.ignore):
            raise InputError(f"ignore {options.ignore!r}: give each word to ignore by itself")
        self.options, self._strict = options, strict
        chosen = {"letter case": options.fold_case, "punctuation": options.ignore_punctuation}
        self.disregarded = [name for name in chosen if chosen[name]]
        self.is_plain = options.error_unit != "char" and not options.ignore and not self.disregarded
        self._ignored = set(map(self._compared, options.ignore))

    def relaxed_for(self, references: Iterable[str], hypotheses: Iterable[str]) -> "ErrorRules":
        """These rules, but without letter case or punctuation if only one side has it."""
        if self._strict:
            return self
        upper, lower, any_marks, sentence_marks = (
            _RARE * one < other or _RARE * other < one
            for one, other in zip(self._style(references), self._style(hypotheses), strict=True)
        )
        given = self.options
        return ErrorRules(
            ErrorOptions(
                error_unit=given.error_unit,
                ignore=given.ignore,
                fold_case=given.fold_case or upper or lower,
                ignore_punctuation=given.ignore_punctuation or any_marks or sentence_marks,
            )
        )

    def _style(self, texts: Iterable[str]) -> list[float]:
        """The shares of the texts that have capitals, small letters, any marks, and a sentence's marks."""
        spoken = (_TAGS.sub("", " ".join(self.spoken(text.split()))).strip() for text in texts)
        rows = [
            (text != text.lower(), text != text.upper(), _MARK.search(text), _SENTENCE_MARK.search(text))
            for text in spoken
            if text
        ]
        return [sum(map(bool, column)) / len(rows) for column in zip(*rows, strict=True)] or [math.nan] * 4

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
        if self.options.ignore_punctuation:
            kept = [word for word in _without_punctuation(kept) if word not in self._ignored]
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
