"""How a list of symbols marks its words, found from the list itself, and the UTF-8 that each one spells."""

import base64
import codecs
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from nnlm.data.text.units import SPACE, WORD_START, tags_among
from nnlm.errors import InputError, option
from nnlm.formats.text import END, START, as_one_word

BYTE_SPACE = "\u0120"  # GPT-2's letter for a space
_SILENT = re.compile(
    rf"|{START}|{END}|<sos/eos>|<[bes]os>|<eps>|<pad>|\[(pad|cls|sep|mask)]|#\d+|<\|.+\|>", re.IGNORECASE
)
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?|=")
# The pieces that show each mark. Lists of all kinds have such symbols as ### and @@.
_MARKED = {
    WORD_START: re.compile(rf"{WORD_START}.+|.+{WORD_START}"),
    "##": re.compile(r"##[^#].*"),
    "@@": re.compile(r".*[^@]@@"),
    "</w>": re.compile(r".*</w>"),
    BYTE_SPACE: re.compile(rf"{BYTE_SPACE}[!-\u0143]+"),
}
_LEAST_MARKED = 0.05  # of the pieces. Real lists mark a third or more
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes that cannot start a character


def _byte_table(as_they_are: Iterable[int], spare: Iterable[int]) -> dict[str, int]:
    """The byte of each letter. Those that are not their own letters take the spare ones in turn."""
    own, others = set(as_they_are), iter(spare)
    return {chr(byte if byte in own else next(others)): byte for byte in range(256)}


_GPT2_BYTES = _byte_table((byte for byte in range(33, 256) if chr(byte).isprintable()), count(256))
_ICEFALL_BYTES = _byte_table(
    range(32, 127), (code for code in count(256) if unicodedata.is_normalized("NFKC", chr(code)))
) | {WORD_START: 32}


class Marking(NamedTuple):
    spell: Callable[[str], bytes]  # with a space at each word boundary
    spells_words: bool = True  # or else each symbol is one
    spaces_characters: bool = False  # whether it puts spaces between Chinese characters, which text lacks

    def spelling(self, symbol: str) -> bytes:
        if _SILENT.fullmatch(symbol):
            return b""
        if not self.spells_words:
            return self.spell(symbol)
        if symbol == SPACE or not symbol.strip(" "):
            return b" "
        spelled = bytes.fromhex(byte[1]) if (byte := BYTE_PIECE.fullmatch(symbol)) else self.spell(symbol)
        return re.sub(rb"\s+", b" ", spelled)


def _word(symbol: str) -> bytes:
    return b" " + as_one_word(symbol).encode()


def _after_boundary(boundary: str, symbol: str) -> bytes:
    rest = symbol
    while rest.startswith(boundary):
        rest = rest.removeprefix(boundary)
    return (b"" if rest == symbol else b" ") + as_one_word(rest).replace(WORD_START, " ").encode()


def _word_piece(symbol: str) -> bytes:
    return _word(symbol[2:])[1:] if symbol.startswith("##") and symbol != "##" else _word(symbol)


def _continued_piece(symbol: str) -> bytes:
    return _word(symbol[:-2])[1:] if symbol.endswith("@@") and symbol != "@@" else _word(symbol)[1:] + b" "


def _ended_piece(symbol: str) -> bytes:
    if tags_among([symbol]) and not symbol.endswith("</w>"):
        return _word(symbol) + b" "
    return _word(symbol.removesuffix("</w>"))[1:] + b" " * symbol.endswith("</w>")


def _from_table(table: dict[str, int], symbol: str) -> bytes:
    """A token that was added to the list afterwards is plain text."""
    try:
        return bytes(map(table.__getitem__, symbol))
    except KeyError:
        return symbol.encode()


def _from_base64(symbol: str) -> bytes:
    return base64.b64decode(symbol) if _BASE64.fullmatch(symbol) else symbol.encode()


WORDS = Marking(_word, spells_words=False)
_BY_MARK = {
    "##": Marking(_word_piece, spaces_characters=True),
    "@@": Marking(_continued_piece, spaces_characters=True),
    "</w>": Marking(_ended_piece, spaces_characters=True),
    BYTE_SPACE: Marking(partial(_from_table, _GPT2_BYTES)),
}


def separated_by(boundary: str) -> Marking:
    return Marking(partial(_after_boundary, boundary))


def _are_icefall_bytes(pieces: Sequence[str]) -> bool:
    """Croatian and Latvian have the same letters, but as bytes their pieces are no parts of UTF-8."""
    whole = broken = 0
    for piece in pieces:
        try:
            spelled = bytes(map(_ICEFALL_BYTES.__getitem__, piece)).lstrip(_CONTINUATIONS)
            whole += not codecs.utf_8_decode(spelled, "strict", False)[0].isascii()
        except (KeyError, UnicodeDecodeError):
            broken += 1
    continuations = sum(_ICEFALL_BYTES.get(piece, 0) in _CONTINUATIONS for piece in pieces)
    return whole > 10 * broken or (not broken and 2 * continuations > len(_CONTINUATIONS))


def is_marked(piece: str, mark: str) -> bool:
    return piece == mark or bool(_MARKED[mark].fullmatch(piece))


def common_marks(pieces: Collection[str]) -> dict[str, str]:
    """The marks that many of the pieces show, each with an example."""
    text = "".join(pieces)  # a language model may list a million words
    marked = {mark: list(filter(each.fullmatch, pieces)) for mark, each in _MARKED.items() if mark in text}
    # Single characters say nothing, and may be thousands beside a few English pieces.
    least = max(1, _LEAST_MARKED * sum(len(piece) > 1 for piece in pieces))
    return {mark: found[0] for mark, found in marked.items() if len(found) >= least}


def _find_mark(pieces: Sequence[str], source: str) -> str | None:
    if len(common := common_marks(pieces)) > 1:
        one, other, *_ = common.values()
        raise InputError(
            f"{source} marks words in more than one way, as in {one!r:.40} and {other!r:.40}; "
            f"give the right mark as {option('word_boundary')}"
        )
    if common:
        return next(iter(common))
    if _GPT2_BYTES.keys() <= set(pieces) and sum(len(piece) == 1 for piece in pieces) == len(_GPT2_BYTES):
        return BYTE_SPACE
    if alone := next((space for space in (SPACE, " ") if space in pieces), None):
        return alone
    if any(piece.startswith(WORD_START) for piece in pieces):
        return WORD_START
    return "|" if "|" in pieces else None


def find_marking(symbols: Sequence[str], given: str | None, source: str) -> Marking:
    """`given` is the user's word boundary, or mark."""
    special = tags_among(symbols) - {SPACE}
    pieces = [each for each in symbols if each not in special and not _SILENT.fullmatch(each)]
    if given is None and all(map(_BASE64.fullmatch, pieces)) and any(each.endswith("=") for each in pieces):
        return Marking(_from_base64)  # as tiktoken and sherpa-onnx list Whisper's
    if given is not None:
        ends = given in _MARKED and any(symbol.endswith(given) for symbol in symbols)
        if not given or not (ends or any(symbol.startswith(given) for symbol in symbols)):
            raise InputError(
                f"no symbol of {source} is or starts with {given!r}; check {option('word_boundary')}"
            )
    mark = given or _find_mark(pieces, source)
    if mark is None:
        return WORDS
    if mark == WORD_START and _are_icefall_bytes(pieces):
        return Marking(partial(_from_table, _ICEFALL_BYTES), spaces_characters=True)
    return _BY_MARK.get(mark) or separated_by(mark)
