"""NIST's CTM: a line for each word, with its time."""

from collections.abc import Iterable
from typing import NamedTuple

from nnlm.errors import InputError
from nnlm.formats.text import as_one_word


class CtmWord(NamedTuple):
    word: str
    start: float  # seconds
    duration: float
    confidence: float  # from 0 to 1


def ctm_lines(key: str, words: Iterable[CtmWord]) -> str:
    """`key channel start duration word confidence`. The channel is always 1."""
    if key.encode().split() != [key.encode()]:
        raise InputError(f"the key {key!r} is empty or has a space, which CTM cannot hold; rename it")
    return "".join(
        f"{key} 1 {start:.3f} {duration:.3f} {as_one_word(word)} {confidence:.3f}\n"
        for word, start, duration, confidence in words
    )
