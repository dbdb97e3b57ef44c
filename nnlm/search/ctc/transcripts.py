"""Cutting a transcript, as people write it, into another recognizer's symbols."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.search.ctc.alphabet import TIMED_WORD, Alphabet, greedy_symbols
from nnlm.search.ctc.word_times import Word

_UNHEARD = 1e-6  # the count of a symbol that is never heard
_HEARD_WORD = 0.1  # nats, so that one such word is cheaper than two
_LONGEST_WORD = 32  # bytes of a heard word that is looked for
_QUOTES = "'\u2018\u2019"  # at a word's edge, these are seldom apostrophes
_TAG = re.compile(r"(?<![A-Za-z])(?:<[^<>\s]+>|\[[^][\s]+\]|\{[^{}\s]+\})(?![A-Za-z])")  # not "[T]he"
_LACKING = b"\xff"  # no UTF-8 has this byte, so it can stand for a character that the recognizer lacks


class _Cut(NamedTuple):
    """The best cut of some bytes ends with `labels`, which spell those from `start` on."""

    cost: float
    start: int
    labels: Sequence[int]


@final
class Cutter:
    """It needs no tokenizer, as the recognizer's own output shows how it cuts words.

    A word that it heard in the utterance is cut as it was there. The rest take their likeliest cut under the
    symbols' frequencies in the posteriors.
    """

    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet, self.spelled = alphabet, cache(self._spelled)
        self._symbols: dict[bytes, list[int]] = {}
        for symbol, printed in enumerate(alphabet.printed):
            self._symbols.setdefault(printed, []).append(symbol)
        # Some lists mark every Chinese character as a word, where the text has no space.
        for printed, symbols in list(self._symbols.items()):
            self._symbols.setdefault(printed.strip(), symbols)
        self._symbols.pop(b"", None)
        self._longest = max([_LONGEST_WORD, *map(len, self._symbols)])

    def _spelled(self, typed: str) -> list[str]:
        """The parts of a word in the recognizer's letters, without the punctuation that it lacks."""
        alphabet, kept = self._alphabet, ""
        if (whole := alphabet.respelled(typed)) in alphabet.pieces:
            return [whole]
        for character in unicodedata.normalize("NFC", typed):
            category = unicodedata.category(character)
            if category[0] in "LMN" or alphabet.respelled(character) in alphabet.pieces:
                kept += character
            elif category == "Pd" or character == "/":
                kept += " "
        parts = (alphabet.respelled(part.strip(_QUOTES)) for part in kept.split())
        return [
            part if alphabet.can_spell(part) else "".join(map(alphabet.respelled, part))
            for part in parts
            if part
        ]

    def lacking(self, part: str) -> list[str]:
        """The characters of a `spelled` part that no symbol spells."""
        can_spell = self._alphabet.can_spell
        return [] if can_spell(part) else [character for character in part if not can_spell(character)]

    def _tokens(self, transcript: str) -> list[str]:
        """Any Unicode space separates them. A tag is not spoken, so it stays only if it is a symbol."""
        alphabet = self._alphabet
        return _TAG.sub(
            lambda tag: f" {tag[0]} " if alphabet.respelled(tag[0]) in alphabet.pieces else " ", transcript
        ).split()

    def parts(self, transcript: str) -> Iterator[str]:
        words = TIMED_WORD.findall(" ".join(self._tokens(transcript)))
        return (part for typed in words for part in self.spelled(typed))

    def _encoded(self, part: str) -> bytes:
        lacking = self.lacking(part)
        return b"".join(_LACKING if character in lacking else character.encode() for character in part)

    def cut(self, transcript: str, log_probs: HostArray) -> tuple[list[int], list[Word]]:
        """Return the labels and words for `align_words`. Punctuation that stands alone may be no word."""
        text, spans = bytearray(b" "), list[Word]()
        for token in self._tokens(transcript):
            for typed in TIMED_WORD.findall(token):
                if spelling := b" ".join(map(self._encoded, self.spelled(typed))):
                    spans.append(Word(typed, len(text), len(text) + len(spelling)))
                    text += spelling
            text += b"" if text.endswith(b" ") else b" "
        labels, owners = self._best_cut(bytes(text), log_probs)
        return labels, [Word(word, owners[start], owners[stop - 1] + 1) for word, start, stop in spans]

    def _heard_words(self, log_probs: HostArray) -> dict[bytes, list[int]]:
        """The symbols of each word on the greedy path, by what they print."""
        alphabet, words = self._alphabet, [list[int]()]
        for symbol in greedy_symbols(log_probs):
            if alphabet.opens[symbol] or (words[-1] and alphabet.closes[words[-1][-1]]):
                words.append([])
            if alphabet.spellings[symbol]:
                words[-1].append(symbol)
        return {b"".join(alphabet.printed[symbol] for symbol in word): word for word in words}

    def _best_cut(self, text: bytes, log_probs: HostArray) -> tuple[list[int], list[int]]:
        """Return the labels, and which of them each byte belongs to."""
        width = log_probs.shape[1]  # which is also the label of whatever the recognizer lacks
        counts = np.exp(log_probs).sum(axis=0, dtype=np.float64) + _UNHEARD
        total = max(2.0, counts.sum() - counts[self._alphabet.blank])
        costs, unheard = np.log(total / counts).tolist(), math.log(total / _UNHEARD)
        heard = self._heard_words(log_probs)

        best = [_Cut(0.0, 0, [])]
        for stop in range(1, len(text) + 1):
            if text[stop - 1 : stop] == b" ":  # it may be left out, and at either end it separates nothing
                cuts = [_Cut(best[-1].cost + (unheard if 1 < stop < len(text) else 0), stop - 1, [])]
            else:
                cuts = [_Cut(best[-1].cost + 2 * unheard, stop - 1, [width])]
            for start in range(max(0, stop - self._longest), stop):
                part, cost = text[start:stop], best[start].cost
                if part in heard:
                    cuts.append(_Cut(cost + _HEARD_WORD, start, heard[part]))
                for symbol in self._symbols.get(part, ()):
                    cuts.append(_Cut(cost + costs[symbol], start, [symbol]))
            best.append(min(cuts))

        labels, starts, stop = list[int](), list[int](), len(text)
        while stop:
            _, start, last = best[stop]
            for at in reversed(range(len(last))):
                labels.append(last[at])
                starts.append(start + sum(len(self._alphabet.printed[label]) for label in last[:at]))
            stop = start
        owners = np.searchsorted(starts[::-1], np.arange(len(text)), side="right") - 1
        return labels[::-1], owners.tolist()
