"""An ARPA model as flat arrays, and the compiled loops that fill and query them.

A *context* is an n-gram that matters to what follows it: it has a backoff weight, or begins a longer n-gram.
Contexts are numbered, and 0 is the empty one. A state is the longest context that the words so far end with.
An n-gram is found by its context's number and its last word, so no two can be mistaken for each other.

Nearly every lookup misses the processor's cache. So the loops first prefetch the rows of a batch of lookups,
which lets memory serve them all at once.
"""

import math
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind, helper, prefetch
from nnlm.errors import InputError
from nnlm.files import is_compressed
from nnlm.formats.arpa import NEVER, START_ID, UNKNOWN_ID, ArpaReader, Ngrams
from nnlm.formats.text import START

Array: TypeAlias = NDArray[Any]

CONTEXT, WORD, STATE, LOG_PROB = range(4)  # an n-gram's columns; STATE is the one after it
SHORTER, BACKOFF = range(2)  # a context's columns; SHORTER is the longest other context that it ends with
_NGRAMS, _CONTEXTS = range(2)  # counters
_LABEL, _AFTER, _CHILD, _SIBLING = range(4)  # the columns of a tree's node

_MIXER = -0x61C8864680B583EB  # 2**64 over the golden ratio
_LN_10 = math.log(10)
_BATCH = 64
_WORD_BITS = 27  # above them, WORD has the length of its context
_WORD_MASK = (1 << _WORD_BITS) - 1
_USUAL_LOAD, _MOST_LOAD = 0.72, 0.85  # of the hash table
_MOST_ROWS = 2**31 - 1
_LEAST_BYTES, _LEAST_COMPRESSED_BYTES = 12, 4  # that an n-gram usually takes


class Arrays(NamedTuple):
    """Numbers are base-10 logs. Each array of floats is a view of the integers before it."""

    ngrams: Array  # [rows, 4]: a row for each word, and then a hash table whose empty rows have CONTEXT 0
    ngram_floats: Array
    contexts: Array  # [contexts, 2]
    context_floats: Array
    words: int


@helper
def _first_row(arrays: Arrays, context: int, word: int) -> int:
    digest = (context << 32 | word) * _MIXER
    digest = ((digest ^ digest >> 32) * _MIXER >> 32) & 0xFFFFFFFF
    return arrays.words + (digest * (len(arrays.ngrams) - arrays.words) >> 32) if context else word


@helper
def find_row(arrays: Arrays, context: int, word: int) -> int:
    """Return an n-gram's row. If it is not listed, that is an empty one, whose CONTEXT is not `context`."""
    ngrams, row = arrays.ngrams, _first_row(arrays, context, word)
    while ngrams[row, CONTEXT] and (
        ngrams[row, CONTEXT] != context or ngrams[row, WORD] & _WORD_MASK != word
    ):
        row = row + 1 if row + 1 < len(ngrams) else arrays.words
    return row


@helper
def score_word(arrays: Arrays, state: int, word: int) -> tuple[float, int]:
    """Return one word's natural log-probability, and the state after it."""
    log_10, row = 0.0, find_row(arrays, state, word)
    while arrays.ngrams[row, CONTEXT] != state:
        log_10 += arrays.context_floats[state, BACKOFF]
        state = arrays.contexts[state, SHORTER]
        row = find_row(arrays, state, word)
    return _LN_10 * max(log_10 + arrays.ngram_floats[row, LOG_PROB], NEVER), arrays.ngrams[row, STATE]


@helper
def _prefetch_row(arrays: Arrays, context: int, word: int) -> None:
    """Ask for the cache lines that `find_row` is likely to read. Each has four rows."""
    row = _first_row(arrays, context, word)
    for line in range(3):
        prefetch(arrays.ngrams, row + 4 * line)


@helper
def _as_context(arrays: Arrays, counters: Array, row: int) -> int:
    if not arrays.ngrams[row, STATE]:
        counters[_CONTEXTS] += 1
        arrays.ngrams[row, STATE] = counters[_CONTEXTS]
    return int(arrays.ngrams[row, STATE])


def _add(arrays: Arrays, counters: Array, ids: Array, numbers: Array) -> None:
    """Add n-grams, and with a LOG_PROB of NaN their beginnings that were pruned. `ids` is overwritten.

    Until the table is linked, STATE is an n-gram's own number as a context, or 0.
    """
    order = ids.shape[1]
    for first in range(0, len(ids), _BATCH):
        stop = min(first + _BATCH, len(ids))
        for column in range(1, order):  # ids[:, 0] has the rows of the words before this column
            for at in range(first, stop):
                ids[at, 0] = _as_context(arrays, counters, ids[at, 0])
                _prefetch_row(arrays, ids[at, 0], ids[at, column])
            for at in range(first, stop):
                row = find_row(arrays, ids[at, 0], ids[at, column])
                if not arrays.ngrams[row, CONTEXT]:
                    arrays.ngrams[row, CONTEXT] = ids[at, 0]
                    arrays.ngrams[row, WORD] = column << _WORD_BITS | ids[at, column]
                    arrays.ngram_floats[row, LOG_PROB] = math.nan
                    counters[_NGRAMS] += 1
                ids[at, 0] = row
        for at in range(first, stop):
            arrays.ngram_floats[ids[at, 0], LOG_PROB] = numbers[at, 0]
            if numbers[at, 1]:
                context = _as_context(arrays, counters, ids[at, 0])
                arrays.context_floats[context, BACKOFF] = numbers[at, 1]


def _move(old: Array, arrays: Arrays) -> None:
    for at in range(len(old)):
        if at < arrays.words or old[at, CONTEXT]:
            row = find_row(arrays, old[at, CONTEXT], at if at < arrays.words else old[at, WORD] & _WORD_MASK)
            for column in range(4):
                arrays.ngrams[row, column] = old[at, column]


def _link(arrays: Arrays, order: int, rows: Array) -> None:
    """Set each n-gram's STATE and each context's SHORTER, from those of shorter ones."""
    ngrams, contexts = arrays.ngrams, arrays.contexts
    for length in range(1, order):
        scanned = arrays.words
        while scanned < len(ngrams):
            count = 0
            while scanned < len(ngrams) and count < len(rows):  # the n-grams after contexts of this length
                rows[count] = scanned
                count += ngrams[scanned, WORD] >> _WORD_BITS == length
                scanned += 1
            for row in rows[:count]:
                prefetch(contexts, ngrams[row, CONTEXT])
                prefetch(contexts, ngrams[row, STATE])
            for row in rows[:count]:
                _prefetch_row(arrays, contexts[ngrams[row, CONTEXT], SHORTER], ngrams[row, WORD] & _WORD_MASK)
            for row in rows[:count]:
                context, backoff = ngrams[row, CONTEXT], 0.0
                while True:
                    backoff += arrays.context_floats[context, BACKOFF]
                    context = contexts[context, SHORTER]
                    ending = find_row(arrays, context, ngrams[row, WORD] & _WORD_MASK)
                    if ngrams[ending, CONTEXT] == context:
                        break
                if math.isnan(arrays.ngram_floats[row, LOG_PROB]):
                    arrays.ngram_floats[row, LOG_PROB] = backoff + arrays.ngram_floats[ending, LOG_PROB]
                if ngrams[row, STATE]:
                    contexts[ngrams[row, STATE], SHORTER] = ngrams[ending, STATE]
                else:
                    ngrams[row, STATE] = ngrams[ending, STATE]


def _score(arrays: Arrays, tree: Array, nodes: Array, queue: Array, log_probs: Array) -> None:
    """`tree` has the numbers of roots and of labels, and then the roots' states, the parents and the words.

    A queue holds the nodes whose parent is done. In its turn, a node tries the context in its own _AFTER.
    """
    roots, labels, mask = tree[0], tree[1], len(queue) - 1
    head = tail = waiting = 0
    for node in range(roots + labels):
        nodes[node, _AFTER], nodes[node, _CHILD] = tree[2 + node], 0
    for node in range(roots + labels - 1, roots - 1, -1):
        parent, nodes[node, _LABEL], log_probs[node] = tree[2 + node], tree[2 + node + labels], 0.0
        if parent < roots:
            nodes[node, _SIBLING], nodes[node, _AFTER], waiting = waiting, nodes[parent, _AFTER], node
        else:
            nodes[node, _SIBLING], nodes[parent, _CHILD] = nodes[parent, _CHILD], node
    while head < tail or waiting:
        while waiting and tail - head < _BATCH:  # few paths at a time, so that their nodes stay in cache
            queue[tail & mask], waiting = waiting, nodes[waiting, _SIBLING]
            tail += 1
        stop = min(head + _BATCH, tail)
        for turn in range(head, stop):
            context, word = nodes[queue[turn & mask], _AFTER], nodes[queue[turn & mask], _LABEL]
            _prefetch_row(arrays, context, word)
            prefetch(arrays.contexts, context)
            prefetch(arrays.ngrams, word)
        for turn in range(head, stop):
            node = queue[turn & mask]
            context, word = nodes[node, _AFTER], nodes[node, _LABEL]
            row = find_row(arrays, context, word)
            if arrays.ngrams[row, CONTEXT] != context:
                log_probs[node] += arrays.context_floats[context, BACKOFF]
                nodes[node, _AFTER], row = arrays.contexts[context, SHORTER], word
                if nodes[node, _AFTER]:
                    queue[tail & mask] = node
                    tail += 1
                    continue
            log_probs[node] = _LN_10 * max(log_probs[node] + arrays.ngram_floats[row, LOG_PROB], NEVER)
            nodes[node, _AFTER], child = arrays.ngrams[row, STATE], nodes[node, _CHILD]
            while child:
                queue[tail & mask], nodes[child, _AFTER] = child, nodes[node, _AFTER]
                tail, child = tail + 1, nodes[child, _SIBLING]
        head = stop


def _run(loop: Callable[..., None], *arguments: object) -> None:
    bind(__name__, loop.__name__, *arguments)()


@final
class _Builder:
    def __init__(self, reader: ArpaReader, unigrams: Ngrams) -> None:
        self._path, self._words, self.order = reader.path, len(unigrams.ids), max(reader.counts)
        self._counters = np.zeros(2, np.int64)
        # The counts may be wrong, so they get no more room at first than the file's size makes likely.
        least_bytes = _LEAST_COMPRESSED_BYTES if is_compressed(self._path) else _LEAST_BYTES
        self._allocate(
            min(sum(reader.counts.values()), self._path.stat().st_size / least_bytes) / _USUAL_LOAD
        )
        for ngrams in chain([unigrams], reader.longer_ngrams()):
            self._add(ngrams)
        _run(_link, self.arrays, self.order, np.empty(_BATCH, np.int64))

    def _allocate(self, hashed: float) -> None:
        """Any n-gram may become a context. The room for those that don't is never touched."""
        if (rows := self._words + int(hashed) + 1) > _MOST_ROWS or self._words > _WORD_MASK:
            raise InputError(f"{self._path} has too many n-grams; prune it, or make it a KenLM binary")
        ngrams, contexts = np.zeros((rows, 4), np.int32), np.zeros((rows + 1, 2), np.int32)
        self.arrays = Arrays(
            ngrams, ngrams.view(np.float32), contexts, contexts.view(np.float32), self._words
        )

    def _add(self, ngrams: Ngrams) -> None:
        count, order = ngrams.ids.shape
        if order >= self.order:  # nothing backs off from the longest n-grams
            ngrams.numbers[:, 1] = 0
        most = self._counters[_NGRAMS] + count * (order - 1)
        if most > _MOST_LOAD * (len(self.arrays.ngrams) - self._words):
            old, used = self.arrays, self._counters[_CONTEXTS] + 1
            self._allocate(1.25 * most / _USUAL_LOAD)
            self.arrays.contexts[:used] = old.contexts[:used]
            _run(_move, old.ngrams, self.arrays)
        _run(_add, self.arrays, self._counters, *ngrams)


@final
class _Scorer:
    """It keeps the arguments of `_score`, since binding them takes longer than a small tree does."""

    def __init__(self, arrays: Arrays, size: int) -> None:
        self.room = 1 << max(size, 1000).bit_length()
        self.tree, nodes = np.empty(2 * self.room + 2, np.int32), np.empty((self.room, 4), np.int32)
        queue, self.log_probs = np.empty(self.room, np.int32), np.empty(self.room)
        self.buffer, self.state_at = self.tree.data, nodes[:, _AFTER].data.__getitem__
        self.run = bind(__name__, _score.__name__, arrays, self.tree, nodes, queue, self.log_probs)


@final
class NgramTable:
    """An ARPA file's model. Its scores are natural logs, and never below that of `arpa.NEVER`."""

    empty = 0  # the state without any context

    def __init__(self, reader: ArpaReader, unknown: str) -> None:
        built = _Builder(reader, reader.unigrams(unknown))
        self.arrays, self.order, self.index = built.arrays, built.order, reader.index
        self.words, self.counts = self.index.words, [reader.counts.get(n + 1, 0) for n in range(self.order)]
        self.start = int(self.arrays.ngrams[START_ID, STATE])
        self._ids = dict(zip(self.words, range(len(self.words)), strict=True))
        del self._ids[START]  # it is never predicted, and its probability means nothing
        self._threads_own = threading.local()

    def ids(self, words: Sequence[str]) -> list[int]:
        return list(map(self._ids.get, words, repeat(UNKNOWN_ID)))

    def _scorer(self, size: int) -> _Scorer:
        scorer = getattr(self._threads_own, "scorer", None)
        if scorer is None or scorer.room <= size:
            scorer = self._threads_own.scorer = _Scorer(self.arrays, size)
        return scorer

    def score(
        self, roots: Sequence[int], parents: Sequence[int], labels: Sequence[str], keep: Sequence[int]
    ) -> tuple[Array, list[int]]:
        """Do what `LanguageModel.score` does."""
        first, count, ids = len(roots), len(labels), map(self._ids.get, labels, repeat(UNKNOWN_ID))
        scorer = self._scorer(first + count)
        struct.pack_into(f"{2 + first + 2 * count}i", scorer.buffer, 0, first, count, *roots, *parents, *ids)
        scorer.run()
        return scorer.log_probs[first : first + count].copy(), list(map(scorer.state_at, keep))

    def score_chains(
        self, states: Sequence[int], ids: Array, bounds: Array, keep_ends: bool = False
    ) -> tuple[Array, list[int]]:
        """Score sentences that lie end to end, each after its own state."""
        first, count = len(states), len(ids)
        scorer, parents = self._scorer(first + count), np.arange(first - 1, first - 1 + count, dtype=np.int32)
        parents[bounds[:-1]] = np.arange(first)
        parts = [first, count, *states], parents, np.where(ids == START_ID, UNKNOWN_ID, ids)
        np.concatenate(parts, out=scorer.tree[: 2 + first + 2 * count])
        scorer.run()
        ends = (first - 1 + bounds[1:]).tolist() if keep_ends else ()
        return scorer.log_probs[first : first + count].copy(), list(map(scorer.state_at, ends))
