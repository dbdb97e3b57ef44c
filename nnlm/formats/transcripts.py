"""The words of files that hold more than words: subtitles, and transcripts with utterance ids."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from nnlm.errors import InputError, option
from nnlm.formats.text import display_name, read_blocks

_HEAD_BYTES = 1 << 14
_FEWEST_KEYS, _KEYED_SHARE = 10, 0.9
_CUE_TIMES = re.compile(rb"(?m)^ *[\d:]+[,.]\d+ *--> *[\d:]+[,.]\d+.*\n")
_NOT_SPOKEN = re.compile(rb"(?m)^(WEBVTT.*| *\d* *)\n|</?([ibu]|font|[cv])\b[^>\n]*>|\{\\.*?\}")
_KEY = re.compile(rb"(?m)^[ \t]*(\S+)[ \t]*")


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    unfinished: list[bytes] = []
    for block in chain(blocks, [b"\n"]):
        lines, newline, rest = block.rpartition(b"\n")
        if newline:
            yield b"".join([*unfinished, lines, newline])
            unfinished = []
        unfinished.append(rest)


def read_words_only(path: Path, keys: bool) -> Iterator[bytes]:
    """Yield blocks of text without cue numbers and times, or with `keys` without each line's first field.

    A model would learn those too, and they would flatter its perplexity.
    """
    blocks, head = read_blocks(path), b""
    while len(head) < _HEAD_BYTES and (block := next(blocks, None)) is not None:
        head += block
    text, head = chain([head], blocks), head[:_HEAD_BYTES]
    if keys:
        return (_KEY.sub(b"", lines) for lines in _whole_lines(text))
    if len(_CUE_TIMES.findall(head)) > 1:
        return (_NOT_SPOKEN.sub(b"", _CUE_TIMES.sub(b"", lines)) for lines in _whole_lines(text))
    firsts = _KEY.findall(head)
    numbered = {first for first in firsts if re.search(rb"\d", first)}
    if len(numbered) >= max(_FEWEST_KEYS, _KEYED_SHARE * len(firsts)):
        raise InputError(
            f"{display_name(path)} seems to have an id, such as {firsts[0].decode(errors='replace'):.40}, "
            f"at the start of each line; give {option('keys')} to drop it"
        )
    return text
