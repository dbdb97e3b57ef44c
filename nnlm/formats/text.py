"""Reading text a block at a time, however long its lines are."""

import codecs
import gzip
import io
import itertools
import lzma
import re
import string
import struct
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError
from nnlm.files import open_bytes
from nnlm.outputs import note_input

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
BLOCK_CHARACTERS = 1 << 16  # small enough for a block's words to stay in cache
MAX_WORD_CHARACTERS = 1 << 20
MAX_LINE_BYTES = 1 << 24
STDIN = "-"
UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese and Khmer
    "\u3040-\u30ff\uff66-\uff9f"  # kana
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"  # Han
)
_WIDE_PUNCTUATION = "[\u3001-\u3004\u3008-\u301f\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]"
STANDS_ALONE = re.compile(f"{UNSPACED_SCRIPT.pattern}|{_WIDE_PUNCTUATION}")  # it needs no space beside it

# The ids that every WordNumbering starts with. Text has no NULs, so one can stand for a line's end.
END_ID, UNKNOWN_ID, START_ID, BREAK_ID = range(4)
_RESERVED = [END.encode(), UNKNOWN.encode(), START.encode(), b"\0"]

_HEAD_BYTES = 256  # as much of a file's start as is looked at

# How a file starts, and what it then is.
_NOT_TEXT = (
    (rb"\S+ (\0B)?\xd6\xfd\xb2\x7e", "a binary Kaldi lattice, not text; `nnlm rescore` reads those"),
    (rb"(\S+ )?\0B[\x04A-Z<]", "a binary Kaldi file, not text; have Kaldi write it with ark,t:"),
    (rb"RIFF.{4}WAVE|fLaC|OggS|ID3|NIST_1A", "a recording, not text; give a text file"),
    (rb"\x89HDF", "an HDF5 file, as corpora and checkpoints are, not text; give a text file"),
    (rb"\x1f\x8b", "compressed with gzip; end its name in .gz, or pipe it through zcat"),
    (rb"\xfd7zXZ", "compressed with xz; end its name in .xz, or pipe it through xzcat"),
)
_WORD = re.compile(r"\S+", re.ASCII)
_UNIT = re.compile(rf"{STANDS_ALONE.pattern}|(?:(?!{STANDS_ALONE.pattern})\S)+", re.ASCII)


@final
class SentenceReader:
    """Strings that are read as the lines of a file would be. A line break inside one only separates words."""

    def __init__(self, sentences: Iterable[str]) -> None:
        self._sentences = iter(sentences)
        if isinstance(sentences, io.IOBase) and isinstance(name := getattr(sentences, "name", None), str):
            note_input(name)  # the lines of an open file

    def __str__(self) -> str:
        return "the list of sentences"

    def read1(self, size: int) -> bytes:
        lines = []
        for sentence in self._sentences:
            if not isinstance(sentence, str):
                raise InputError(f"{self} holds {sentence!r:.60}; give each sentence as one string")
            lines.append(sentence.replace("\n", " ").replace("\r", " ") + "\n")
            if (size := size - len(lines[-1])) <= 0:
                break
        return "".join(lines).encode(errors="surrogatepass")


def split_words(line: str) -> list[str]:
    """Split at ASCII whitespace only."""
    return line.split() if line.isprintable() else _WORD.findall(line)  # no other space is printable


def split_units(text: str) -> list[str]:
    """Return the words, and each character of a script without spaces. No cutting changes these."""
    return text.split() if text.isascii() else _UNIT.findall(text)


def as_one_word(symbol: str) -> str:
    """A label may hold spaces, which a line of words cannot."""
    return "_".join(split_words(symbol))


def plain(name: str) -> str:
    """Return a column's name as it is compared, whatever its case and spacing."""
    return " ".join(name.split()).casefold()


def guarded_cell(cell: str) -> str:
    """A spreadsheet would run a cell such as `=1+1` as a formula, unless it has an apostrophe in front."""
    is_formula = cell.lstrip(" ").startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[-+]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def unguarded_cell(cell: str) -> str:
    """Undo `guarded_cell`. An apostrophe at each end is a quote, and stays."""
    return cell[1:] if guarded_cell(cell[1:]) == cell and not cell.endswith("'") else cell


def trimmed(cells: Iterable[str]) -> list[str]:
    """Drop the spaces around a row's cells, and the empty cells at its end."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def without_markers(words: list[str]) -> list[str]:
    words = words[words[:1] == [START] :]
    return words[:-1] if words[-1:] == [END] else words


def display_name(path: Path | SentenceReader) -> str:
    return "standard input" if str(path) == STDIN else str(path)


def read_blocks(path: Path | SentenceReader, whole_words: bool = True) -> Iterator[bytes]:
    """Yield valid UTF-8 with "\\n" line ends and no byte order marks, cut between `whole_words`."""
    name, line, unfinished, head = display_name(path), 1, "", b""
    # Bad bytes pass as surrogates, so that _encode can say on which line they are.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("surrogateescape"), True)
    with nullcontext(path) if isinstance(path, SentenceReader) else open_reading(path) as file:
        for arrived in itertools.chain(iter(lambda: file.read1(BLOCK_CHARACTERS), b""), [b""]):
            head += arrived[: _HEAD_BYTES - len(head)]
            fresh = decoder.decode(arrived, final=not arrived)
            text = unfinished + fresh.replace("\ufeff", "")  # joined files have marks in the middle
            cut = max(map(text.rfind, string.whitespace)) + 1 if whole_words else len(text)
            block, unfinished = _encode(text[:cut], name, line, head), text[cut:]
            line += block.count(b"\n")
            if len(unfinished) > MAX_WORD_CHARACTERS:
                _encode(unfinished, name, line, head)  # it may not be text at all
                raise InputError(
                    f"{name}, line {line}: over {MAX_WORD_CHARACTERS:,} characters without a space; "
                    "give text whose words are separated by spaces"
                )
            yield block
    yield _encode(unfinished, name, line, head)


def read_lines(path: Path) -> Iterator[list[str]]:
    """Yield batches of the lines that have arrived, so that a pipe is answered before it ends."""
    unfinished: list[bytes] = []
    line = 1
    for block in read_blocks(path):
        whole, newline, rest = block.rpartition(b"\n")
        if sum(map(len, unfinished)) + len(block.partition(b"\n")[0]) > MAX_LINE_BYTES:
            raise InputError(
                f"{display_name(path)}, line {line}: over {MAX_LINE_BYTES >> 20} MiB; break it up. "
                "Only the text of prepare, train and eval may have lines of any length"
            )
        line += block.count(b"\n")
        if newline:
            yield b"".join([*unfinished, whole]).decode().split("\n")
            unfinished = []
        unfinished.append(rest)
    if any(unfinished):
        yield [b"".join(unfinished).decode()]


def each_line(path: Path) -> Iterator[str]:
    return itertools.chain.from_iterable(read_lines(path))


class WordNumbering:
    """Numbers words in order of appearance, across any number of files."""

    def __init__(self) -> None:
        self._ids: defaultdict[bytes, int] = defaultdict(itertools.count(len(_RESERVED)).__next__)
        self._ids.update(zip(_RESERVED, itertools.count()))

    def words(self) -> list[str]:
        return [word.decode() for word in self._ids]

    def number(self, blocks: Iterable[bytes]) -> Iterator[NDArray[np.int32]]:
        """Yield blocks of ids, with BREAK_ID after each sentence, and no blank lines or sentence markers."""
        after_break = True
        for ids in self._without_markers(blocks):
            if len(ids):
                is_break = ids == BREAK_ID
                yield ids[~(is_break & np.append(after_break, is_break[:-1]))]
                after_break = bool(is_break[-1])

    def _look_up(self, words: list[bytes]) -> NDArray[np.int32]:
        """Far faster than np.fromiter over a map. Two more keys make itemgetter always return a tuple."""
        found = itemgetter(*words, *_RESERVED[:2])(self._ids)
        return np.frombuffer(struct.pack(f"{len(found)}i", *found), np.int32)[:-2]

    def _without_markers(self, blocks: Iterable[bytes]) -> Iterator[NDArray[np.int32]]:
        ids = np.full(2, BREAK_ID, np.int32)
        # An id is judged by its neighbours, so the last of a block waits for the next block.
        for block in itertools.chain(blocks, [b"\n\n"]):
            words = block.replace(b"\n", b" \0 ").split()
            ids = np.append(ids[-2:], self._look_up(words))
            before, middle, after = ids[:-2], ids[1:-1], ids[2:]
            leading = (middle == START_ID) & (before == BREAK_ID)
            trailing = (middle == END_ID) & (after == BREAK_ID)
            yield middle[~(leading | trailing)]


@contextmanager
def open_reading(path: Path, advice: str = "give the path of a text file") -> Iterator[Any]:
    """Open a file, or standard input for `-`. A failure to read it in the block becomes a message."""
    note_input(path)
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == STDIN else open_bytes(Path(path)) as raw:
            yield raw
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError) as error:
        raise InputError(
            f"{path} is damaged, or not the archive that its name says ({error}); "
            "copy it again or correct its suffix"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {display_name(path)}: {error.strerror or error}; {advice}") from None


def _encode(text: str, name: str, first_line: int, head: bytes) -> bytes:
    """`head` is the file's start, which tells what it is if it is not text."""
    position = text.find("\0")
    if position < 0:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            position = error.start
    byte = text[position].encode(errors="surrogateescape")[0]
    raise InputError(_why_not_text(name, first_line + text.count("\n", 0, position), byte, head))


def _why_not_text(name: str, line: int, byte: int, head: bytes) -> str:
    """Explain a NUL, or a `byte` that is not UTF-8, in a file that starts with `head`."""
    for start, kind in _NOT_TEXT:
        if re.match(start, head, re.DOTALL):
            return f"{name} is {kind}"
    if not byte or b"\0" in head:
        cause = "a NUL byte, so this is binary data or UTF-16; give text in UTF-8"
    else:
        cause = (
            f"byte 0x{byte:02x} is not UTF-8; if this is text, convert it from its encoding, as in: "
            "iconv -f WINDOWS-1252 -t UTF-8, or -f GB18030 for Chinese"
        )
    return f"{name}, line {line}: {cause}"
