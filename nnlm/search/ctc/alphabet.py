"""A recognizer's symbols: which is the blank, what the others spell, and where the search cuts words."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.markings import BYTE_PIECE, WORDS, Marking, find_marking, separated_by
from nnlm.data.text.units import SPACE, UNSPACED, WORD_START, Units, tags_among
from nnlm.data.text.vocabulary import BLANKS
from nnlm.errors import InputError, option
from nnlm.formats.ctm import CtmWord
from nnlm.formats.text import STANDS_ALONE, UNSPACED_SCRIPT, split_units, split_words
from nnlm.search.ctc.word_times import Word, align_words

AFTER_LAST = "after-last"  # as the blank: it has a column, but no symbol
# Chinese and Japanese. Thai and its neighbours have spaces that matter, and letters too small to be timed.
_CJK = f"(?![\u0e00-\u17ff])(?:{STANDS_ALONE.pattern})"
_SPACE_IN_CJK = re.compile(f"(?<={_CJK}) (?={_CJK})")
TIMED_WORD = re.compile(rf"{_CJK}|(?:(?!{_CJK})\S)+", re.ASCII)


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
        f"give its symbol as {option('blank')} or, if it follows the list as in NeMo, "
        f"{option('blank', AFTER_LAST)}"
    )


def _marking(symbols: Sequence[str], boundary: str | None, units: Units | None, source: str) -> Marking:
    if units is None or boundary is not None:
        return find_marking(symbols, boundary, source)
    own = {"chars": SPACE, "sentencepiece": WORD_START}.get(units.kind)
    return separated_by(own) if own else WORDS


@cache
def _starts_unspaced(start: bytes) -> bool:
    """Whether a character that starts with these bytes, or with some of them, must be an unspaced one."""
    size = 4 if start >= b"\xf0" else 3
    try:
        first, last = (ord(start[:size].ljust(size, fill).decode()) for fill in (b"\x80", b"\xbf"))
    except (TypeError, UnicodeDecodeError):  # several shorter characters, or none
        return False
    return all(UNSPACED_SCRIPT.match(chr(code)) for code in range(first, last + 1))


def _is_text(spelling: bytes) -> bool:
    return spelling.decode(errors="ignore").encode() == spelling


def _opens(marked: bytes) -> bool:
    return marked.startswith(b" ") or (marked >= b"\xe0" and _starts_unspaced(marked[:4]))


def _closes(marked: bytes) -> bool:
    last = marked[-4:].decode(errors="replace")[-1:]
    return bool(marked.strip()) and (last == " " or bool(UNSPACED_SCRIPT.match(last)))


def greedy_symbols(scores: HostArray) -> list[int]:
    """Each frame's best symbol, without repeats. Blanks stay, as they may be in any column."""
    best = scores.argmax(axis=1)
    symbols: list[int] = best[np.diff(best, prepend=-1) != 0].tolist()
    return symbols


@final
class Alphabet:
    """`units` are those of an nnlm model.

    The search scores the text between two boundaries as a word. In a script without spaces, there is a
    boundary around each symbol. So its words may be characters or longer pieces, and are not those written.
    """

    def __init__(
        self,
        symbols: Sequence[str],
        source: str,
        blank: str | None = None,
        word_boundary: str | None = None,
        units: Units | None = None,
    ) -> None:
        self.symbols, self.source = list(symbols), source
        if blank == AFTER_LAST and blank not in self.symbols:
            self.symbols.append(blank)
        self.blank = _find_blank(self.symbols, blank, source)
        others = self.symbols[: self.blank] + self.symbols[self.blank + 1 :]
        if not others:
            raise InputError(f"{source} lists only the blank; give all the symbols, one a line")
        marking = _marking(others, word_boundary, units, source)
        self.spells_words, self._spaces_characters = marking.spells_words, marking.spaces_characters

        marked = list(map(marking.spelling, self.symbols))
        marked[self.blank] = b""
        self.spellings = [spelling.strip() for spelling in marked]  # a piece of two words keeps its space
        self.letters = np.frombuffer(b"".join(self.spellings), np.uint8)
        self.ends = np.cumsum([0, *map(len, self.spellings)])
        self.opens = np.array(list(map(_opens, marked)), np.uint8)  # whether it starts a word
        self.closes = np.array(list(map(_closes, marked)), np.uint8)  # whether the word ends after it
        self.printed = marked
        if units and units.kind == UNSPACED and not self.spells_words:  # no spaces, except around tags
            kept = (b"" if each == SPACE.encode() else each for each in self.spellings)
            self.printed = [b" %s " % each if len(each.decode()) > 1 else each for each in kept]

        # Bytes to fall back on, and parts of characters, do not tell which letters the recognizer writes.
        pairs = zip(self.symbols, self.spellings, strict=True)
        whole = {each for symbol, each in pairs if _is_text(each) and not BYTE_PIECE.fullmatch(symbol)}
        self.pieces, self.has_bytes = set(map(bytes.decode, whole)), whole != set(self.spellings)
        tags = tags_among(self.pieces)
        self._tags = {tag.encode() for tag in tags}
        self._bytes = bytes(set(b"".join(set(self.spellings) - self._tags)))
        letters = "".join(self.pieces - tags)
        self._characters = set(letters if self.spells_words else UNSPACED_SCRIPT.findall(letters))
        self._characters.update(piece for piece in self.pieces if len(piece) == 1)
        self.is_cased = any(each.islower() and each.upper() in self._characters for each in self._characters)
        # Whether a word of the search can hold several units, so that one text can be cut in several ways.
        self.cuts_vary = self.has_bytes or any(len(split_units(piece)) > 1 for piece in self.pieces)

    def words(self, symbols: Iterable[int]) -> list[str]:
        """As the search cuts them."""
        opens, closes, spellings = self.opens.item, self.closes.item, self.spellings
        text = b"".join(b"\n" * opens(each) + spellings[each] + b"\n" * closes(each) for each in symbols)
        return [word.decode(errors="replace") for word in text.split(b"\n") if word]

    def text(self, printed: bytes | bytearray) -> str:
        """What users read, from the `printed` forms of some symbols."""
        text = b" ".join(printed.split()).decode(errors="replace")
        return _SPACE_IN_CJK.sub("", text) if self._spaces_characters else text

    def written(self, symbols: Iterable[int]) -> list[str]:
        return split_words(self.text(b"".join(self.printed[symbol] for symbol in symbols)))

    def greedy(self, scores: HostArray) -> list[str]:
        return self.written(greedy_symbols(scores))

    def _timed_units(self, symbols: Sequence[int]) -> Iterator[Word]:
        spaced = self.printed if self.spells_words else [b" " + each for each in self.spellings]
        printed = [spaced[symbol] for symbol in symbols]
        owners = np.repeat(np.arange(len(printed)), list(map(len, printed))).tolist()  # of each byte
        data, stop = b"".join(printed), 0
        for word in TIMED_WORD.findall(data.decode(errors="surrogateescape")):
            spelling = word.encode(errors="surrogateescape")
            start = data.index(spelling, stop)
            stop = start + len(spelling)
            yield Word(spelling.decode(errors="replace"), owners[start], owners[stop - 1] + 1)

    def timed_words(self, scores: HostArray, symbols: list[int], frame_seconds: float) -> list[CtmWord]:
        """Each Chinese or Japanese character is one."""
        words = list(self._timed_units(symbols))
        return align_words(scores, symbols, words, self.words, frame_seconds, self.blank).words

    def units(self, typed: str) -> list[str]:
        """As the recognizer would write them. If its symbols are words, any other is spelled out."""
        units = split_units(" ".join(map(self.respelled, typed.split())))
        if self.spells_words:
            return units
        return [part for unit in units for part in ([unit] if unit in self.pieces else unit)]

    def _lists(self, word: str) -> bool:
        return self._characters.issuperset(word) or word in self.pieces

    def can_spell(self, word: str) -> bool:
        return self._lists(word) or (self.has_bytes and self.has_letters(word))

    def respelled(self, word: str) -> str:
        """In the recognizer's letter case, Unicode form and apostrophe, if it lacks those typed."""
        if self._lists(word):
            return word
        if len(units := split_units(word)) > 1 and "".join(units) == word:
            return "".join(map(self.respelled, units))
        plain = word.replace("\u2019", "'")
        cases = plain, plain.lower(), plain.upper()
        forms = [unicodedata.normalize(form, each) for each in cases for form in ("NFC", "NFD")]
        return next(filter(self._lists, forms), None) or next(filter(self.can_spell, [word, *forms]), word)

    def has_letters(self, word: str) -> bool:
        return not word.encode().translate(None, self._bytes) or word.encode() in self._tags
