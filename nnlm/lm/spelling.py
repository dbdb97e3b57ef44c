"""What it costs to spell a word that a language model lacks: an n-gram of the bytes of the words that it has.

The n-gram is a dense table of states and bytes, so that the compiled beam search can walk it.
"""

import unicodedata
from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.backend.device import HostArray

WORD_END = 0  # the byte after each word, and its column
_MOST_WORDS = 100_000  # to learn from
_LONGEST_CONTEXT = 5  # bytes
_CONTEXTS = 2000  # of each length, at most
_LEAST_COUNT = 8  # of a context
_CAUTION = 3.0  # times Witten and Bell's weight on the shorter context
_LETTER_COST, _SYLLABLE_COST = 2.0, 5.0
_UNIFORM_SHARE = 0.05  # so that a foreign spelling is unlikely, but never hopeless


def folded(text: str) -> str:
    """The one spelling of all that differ only in case, Unicode form or apostrophe.

    A word folds to what its letters fold to, one by one.
    """
    if text.isascii():
        return text.lower()
    plain = text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3").replace("\u2019", "'")
    return unicodedata.normalize("NFD", plain)


@final
class Spelling:
    """`words` are folded. After a state, a byte has `costs[state, columns[byte]]`, and leads to `after`'s."""

    def __init__(self, words: Sequence[str], weight: float = 1.0) -> None:
        sample = words[:: 1 + len(words) // _MOST_WORDS]
        text = np.frombuffer("\0".join(["", *sample, ""]).encode(errors="replace"), np.uint8)
        (seen,) = np.bincount(text).nonzero()
        self.columns = np.full(256, len(seen), np.int32)  # the last one stands for any other byte
        self.columns[seen] = np.arange(len(seen))
        probabilities, self.after = _witten_bell(self.columns[text], len(seen) + 1)
        mixed = (1 - _UNIFORM_SHARE) * probabilities + _UNIFORM_SHARE / (len(seen) + 1)
        self.costs = (-weight * np.log(mixed)).astype(np.float32)
        self.start = self.after.item(0, WORD_END)

    @classmethod
    def even(cls) -> "Spelling":
        """For a model that lists no words: each character costs what such models usually charge."""
        spelling = cls([])
        spelling.columns[:] = 1
        spelling.columns[[WORD_END, *range(0x80, 0xC0)]] = 0  # a character pays at its first byte
        spelling.columns[0xE3:] = 2  # kana, Han and Hangul
        spelling.costs = np.array([[0, _LETTER_COST, _SYLLABLE_COST]], np.float32)
        spelling.after, spelling.start = np.zeros((1, 3), np.int32), 0
        return spelling

    def cost(self, word: str) -> float:
        state, total = self.start, 0.0
        for byte in folded(word).encode(errors="replace") + b"\0":
            column = self.columns.item(byte)
            total += self.costs.item(state, column)
            state = self.after.item(state, column)
        return total


def _witten_bell(text: HostArray, width: int) -> tuple[HostArray, HostArray]:
    """Return the probabilities and the next states, both [states, width]. State 0 is the empty context.

    Each round adds the commonest contexts that are one byte longer. None reaches into the word before.
    """
    probabilities, after = np.empty((0, width)), np.empty((0, width), np.int32)
    # Of the newest contexts: what their shorter ones give, the places after them, and which is before each.
    inherited, inherited_after = np.full((1, width), 1 / width), np.zeros((1, width), np.int32)
    places, contexts = np.arange(len(text)), np.zeros(len(text), np.int64)
    for length in range(_LONGEST_CONTEXT + 1):
        pairs = contexts * width + text[places]
        counts = np.bincount(pairs, minlength=inherited.size).reshape(-1, width)
        weights = _CAUTION * np.count_nonzero(counts, axis=1, keepdims=True) + 1
        own = (counts + weights * inherited) / (counts.sum(axis=1, keepdims=True) + weights)
        probabilities = np.concatenate([probabilities, own])

        counts[:, WORD_END] *= length == 0
        commonest = np.argsort(-counts, axis=None, kind="stable")[: _CONTEXTS * (length < _LONGEST_CONTEXT)]
        longer = commonest[counts.flat[commonest] >= _LEAST_COUNT]
        shorter = inherited_after.flat[longer]
        inherited_after.flat[longer] = len(probabilities) + np.arange(len(longer))
        after = np.concatenate([after, inherited_after])
        if not len(longer):
            break

        inherited, inherited_after = probabilities[shorter], after[shorter]
        numbers = np.full(counts.size, -1)
        numbers[longer] = np.arange(len(longer))
        goes_on = (numbers[pairs] >= 0) & (places < len(text) - 1)
        places, contexts = places[goes_on] + 1, numbers[pairs[goes_on]]
    return probabilities, after
