"""Reading ARPA n-gram files as toolkits really write them.

Compiled code reads the usual lines. It stops at any other, which Python then reads or refuses.
"""

import math
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind, helper
from nnlm.errors import InputError
from nnlm.files import READ_ERRORS, format_suffix, most_bytes, open_bytes
from nnlm.formats.text import END, MAX_LINE_BYTES, START, UNKNOWN, read_blocks, split_words

Array: TypeAlias = NDArray[Any]

NEVER = -99.0  # ARPA's base-10 log of zero
UNITS_COMMENT = "# nnlm units:"  # above \data\, before a `Units.frontend`
UNKNOWN_ID, START_ID, END_ID = range(3)  # a model has these words, whether or not its file lists them
UNKNOWNS = UNKNOWN, "<UNK>"  # the usual spellings

_SECTION = re.compile(r"\\(\d{1,3})-grams:", re.IGNORECASE)
_COUNT = re.compile(r"ngram\s*(\d{1,3})\s*=\s*(\d{1,18})", re.IGNORECASE)
_SECOND_FIELD = re.compile(rb"\S+\s+(\S+).*")
_ROUNDING = 1e-3  # some toolkits write a probability of one as a little more
_LARGEST = 1e30  # of a number, so that sums fit in float32
_LONGEST = 16  # words
_SHORTEST_LINE = len("0 a\n")
_CHUNK_BYTES = 1 << 19

_MIXER = -0x61C8864680B583EB  # 2**64 over the golden ratio
_NEWLINE, _SPACE, _TAB, _RETURN, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _SMALL_E = b"\n \t\r-+.09e"


class Spellings(NamedTuple):
    """A hash table of words. One of 8 bytes or fewer is told from all others without a look at `text`."""

    slots: Array  # [a power of 2, 2]: a word's last 8 bytes, and its length << 32 | its id; 0 if empty
    text: Array  # the words, each followed by a newline
    starts: Array  # of each in `text`


@helper
def _byte(text: Array, at: int) -> int:
    """An unsigned index spares the check for a negative one."""
    return int(np.int64(text[np.uint64(at)]))


@helper
def _is_space(byte: int) -> bool:
    return byte <= _SPACE and (byte == _SPACE or _TAB <= byte <= _RETURN)


@helper
def _skip_spaces(text: Array, at: int) -> int:
    while _is_space(_byte(text, at)) and _byte(text, at) != _NEWLINE:
        at += 1
    return at


@helper
def _find_word(spellings: Spellings, text: Array, start: int) -> tuple[int, int, int]:
    """Return the slot of the word at `start`, or the empty one for it; its last 8 bytes; and its end."""
    stop, tail, digest = start, 0, 0
    while not _is_space(_byte(text, stop)):
        tail = tail << 8 | _byte(text, stop)
        digest = digest * 31 + tail
        stop += 1
    slots, length = spellings.slots, stop - start
    slot = ((digest ^ digest >> 29) * _MIXER >> 33) & (len(slots) - 1)
    while slots[slot, 1]:
        if slots[slot, 0] == tail and slots[slot, 1] >> 32 == length:
            own, left = slots[slot, 1] & 0xFFFFFFFF, length - 8
            while left > 0 and spellings.text[spellings.starts[own] + left - 1] == text[start + left - 1]:
                left -= 1
            if left <= 0:
                break
        slot = (slot + 1) & (len(slots) - 1)
    return slot, tail, stop


def _index_words(spellings: Spellings) -> None:
    start = 0
    for word in range(len(spellings.starts)):
        slot, tail, stop = _find_word(spellings, spellings.text, start)
        spellings.slots[slot, 0], spellings.slots[slot, 1] = tail, (stop - start) << 32 | word
        spellings.starts[word], start = start, stop + 1


def _number_sentences(spellings: Spellings, text: Array, ids: Array, bounds: Array) -> None:
    at = count = 0
    for sentence in range(1, len(bounds)):
        at = _skip_spaces(text, at)
        while _byte(text, at) != _NEWLINE:
            slot, _, at = _find_word(spellings, text, at)
            ids[count] = spellings.slots[slot, 1] & 0xFFFFFFFF  # an empty slot gives UNKNOWN_ID
            count += 1
            at = _skip_spaces(text, at)
        ids[count] = END_ID
        at, count = at + 1, count + 1
        bounds[sentence] = count


@helper
def _digits(text: Array, at: int, value: float) -> tuple[float, float, int]:
    """Append digits to `value`. Return it, 10 to the power of their number, and their end."""
    scale = 1.0
    while _ZERO <= _byte(text, at) <= _NINE:
        value, scale = 10 * value + (_byte(text, at) - _ZERO), 10 * scale
        at += 1
    return value, scale, at


@helper
def _number(text: Array, start: int) -> tuple[float, int]:
    """Return a number and its end. It is NaN unless it is written like -1.25 or -1.25e-05."""
    value, whole, at = _digits(text, start + (_byte(text, start) == _MINUS), 0.0)
    if _byte(text, at) == _POINT:
        value, scale, at = _digits(text, at + 1, value)
        value = value / scale if scale < _LARGEST else math.nan
    if _byte(text, at) == _SMALL_E and _byte(text, at + 1) == _MINUS:
        exponent, scale, at = _digits(text, at + 2, 0.0)
        value = value / 10.0 ** int(exponent) if 1 < scale <= 100 else math.nan
    if whole == 1 or not _is_space(_byte(text, at)):
        value = math.nan
    return -value if _byte(text, start) == _MINUS else value, at


def _read_lines(spellings: Spellings, text: Array, ids: Array, numbers: Array, place: Array) -> None:
    """Read n-grams up to an unusual line. `place` has the byte, the line and the row to go on from."""
    order = ids.shape[1]
    while place[0] < len(text):
        at, row = _skip_spaces(text, place[0]), place[2]
        if _byte(text, at) != _NEWLINE:
            probability, at = _number(text, at)
            for column in range(order):
                start = _skip_spaces(text, at)
                slot, _, at = _find_word(spellings, text, start)
                if at == start or (order > 1 and not spellings.slots[slot, 1]):
                    return
                ids[row, column] = spellings.slots[slot, 1] & 0xFFFFFFFF
            backoff, at = 0.0, _skip_spaces(text, at)
            if _byte(text, at) != _NEWLINE:
                backoff, at = _number(text, at)
                at = _skip_spaces(text, at)
            if not (probability < _ROUNDING and backoff < _LARGEST and _byte(text, at) == _NEWLINE):
                return
            numbers[row, 0], numbers[row, 1] = min(max(probability, NEVER), 0.0), max(backoff, NEVER)
            place[2] += 1
        place[0], place[1] = at + 1, place[1] + 1


@final
class WordIndex:
    """Numbers words in compiled code. Those that it lacks get UNKNOWN_ID."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        text = np.frombuffer("\n".join([*words, ""]).encode(), np.uint8)
        slots = np.zeros((2 << len(words).bit_length(), 2), np.int64)
        self.spellings = Spellings(slots, text, np.empty(len(words), np.int64))
        bind(__name__, _index_words.__name__, self.spellings)()

    def number_sentences(self, sentences: Sequence[str]) -> tuple[Array, Array]:
        """Return the words' ids with END_ID after each sentence, and the sentences' bounds among them."""
        text = "\n".join([*sentences, ""]).encode(errors="surrogatepass")
        codes = np.frombuffer(text, np.uint8)
        if np.count_nonzero(codes == _NEWLINE) > len(sentences):
            return self.number_sentences([each.replace("\n", " ") for each in sentences])
        ids = np.empty(len(text) // 2 + len(sentences), np.int32)
        bounds = np.zeros(len(sentences) + 1, np.int64)
        bind(__name__, _number_sentences.__name__, self.spellings, codes, ids, bounds)()
        return ids[: bounds[-1]], bounds


class Ngrams(NamedTuple):
    """Some n-grams of one order."""

    ids: Array  # [n-grams, order]
    numbers: Array  # [n-grams, 2]: base-10 logs of the probability and the backoff weight


def is_arpa(path: Path) -> bool:
    """Tell by the name or by the start of a file."""
    with suppress(*READ_ERRORS), open_bytes(path) as file:
        start = file.read(1 << 16)
        if UNITS_COMMENT.encode() in start or re.search(rb"(?i)\\data\\\s+ngram", start):
            return True
    return format_suffix(path) == ".arpa"


def _chunks(path: Path) -> Generator[bytes, None, None]:
    """Yield whole lines. A last one without its newline comes by itself."""
    blocks, size = list[bytes](), 0
    for block in read_blocks(path):
        blocks.append(block)
        size += len(block)
        if size > _CHUNK_BYTES and (cut := block.rfind(b"\n") + 1):
            yield b"".join([*blocks[:-1], block[:cut]])
            blocks, size = [block[cut:]], 0
        elif size > MAX_LINE_BYTES:
            raise InputError(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB; give an ARPA file")
    whole, newline, rest = b"".join(blocks).rpartition(b"\n")
    yield from filter(None, [whole + newline, rest])


@contextmanager
def open_arpa(path: Path) -> Iterator["ArpaReader"]:
    """Another thread unpacks and checks the next chunk while one is parsed."""

    def read_ahead() -> Iterator[bytes]:
        coming = pool.submit(next, chunks, b"")
        while chunk := coming.result():
            coming = pool.submit(next, chunks, b"")
            yield chunk

    with closing(_chunks(path)) as chunks, ThreadPoolExecutor(1) as pool:
        yield ArpaReader(path, read_ahead())


@final
class ArpaReader:
    """It reads the header at once. `unigrams` and then `longer_ngrams` read the rest, and check it."""

    def __init__(self, path: Path, chunks: Iterator[bytes]) -> None:
        self.path, self._chunks = path, chunks
        self._text, self._at, self._line = b"", 0, 0  # a chunk, its next byte, and the lines before that
        self._order = 0  # of the section being read; 0 before the first and after the last
        self.frontend: str | None = None
        self.counts: dict[int, int] = {}
        self._skip_comments()
        self._read_counts()
        self.index = WordIndex([])

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self._line}: {problem}")

    def _has_more(self) -> bool:
        if self._at >= len(self._text):
            self._text, self._at = next(self._chunks, b""), 0
        return bool(self._text)

    def _lines(self) -> Iterator[str]:
        while self._has_more():
            start, self._at = self._at, self._text.find(b"\n", self._at) + 1 or len(self._text)
            self._line += 1
            yield self._text[start : self._at].strip().decode()

    def _next_line(self) -> str:
        """Return a line between `\\data\\` and `\\end\\`, or the latter."""
        line = next(self._lines(), "")
        if not self._text.endswith(b"\n") and line.lower() != "\\end\\":
            raise InputError(f"{self.path} is truncated: it has no line \\end\\; copy it again")
        return line

    def _skip_comments(self) -> None:
        """Skip what stands above `\\data\\`, but refuse IRSTLM's forms, whose numbers mean other things."""
        for line in self._lines():
            if line.lower() == "\\data\\":
                return
            if line.startswith(UNITS_COMMENT):
                self.frontend = line.removeprefix(UNITS_COMMENT).strip()
            elif split_words(line)[:1] in (["iARPA"], ["qARPA"]):
                raise InputError(
                    f"{self.path} is IRSTLM's {line[:5]}; convert it with `compile-lm --text=yes`"
                )
        raise InputError(f"{self.path} has no line \\data\\; give an ARPA file or a KenLM binary")

    def _read_counts(self) -> None:
        while not self._starts_section(line := self._next_line()):
            if count := _COUNT.fullmatch(line):
                self._check_order(int(count[1]))
                self.counts[int(count[1])] = int(count[2])
                if _SHORTEST_LINE * sum(self.counts.values()) > most_bytes(self.path):
                    raise self._error("the file is too small for so many n-grams; is it truncated?")

    def _check_order(self, order: int) -> None:
        if order > _LONGEST:
            raise self._error(f"n-grams of over {_LONGEST} words are not read; lower the order")

    def _starts_section(self, line: str) -> bool:
        """If the line is a section's title or `\\end\\`, go on to that."""
        if section := _SECTION.fullmatch(line):
            if (order := int(section[1])) <= self._order:
                raise self._error(
                    f"the {order}-grams follow the {self._order}-grams; list shorter ones first"
                )
            self._check_order(order)
            self._order = order
        elif line.lower() == "\\end\\":
            self._order = 0
        else:
            return False
        return True

    def _read_section(self) -> Iterator[tuple[Ngrams, bytes]]:
        """Yield the n-grams of each chunk, and for 1-grams their lines too."""
        order, found = self._order, 0
        while self._order == order:
            if not self._has_more() or not self._text.endswith(b"\n"):
                self._starts_section(self._next_line())
                break
            text, first = self._text, self._at
            most = (len(text) - first) // (2 * order + 2) + 1
            ids, numbers = np.empty((most, order), np.int32), np.empty((most, 2), np.float32)
            place, codes = np.zeros(3, np.int64), np.frombuffer(text, np.uint8)
            read = bind(__name__, _read_lines.__name__, self.index.spellings, codes, ids, numbers, place)
            while True:
                place[:2] = self._at, self._line
                read()
                self._at, self._line, rows = place.tolist()
                last = self._at
                if last == len(text) or self._starts_section(line := self._next_line()):
                    break
                ids[rows], numbers[rows] = self._unusual_ngram(split_words(line))
                place[2] += 1
            found += rows
            yield Ngrams(ids[:rows], numbers[:rows]), text[first:last] if order == 1 else b""
        self._check_count(order, found)

    def _unusual_ngram(self, fields: list[str]) -> tuple[Array, tuple[float, float]]:
        order = self._order
        try:
            if len(fields) - order not in (1, 2):
                raise ValueError
            probability, backoff = float(fields[0]), float(fields[-1]) if len(fields) == order + 2 else 0.0
            if not (probability < _ROUNDING and backoff < _LARGEST):
                raise ValueError
        except ValueError:
            raise self._error(
                f"{' '.join(fields)!r:.100} is not a {order}-gram, "
                "which is a base-10 log-probability, the words, and perhaps a backoff weight"
            ) from None
        words = fields[1 : order + 1]
        ids = self.index.number_sentences([" ".join(words)])[0][:-1]
        for word, found in zip(words, ids.tolist(), strict=True):
            if order > 1 and found == UNKNOWN_ID and word != self.index.words[UNKNOWN_ID]:
                raise self._error(f"{word!r:.100} is not among the 1-grams; list it there")
        return ids, (min(max(probability, NEVER), 0.0), max(backoff, NEVER))

    def _check_count(self, order: int, found: int) -> None:
        if found != (count := self.counts.get(order, 0)):
            has = f"{found:,} of its {count:,}" if found < count else f"{found:,}, not {count:,},"
            raise InputError(
                f"{self.path} has {has} {order}-grams, so the count in its header is wrong; copy it again "
                f"or, if it was edited on purpose, write 'ngram {order}={found}' there"
            )

    def unigrams(self, unknown: str) -> Ngrams:
        """Return those of the words in `index`. The unknown word is `unknown`, or has a usual spelling."""
        listed, numbers = list[str](), [np.empty((0, 2), np.float32)]
        for ngrams, lines in self._read_section() if self._order == 1 else ():
            listed += b" ".join(_SECOND_FIELD.findall(lines)).decode().split(" ")[: len(ngrams.ids)]
            numbers.append(ngrams.numbers)
        rows = dict(zip(listed, range(len(listed)), strict=True))
        if len(rows) < len(listed):
            raise InputError(
                f"{self.path}: {Counter(listed).most_common(1)[0][0]!r:.100} is listed twice among the "
                "1-grams, as after a change of letter case; estimate the model again from the changed text"
            )
        if END not in rows:
            raise InputError(
                f"{self.path} has no 1-gram {END}, so it cannot score a sentence; give a model that has"
            )
        markers = next((word for word in (unknown, *UNKNOWNS) if word in rows), unknown), START, END
        first_rows = [rows.pop(marker, -1) for marker in markers]  # the last row is for those not listed
        self.index = WordIndex([*markers, *rows])
        table = np.concatenate([*numbers, [(NEVER, 0)]], dtype=np.float32)[[*first_rows, *rows.values()]]
        return Ngrams(np.arange(len(table), dtype=np.int32)[:, None], table)

    def longer_ngrams(self) -> Iterator[Ngrams]:
        """Yield them in rising order."""
        unread = self.counts.keys() - {1}
        while self._order:
            unread.discard(self._order)
            yield from (ngrams for ngrams, _ in self._read_section())
        for order in sorted(unread):
            self._check_count(order, 0)
        if any(line and not line.startswith("#") for line in self._lines()):
            raise self._error("more follows \\end\\; keep one plain model in a file")
