"""A recognizer's symbols: which is the blank, and what each of the others spells."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.units import SPACE, UNSPACED, Units, tags_among
from nnlm.data.text.vocabulary import BLANKS
from nnlm.errors import InputError, option
from nnlm.formats.ctm import CtmWord
from nnlm.formats.text import END, START, as_one_word
from nnlm.search.ctc.forced_path import timed_words

WORD_START = "\u2581"  # SentencePiece's mark
_BOUNDARIES = (SPACE, " ", WORD_START, "|")
_SILENT = re.compile(rf"{START}|{END}|<sos/eos>|<[bes]os>|<eps>|<pad>|\[pad]|#\d+", re.IGNORECASE)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SPELLING_COST, _USUAL_LETTERS = 15.0, 8  # about 2 nats a letter


class Spelling(NamedTuple):
    """What it costs to spell out a word that a model lacks.

    Beyond the usual length, all letters are taken as equally likely. Without that, one long unknown word
    would be cheaper than the known words that it runs together.
    """

    usual_cost: float = 0.0
    usual_bytes: int = 0
    byte_cost: float = 0.0

    def cost(self, word: str) -> float:
        return self.usual_cost + self.byte_cost * max(0, len(word.encode()) - self.usual_bytes)


def _find_blank(symbols: Sequence[str], given: str | None, source: str) -> int:
    if given is not None:
        if given not in symbols:
            raise InputError(
                f"{source} has no symbol {given!r}; give {option('blank')} as that list spells it"
            )
        return symbols.index(given)
    lowered = [symbol.lower() for symbol in symbols]
    for blank in BLANKS:
        if blank in lowered:
            return lowered.index(blank)
    raise InputError(
        f"{source} has no blank ({', '.join(BLANKS[:3])}); "
        f"give {option('blank')}, or list <blank> in its place"
    )


def _find_boundary(symbols: Sequence[str], given: str | None, source: str) -> str | None:
    def marks(boundary: str) -> bool:
        is_prefix = boundary in (WORD_START, given)
        return any(symbol.startswith(boundary) for symbol in symbols) if is_prefix else boundary in symbols

    if given is not None and not (given and marks(given)):
        raise InputError(
            f"no symbol of {source} is or starts with {given!r}; check {option('word_boundary')}"
        )
    return given or next(filter(marks, _BOUNDARIES), None)


def _spelling(symbol: str, boundary: str | None) -> bytes:
    """With a space in front if it starts a word."""
    if _SILENT.fullmatch(symbol):
        return b""
    if boundary is None:
        return b" " + as_one_word(symbol).encode()
    if byte := _BYTE.fullmatch(symbol):
        return bytes.fromhex(byte[1]).strip() or b" "
    rest = symbol
    while rest.startswith(boundary):
        rest = rest.removeprefix(boundary)
    return (b"" if rest == symbol else b" ") + as_one_word(rest).encode()


@final
class Alphabet:
    """Without a word boundary among the symbols, each is a word. `units` are those of an nnlm model."""

    def __init__(
        self,
        symbols: Sequence[str],
        source: str,
        blank: str | None = None,
        word_boundary: str | None = None,
        units: Units | None = None,
    ) -> None:
        self.symbols, self.source = list(symbols), source
        self.blank = _find_blank(self.symbols, blank, source)
        others = self.symbols[: self.blank] + self.symbols[self.blank + 1 :]
        if not others:
            raise InputError(f"{source} lists only the blank; give all the symbols, one a line")
        if units and word_boundary is None:
            boundary = {"chars": SPACE, "sentencepiece": WORD_START}.get(units.kind)
        else:
            boundary = _find_boundary(others, word_boundary, source)
        if boundary == WORD_START and (odd := [s for s in others if WORD_START in s.lstrip(WORD_START)]):
            raise InputError(f"{source}: {odd[0]!r} has {WORD_START} after its start, which is not supported")
        self.spells_words = boundary is not None
        self.has_bytes = any(map(_BYTE.fullmatch, others))

        marked = [_spelling(symbol, boundary) for symbol in self.symbols]
        marked[self.blank] = b""
        self.spellings = [spelling.lstrip() for spelling in marked]
        # Unspaced characters are searched as words, and written without spaces. Tags stay words.
        self.printed = marked
        if units and units.kind == UNSPACED and not self.spells_words:
            kept = (b"" if each == SPACE.encode() else each for each in self.spellings)
            self.printed = [b" %s " % each if len(each.decode()) > 1 else each for each in kept]
        self.opens = np.array([spelling.startswith(b" ") for spelling in marked], np.uint8)
        self.closes = np.zeros_like(self.opens)  # whether the word ends after it
        self.letters = np.frombuffer(b"".join(self.spellings), np.uint8)
        self.ends = np.cumsum([0, *map(len, self.spellings)])
        tags = tags_among(each.decode(errors="replace") for each in self.spellings)
        self._tags = {tag.encode() for tag in tags}
        self._bytes = bytes(set(b"".join(set(self.spellings) - self._tags)))
        pairs = zip(self.symbols, self.spellings, strict=True)
        self._pieces = {each.decode() for symbol, each in pairs if not _BYTE.fullmatch(symbol)}
        self._characters = set("".join(self._pieces - tags)) if self.spells_words else self._pieces
        self.spelling = Spelling()
        if self.spells_words:
            characters = set(b" ".join(set(self.spellings) - self._tags).decode(errors="replace")) | {" "}
            width = len("".join(characters).encode()) / len(characters)
            self.spelling = Spelling(
                _SPELLING_COST, round(_USUAL_LETTERS * width), math.log(len(characters)) / width
            )

    def words(self, symbols: Iterable[int]) -> list[str]:
        text = b"".join((b" " if self.opens[symbol] else b"") + self.spellings[symbol] for symbol in symbols)
        return [word.decode(errors="replace") for word in text.split()]

    def timed_words(self, scores: HostArray, symbols: list[int], frame_seconds: float) -> list[CtmWord]:
        columns = {self.symbols[symbol]: symbol for symbol in symbols}
        return timed_words(
            scores,
            np.array(symbols, np.int64),
            [self.symbols[symbol] for symbol in symbols],
            lambda names: self.words(map(columns.__getitem__, names)),
            frame_seconds,
            self.blank,
        )

    def written(self, symbols: Iterable[int]) -> list[str]:
        text = b"".join(self.printed[symbol] for symbol in symbols)
        return [word.decode(errors="replace") for word in text.split()]

    def searched(self, words: Sequence[str]) -> Sequence[str]:
        """Without a word boundary, a word that is no symbol stands for its characters."""
        if self.spells_words:
            return words
        return [part for word in words for part in ([word] if word in self._pieces else word)]

    def greedy(self, scores: HostArray) -> list[str]:
        best = scores.argmax(axis=1)
        return self.written(best[np.diff(best, prepend=-1) != 0].tolist())

    def _lists(self, word: str) -> bool:
        return self._characters.issuperset(word) or word in self._pieces

    def can_spell(self, word: str) -> bool:
        return self._lists(word) or (self.has_bytes and self.has_letters(word))

    def respelled(self, word: str) -> str:
        """In the recognizer's letter case, Unicode form and apostrophe, if it lacks those typed."""
        if self._lists(word):
            return word
        plain = word.replace("\u2019", "'")
        cases = plain, plain.lower(), plain.upper()
        forms = (unicodedata.normalize(form, each) for each in cases for form in ("NFC", "NFD"))
        return next(filter(self._lists, forms), word)

    def has_letters(self, word: str) -> bool:
        return not word.encode().translate(None, self._bytes) or word.encode() in self._tags

    def check_letters(self, words: Collection[str], source: object) -> None:
        """Refuse a model or a list of which hardly a word can be spelled."""
        spelled = sum(map(self.has_letters, words))
        if 2 * spelled >= len(words):
            return
        for case, convert in (("upper", str.upper), ("lower", str.lower)):
            if sum(self.has_letters(convert(word)) for word in words) > 4 * spelled:
                raise InputError(
                    f"{source} is in another letter case than {self.source}, which is in {case} case; "
                    "convert one of them"
                )
        if not spelled:
            raise InputError(f"the symbols of {self.source} spell no word of {source}; check both")
