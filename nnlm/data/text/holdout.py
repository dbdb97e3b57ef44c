"""Dividing raw text into a training, a validation and a test text, in bounded memory."""

import hashlib
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import IO, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError
from nnlm.formats.text import display_name
from nnlm.formats.transcripts import read_words_only

Passage: TypeAlias = tuple[int, int]  # its first byte, and the one after its last

# Where to cut, the best first: after a paragraph, a line, a sentence, a word or a character.
_BREAKS = [
    re.compile(each) for each in (rb"\n[ \t]*\n", rb"\n", "[.!?] |。".encode(), rb" ", rb"(?=[^\x80-\xbf])")
]
_REACH, _REACH_SHARE = (1 << 8, 1 << 13), 0.02  # bytes that a cut may move to find its break; of the text
_BLOCK_BYTES = 1 << 20
_HELD_PASSAGES = 20, 10, 5, 2, 1  # in each held-out text; the more, the better it stands for the whole
_MOST_OVERSHOOT = 1.5  # times the size that they should have
_SAMPLE_PASSAGES = 16
_THINNED_BYTES = 1 << 16  # of each passage that is kept, when training cannot read all
_TELLING_LINE, _TELLING_STRETCH = 40, 96  # bytes of letters; fewer may recur by chance
_STRETCH_STEP = 16  # between those that are looked up
_MARKS = f"{string.punctuation} \t".encode()
_TYPOGRAPHY = re.compile(rb"\xe2\x80.")  # curly quotes, dashes and so on
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _letters(text: bytes) -> bytes:
    """What two editions of a text have in common, with the line ends."""
    return _TYPOGRAPHY.sub(b"", text).lower().translate(None, _MARKS)


def _stretch_hashes(letters: bytes, step: int) -> NDArray[np.uint64]:
    """Hash the stretch that starts at every `step` bytes, eight bytes at a time."""
    starts = max(0, len(letters) - _TELLING_STRETCH + 1)
    eights = np.ndarray(max(0, len(letters) - 7), np.uint64, letters, strides=(1,))
    hashes = np.zeros(len(range(0, starts, step)), np.uint64)
    for offset in range(0, _TELLING_STRETCH, 8):
        hashes = hashes * _MIXER + eights[offset : offset + starts : step]
    return hashes


def _repeated_lines(held: bytes, blocks: Iterable[bytes]) -> NDArray[np.bool_]:
    """Mark the lines that `blocks` have too: as a long line, or for the most part within long stretches.

    Stretches run across lines, so they also find a copy whose lines are short, or broken elsewhere.
    """
    lines = _letters(held).split(b"\n")
    telling, found_lines = {line for line in lines if len(line) >= _TELLING_LINE}, set[bytes]()
    hashes, places = np.unique(_stretch_hashes(b"".join(lines), 1), return_inverse=True)
    found = np.zeros(len(hashes), bool)
    for block in blocks:
        own_lines = _letters(block).split(b"\n")
        found_lines.update(telling.intersection(own_lines))
        if len(hashes):
            own = np.sort(_stretch_hashes(b"".join(own_lines), _STRETCH_STEP))  # for a faster search
            nearest = hashes.searchsorted(own).clip(max=len(hashes) - 1)
            found[nearest[hashes[nearest] == own]] = True
    bounds = np.cumsum([0, *map(len, lines)])
    edges, starts = np.zeros(bounds[-1] + 1, np.int64), np.flatnonzero(found[places])
    edges[starts] += 1
    edges[starts + _TELLING_STRETCH] -= 1
    covered = np.diff(np.append(0, np.cumsum(edges.cumsum() > 0))[bounds])
    return np.where(2 * covered > np.diff(bounds), True, [line in found_lines for line in lines])


def _share(lines: Sequence[bytes], chosen: NDArray[np.bool_]) -> float:
    lengths = np.array(list(map(len, lines)))
    return float(lengths[chosen].sum() / max(1, lengths.sum()))


@final
class RawText:
    """The user's files, end to end in `spool`, with their line ends made alike."""

    def __init__(self, inputs: Sequence[Path], spool: IO[bytes], keys: bool = False) -> None:
        self._spool, digest = spool, hashlib.sha256()
        for path in inputs:
            has_words = False
            for block in read_words_only(path, keys):
                has_words = has_words or bool(block.strip())
                spool.write(block)
                digest.update(block)
            if not has_words:
                raise InputError(f"{display_name(path)} is empty: it has no words")
            spool.write(b"\n\n")
        self.size, self.digest = spool.tell(), digest.hexdigest()
        self._reach = int(np.clip(_REACH_SHARE * self.size, *_REACH))

    def _break_after(self, position: int, reach: int) -> int:
        if position <= 0:
            return 0
        self._spool.seek(position)
        ahead = self._spool.read(self._reach)
        # Only the best kind must be near. For the others, any line's end beats the middle of a sentence.
        found = (each.search(ahead, 0, self._reach if at else reach) for at, each in enumerate(_BREAKS))
        return next((position + match.end() for match in found if match), self.size)

    def _spread(self, count: int, length: int) -> list[Passage]:
        """Find `count` passages of about `length` bytes, each in the middle of its share of the text."""
        starts = (np.arange(count) + 0.5) * self.size / count - length / 2
        passages, stop = [], 0
        for wanted in starts.astype(np.int64).tolist():
            start = max(stop, self._break_after(wanted, length))
            stop = self._break_after(start + length, length // 2)
            passages.append((start, stop))
        return passages

    def _held_out(self, size: int) -> list[Passage]:
        """Find the passages of two texts, which alternate. Where lines are long, fewer passages fit."""
        for count in _HELD_PASSAGES:
            passages = self._spread(2 * count, size // count)
            if sum(stop - start for start, stop in passages) <= _MOST_OVERSHOOT * 2 * size:
                break
        return passages

    def _blocks(self, passages: Iterable[Passage]) -> Iterator[bytes]:
        """Yield whole lines where they are not too long. A blank line follows each passage."""
        for start, end in passages:
            while start < end:
                stop = min(end, self._break_after(start + _BLOCK_BYTES, 0))
                self._spool.seek(start)
                yield self._spool.read(stop - start)
                start = stop
            yield b"\n\n"

    def sample(self, size: int) -> str:
        """Return about `size` bytes, from all over the text."""
        passages = self._spread(_SAMPLE_PASSAGES, size // _SAMPLE_PASSAGES)
        return b"".join(self._blocks(passages if self.size > 2 * size else [(0, self.size)])).decode()

    def share_repeated(self, other: str) -> float:
        """Return the share of another text that this one has too."""
        held = other.encode()
        return _share(held.split(b"\n"), _repeated_lines(held, self._blocks([(0, self.size)])))

    def split(self, folder: Path, held_bytes: int, most_bytes: float) -> float:
        """Write train.txt of about `most_bytes` at most, and valid.txt and test.txt unless `held_bytes` is 0.

        Return the share of the held-out text that was dropped, because the training text repeats it.
        """
        held = self._held_out(held_bytes) if held_bytes else []
        kept = [(0, self.size)]
        if most_bytes < 0.8 * self.size:
            kept = self._spread(int(most_bytes // _THINNED_BYTES) + 1, _THINNED_BYTES)
        training = list(_without(kept, held))
        with (folder / "train.txt").open("wb") as file:
            file.writelines(self._blocks(training))
        if not held:
            return 0.0
        valid, test = (b"".join(self._blocks(held[first::2])) for first in (0, 1))
        lines, middle = (valid + test).split(b"\n"), valid.count(b"\n")
        repeated = _repeated_lines(valid + test, self._blocks(training))
        for name, part in ("valid.txt", slice(middle)), ("test.txt", slice(middle, None)):
            (folder / name).write_bytes(b"\n".join(compress(lines[part], ~repeated[part])))
        return _share(lines, repeated)


def _without(passages: Iterable[Passage], removed: Sequence[Passage]) -> Iterator[Passage]:
    """Both are in the order of the text."""
    for start, stop in passages:
        for first, last in removed:
            if first < stop and last > start:
                if first > start:
                    yield start, first
                start = last
        if start < stop:
            yield start, stop
