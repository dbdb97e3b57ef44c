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


def nist_channel(channel: int | None) -> int:
    """NIST counts channels from 1, and calls the mean of all 1 too."""
    return (channel or 0) + 1


def ctm_lines(key: str, words: Iterable[CtmWord], channel: int | None = None) -> str:
    """`key channel start duration word confidence`."""
    if key.encode().split() != [key.encode()]:
        raise InputError(f"the key {key!r} is empty or has a space, which CTM cannot hold; rename it")
    return "".join(
        f"{key} {nist_channel(channel)} {start:.3f} {duration:.3f} {as_one_word(word)} {confidence:.3f}\n"
        for word, start, duration, confidence in words
    )
