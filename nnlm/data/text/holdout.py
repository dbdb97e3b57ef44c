"""Dividing raw text into a training, a validation and a test text, in bounded memory."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeAlias, final

import numpy as np

from nnlm.errors import InputError
from nnlm.formats.text import display_name, read_blocks

Passage: TypeAlias = tuple[int, int]  # its first byte, and the one after its last

# Where to cut, the best first: after a paragraph, a line, a sentence, a word or a character.
_BREAKS = [
    re.compile(each) for each in (rb"\n[ \t]*\n", rb"\n", "[.!?] |。".encode(), rb" ", rb"(?=[^\x80-\xbf])")
]
_REACH = 1 << 13  # bytes that a cut may move to find its break
_BLOCK_BYTES = 1 << 20
_HELD_PASSAGES = 20  # in each held-out text, so that it stands for all parts of the whole
_SAMPLE_PASSAGES = 16
_THINNED_BYTES = 1 << 16  # of each passage that is kept, when training cannot read all
_TELLING_LINE = 50  # bytes; a shorter line may recur by chance


@final
class RawText:
    """The user's files, end to end in `spool`, with their line ends made alike."""

    def __init__(self, inputs: Sequence[Path], spool: IO[bytes]) -> None:
        self._spool, digest = spool, hashlib.sha256()
        for path in inputs:
            has_words = False
            for block in read_blocks(path):
                has_words = has_words or bool(block.strip())
                spool.write(block)
                digest.update(block)
            if not has_words:
                raise InputError(f"{display_name(path)} is empty: it has no words")
            spool.write(b"\n\n")
        self.size, self.digest = spool.tell(), digest.hexdigest()

    def _break_after(self, position: int, reach: int) -> int:
        if position <= 0:
            return 0
        self._spool.seek(position)
        ahead = self._spool.read(_REACH)
        # Only the best kind must be near. For the others, any line's end beats the middle of a sentence.
        found = (each.search(ahead, 0, _REACH if at else reach) for at, each in enumerate(_BREAKS))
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

    def split(self, folder: Path, held_bytes: int, most_bytes: float) -> float:
        """Write train.txt of about `most_bytes` at most, and valid.txt and test.txt unless `held_bytes` is 0.

        Return the share of the held-out text that was dropped, because the training text repeats it.
        """
        held = self._spread(2 * _HELD_PASSAGES, held_bytes // _HELD_PASSAGES) if held_bytes else []
        kept = [(0, self.size)]
        if most_bytes < 0.8 * self.size:
            kept = self._spread(int(most_bytes // _THINNED_BYTES) + 1, _THINNED_BYTES)
        texts = {"valid.txt": held[::2], "test.txt": held[1::2]} if held else {}
        lines = {name: b"".join(self._blocks(each)).split(b"\n") for name, each in texts.items()}
        telling = {line for each in lines.values() for line in each if len(line) >= _TELLING_LINE}
        repeated = set[bytes]()
        with (folder / "train.txt").open("wb") as file:
            for block in self._blocks(_without(kept, held)):
                repeated.update(telling.intersection(block.split(b"\n")))
                file.write(block)
        for name, each in lines.items():
            (folder / name).write_bytes(b"\n".join(line for line in each if line not in repeated))
        dropped = sum(len(line) + 1 for each in lines.values() for line in each if line in repeated)
        return dropped / max(1, sum(stop - start for start, stop in held))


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
