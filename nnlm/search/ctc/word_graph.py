"""A closed lexicon for text in which nothing marks where a word ends, as in Chinese.

It has the rows of the search's tree, but with cycles. A state is the set of listed words' starts that the
text so far may end in, with the empty start if it may end in a whole word. Each state has a row for a space,
whose siblings are the bytes that may follow. The search goes there at a boundary, instead of to the root.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.formats.text import STANDS_ALONE
from nnlm.search.ctc.kernels import (
    ASK,
    BYTE,
    CHILD,
    NO_WORD,
    NOWHERE,
    PART,
    ROOT,
    SIBLING,
    SPACE,
    WORD,
    find_child,
)

Units: TypeAlias = tuple[str, ...]
State: TypeAlias = frozenset[Units]
Arc: TypeAlias = tuple[bytes, int, bool]  # a unit, its next state's row, and whether it needs no space

_MOST_ROWS = 3_000_000
_LONGEST = 200  # characters of a word


def _is_compound(word: Units, words: Collection[Units]) -> bool:
    """Whether shorter words of the list make it up."""
    ends = [0]
    for stop in range(1, len(word) + 1):
        if any(word[start:stop] in words for start in ends if stop - start < len(word)):
            ends.append(stop)
    return ends[-1] == len(word)


@final
class _Graph:
    def __init__(self, words: set[Units]) -> None:
        # Compounds allow nothing new. Without them, a dictionary that has each character is small.
        self._words = {word for word in words if not _is_compound(word, words)}
        self._next = defaultdict[Units, set[str]](set)
        for word in self._words:
            for at, unit in enumerate(word):
                self._next[word[:at]].add(unit)
        self.rows, self._states, self._state_rows = list[list[int]](), list[State](), dict[State, int]()
        self._row_of(frozenset([()]))
        for state in self._states:  # which grow meanwhile
            # A state in which any word may start shares the root's rows, behind its own.
            is_root = state == self._states[0]
            units = {unit for start in state if start or is_root for unit in self._next[start]}
            arcs = [self._arc(state, unit) for unit in sorted(units)]
            shared = self.rows[ROOT][SIBLING] if () in state else NOWHERE
            self.rows[self._state_rows[state]][SIBLING] = self._branch(arcs, shared)

    def _add(self, byte: int, child: int, sibling: int, word: int) -> int:
        if len(self.rows) == _MOST_ROWS:
            raise InputError("the word list is too large for a script without spaces; give fewer words")
        self.rows.append([byte, child, sibling, word])
        return len(self.rows) - 1

    def _row_of(self, state: State) -> int:
        if state not in self._state_rows:
            self._state_rows[state] = self._add(SPACE, len(self.rows), NOWHERE, ASK if () in state else PART)
            self._states.append(state)
        return self._state_rows[state]

    def _arc(self, state: State, unit: str) -> Arc:
        longer = [(*start, unit) for start in state]
        after = {each for each in longer if each in self._next}
        if not self._words.isdisjoint(longer):
            after.add(())
        return unit.encode(errors="replace"), self._row_of(frozenset(after)), bool(STANDS_ALONE.match(unit))

    def _branch(self, arcs: list[Arc], shared: int) -> int:
        """Put the sorted arcs in front of the siblings that start at `shared`, and return the first."""
        first = shared
        for byte, group in groupby(arcs, lambda arc: arc[0][0]):
            old = shared
            rests = [(spelling[1:], state, alone) for spelling, state, alone in group]
            while old != NOWHERE and self.rows[old][BYTE] != byte:
                old = self.rows[old][SIBLING]
            child, word = (
                (NOWHERE, NO_WORD) if old == NOWHERE else (self.rows[old][CHILD], self.rows[old][WORD])
            )
            child = self._branch([arc for arc in rests if arc[0]], child)
            rest, state, stands_alone = rests[0]
            if not rest:
                word = self.rows[state][WORD]
                child = state if stands_alone else self._add(SPACE, state, child, word)
            first = self._add(byte, child, first, word)
        return first


def word_graph(words: Iterable[Iterable[str]]) -> HostArray:
    """Return the rows that allow any sequence of these words, each given as its units."""
    listed = set(map(tuple, words))
    if long := next((text for text in map("".join, listed) if len(text) > _LONGEST), None):
        raise InputError(f"the word {long!r:.60} has {len(long):,} characters; list each word by itself")
    return np.array(_Graph(listed).rows, np.int32)


def unfinished_bytes(rows: HostArray, cuts: Iterable[str]) -> int:
    """Return how many of the last bytes only begin a listed word. `cuts` are words that the search ended."""
    node, count = ROOT, 0
    for spelling in map(str.encode, cuts):
        for byte in spelling + b" ":
            node = max(ROOT, find_child(rows, node, byte))
        count = count + len(spelling) if rows[node, WORD] == PART else 0
    return count
