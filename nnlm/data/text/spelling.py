"""Cleaning of words: Unicode form, numbers, punctuation and case. Each distinct word is cleaned once."""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, final

import regex

if TYPE_CHECKING:
    from nnlm.data.text.cleaning import TextSettings

_CACHED_WORDS = 1 << 18
_LONGEST_CACHED = 40  # characters; longer ones, such as Chinese phrases, hardly repeat
_BREAK = "\0"  # stands for a line's end among words, since text has no NULs

TERMINAL_CODES = regex.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # colours, mostly
# All but the commonest Latin and Cyrillic characters, which need no normalizing.
_UNUSUAL = regex.compile(r"[^!-_a-~\u00c0-\u00ff\u0400-\u045f]")
_SPACES = regex.compile(r"[\u200b\p{Cc}]")  # besides those that `str.split` knows
# Soft hyphens, marks of direction, Arabic's filler and the like. The two joiners are part of a spelling.
_INVISIBLE = regex.compile(r"(?![\u200c\u200d])[\p{Default_Ignorable_Code_Point}\u0640]")
_TAG = regex.compile(r"(</?[A-Za-z_][A-Za-z0-9_-]*>|\[(?:[a-z_][a-z0-9_-]+|[A-Z_][A-Z0-9_-]+)\])")
_MARKUP = regex.compile(
    r"\]\([^()]*\)"  # a link's target
    r"|\[\^?\d+\]"  # a footnote's number
    r"|</?(?:i|b|u|p|em|strong|br|sub|sup)/?>|&(?:nbsp|quot|lt|gt);|(?<=&)amp;"
)
_APOSTROPHES = regex.compile(r"[\u2018\u2019\u02bc\uff07\u00b4]|(?<=\p{L})`(?=\p{L})")
_SMALL_DIGITS = regex.compile(r"(?<=\d)(?=\p{No})|(?<=\p{No})(?=\d)")  # NFKC would make 102 of ten squared
# Letters and digits with their marks, joined by an apostrophe or its like, or by the marks inside a number.
_RUN = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*"
_JOINER = r"(?<!\p{Han})['\u05f3\u05f4](?!\p{Han})|[\u200c\u200d]+|(?<=\d)[.,:](?=\d)|(?<=[lL])\u00b7(?=[lL])"
_WORD = rf"{_RUN}(?:(?:{_JOINER}){_RUN})*"
_PIECES = {
    "keep": regex.compile(r"\S+"),
    "remove": regex.compile(_WORD),
    "separate": regex.compile(rf"{_WORD}|\.+|-+|(?![*_#`])[\p{{P}}\p{{S}}]"),
}


@final
class Speller(dict[str, str]):
    """Maps a word to what it becomes: none, one or several words, each with a space after it."""

    def __init__(self, settings: "TextSettings", unknown: str) -> None:
        self._settings, self._fixed = settings, {_BREAK: "\n", unknown: f"{unknown} "}
        self._dotted_i = settings.language in ("tr", "az")
        self._numerals = None
        if settings.numbers == "spell":
            from nnlm.data.text.numerals import Numerals

            self._numerals = Numerals(settings.language or "")

    def lines(self, text: str) -> str:
        """Clean a text, and keep its line ends."""
        if self._numerals:
            text = self._numerals.in_context(text)
        return "".join(map(self.__getitem__, text.replace("\n", f" {_BREAK} ").split()))

    def sentence(self, words: Sequence[str]) -> list[str]:
        return self.lines(" ".join(words)).split()

    def __missing__(self, word: str) -> str:
        cleaned = self._fixed.get(word) or "".join(f"{piece} " for piece in self._clean(word))
        if len(self) >= _CACHED_WORDS:
            self.clear()
        if len(word) <= _LONGEST_CACHED:
            self[word] = cleaned
        return cleaned

    def _clean(self, word: str) -> list[str]:
        keeps_marks = self._settings.punctuation == "keep"
        if _UNUSUAL.search(word):
            word = _SPACES.sub(" ", _INVISIBLE.sub("", TERMINAL_CODES.sub("", word)))
            word = word if keeps_marks else _APOSTROPHES.sub("'", word)
            word = self._normalized(
                _SMALL_DIGITS.sub(" ", word) if self._settings.unicode == "nfkc" else word
            )
        if "<" not in word and "]" not in word and "&" not in word:
            return self._pieces(word)
        parts = _TAG.split(word if keeps_marks else _MARKUP.sub(" ", word))  # every second one is a tag
        return [
            piece
            for index, part in enumerate(parts)
            for piece in ([part] if index % 2 else self._pieces(part))
        ]

    def _pieces(self, text: str) -> list[str]:
        if self._numerals:
            text = self._numerals.spell(text)
        pieces = [text] if text.isalpha() else _PIECES[self._settings.punctuation].findall(text)
        return self._normalized(self.in_case(" ".join(pieces))).split()

    def in_case(self, text: str) -> str:
        if self._settings.case == "lower":
            return (text.replace("I", "\u0131") if self._dotted_i else text).replace("\u0130", "i").lower()
        if self._settings.case == "upper":
            return (text.replace("i", "\u0130") if self._dotted_i else text).upper()
        return text

    def _normalized(self, text: str) -> str:
        form = self._settings.unicode
        return text if form == "keep" else unicodedata.normalize("NFC" if form == "nfc" else "NFKC", text)
