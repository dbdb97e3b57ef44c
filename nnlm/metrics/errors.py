"""What counts as an error in a transcript."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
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
_TAGS = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]")  # they have a case of their own
# Only a comma or a last mark shows sentences, as plain transcripts have "mr." or the phone "a:".
# The others are the ellipsis, and the marks of Arabic, Devanagari, Chinese and Japanese.
_SENTENCE_MARK = re.compile(r",(?!\w)|[.?!]\W*$|[\u2026\u060c\u061f\u0964\u3001\u3002\uff01\uff0c\uff1f]")
_COMMON = 0.2  # a side has capitals or punctuation if this share of its utterances does
_RARE = 10  # and the other side lacks them if its share is this many times smaller

_APOSTROPHES = re.compile("[\u2018\u2019\u02bc]")
_SPOKEN_SIGNS = "%&@#*/\\\u00a7\u2030\u2032\u2033\uff03\uff05\uff06\uff20"  # punctuation only to Unicode
_LETTER = rf"(?!{_UNSPACED})\w"
_SIGN = re.compile(
    r"(?P<kept></?[^\W\d][\w-]*>|\[[^\W\d][\w-]+\]"  # a tag
    rf"|(?<={_LETTER})['\u05f3\u05f4\u00b7](?={_LETTER})|(?<=\d)[.,:](?=\d)"
    rf"|(?<!{_LETTER})(?<![-%.])(?:-\.?|\.|-(?=\$))(?=\$?\d))"  # as in -5 and .5
    r"|[^\w\s]"
)


def count_words(words: Sequence[str]) -> int:
    """In scripts without spaces each character counts, as it does in an error rate."""
    text = " ".join(words)
    return len(words) if text.isascii() else len(_UNITS["auto"].findall(text))


def edit_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    from rapidfuzz.distance import Levenshtein

    # With a hint it searches a band that widens as needed, so a long, good transcript costs little.
    return Levenshtein.distance(reference, hypothesis, score_hint=32)


def _unless_punctuation(found: re.Match[str]) -> str:
    sign = found[0]
    if found["kept"]:
        return f" {sign} " if sign[0] in "<[" else sign
    kind = unicodedata.category(sign)
    if kind == "Cf" and sign not in "\u200c\u200d":  # it is invisible, and no part of a spelling
        return ""
    return " " if sign == "`" or (kind[0] == "P" and sign not in _SPOKEN_SIGNS) else sign


@lru_cache(1 << 16)
def _without_punctuation(word: str) -> tuple[str, ...]:
    """A hyphen separates words. An apostrophe inside one stays, as do signs that are spoken."""
    return tuple(_SIGN.sub(_unless_punctuation, word).split())


def _one_spelling(text: str, fold_case: bool) -> str:
    """Of all that count as equal."""
    folded = unicodedata.normalize("NFD", text).casefold() if fold_case else text
    return _APOSTROPHES.sub("'", unicodedata.normalize("NFC", folded))


@final
class _Ignored(dict[str, bool]):
    """Whether a word is one of these, in any case or with punctuation around it if those are disregarded."""

    def __init__(self, words: Iterable[str], any_case: bool, any_marks: bool) -> None:
        self._words = {_one_spelling(word, any_case) for word in words}
        self._any_case, self._any_marks = any_case, any_marks

    def __missing__(self, word: str) -> bool:
        spelled = _one_spelling(word, self._any_case)
        rests = (spelled.replace(each, " ", 1) for each in self._words if each in spelled)
        self[word] = spelled in self._words or (self._any_marks and not all(map(_without_punctuation, rests)))
        return self[word]

    def others(self, words: Iterable[str]) -> list[str]:
        return [word for word in words if not self[word]] if self._words else list(words)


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
        self._uncounted = _Ignored(options.ignore, options.fold_case, options.ignore_punctuation)
        # What a model scores must not depend on whether there are references to relax the rules by.
        self._unscored = self._uncounted if strict else _Ignored(options.ignore, True, True)

    def relaxed_for(self, references: Iterable[str], hypotheses: Iterable[str]) -> "ErrorRules":
        """These rules, but without letter case or punctuation if only one side has it."""
        if self._strict:
            return self
        upper, lower, marks = (
            (one >= _COMMON and one > _RARE * other) or (other >= _COMMON and other > _RARE * one)
            for one, other in zip(self._style(references), self._style(hypotheses), strict=True)
        )
        given = self.options
        return ErrorRules(
            ErrorOptions(
                error_unit=given.error_unit,
                ignore=given.ignore,
                fold_case=given.fold_case or upper or lower,
                ignore_punctuation=given.ignore_punctuation or marks,
            )
        )

    def _style(self, texts: Iterable[str]) -> list[float]:
        """The shares of the texts that have capitals, small letters, and a sentence's marks."""
        spoken = [_TAGS.sub("", " ".join(self._uncounted.others(text.split()))).strip() for text in texts]
        cased = [text for text in spoken if text.lower() != text.upper()]
        columns = (
            [text != text.lower() for text in cased],
            [text != text.upper() for text in cased],
            [bool(_SENTENCE_MARK.search(text)) for text in spoken if text],
        )
        return [sum(column) / len(column) if column else math.nan for column in columns]

    def spoken(self, words: Iterable[str]) -> list[str]:
        """Return the words that a model is to score, as they were spelled."""
        return self._unscored.others(words)

    def units(self, words: Iterable[str], unit: str | None = None) -> list[str]:
        """Return what is compared. Any Unicode space separates words, and a tag such as <unk> is one unit."""
        divided = _one_spelling(" ".join(words), self.options.fold_case).replace("\u200b", " ").split()
        kept = self._uncounted.others(divided)
        if self.options.ignore_punctuation:
            kept = self._uncounted.others(part for word in kept for part in _without_punctuation(word))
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
