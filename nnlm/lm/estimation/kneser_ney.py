"""Interpolated modified Kneser-Ney (Chen and Goodman, 1998), with the numbers of KenLM's lmplz.

1. Each token's context is sorted, nearest word first. That walks a tree, in which a context's parent lacks
   its farthest word.
2. A context's counts are complete when the walk leaves it. They go on a stack, and count for its parent.
3. Off the stack, parents come before children, and so do the probabilities that these interpolate with.
4. Backoff weights are in their contexts' order. A stable sort by the last word puts the n-grams in the same.

Only tables of order by words stay in memory.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.compiler.library import bind
from nnlm.lm.estimation import kernels as k
from nnlm.lm.estimation.sorting import Rows, Sorter, Stack

Discounts: TypeAlias = tuple[float, float, float]  # of the counts 1, 2, and 3 or more
Block: TypeAlias = tuple[Rows, Rows]  # n-grams as `k.interpolate` writes them, and any costs of backing off

FALLBACK: Discounts = 0.5, 1.0, 1.5
_NODE_NUMBERS = 1 << 20  # in a block
_BLOCK_ROWS = 1 << 15

log = logging.getLogger("nnlm")


def estimate_discounts(counts_of_counts: Sequence[int]) -> Discounts | None:
    """Return None if the formulas fail. They run in float32, so that they fail just where lmplz's do."""
    n = np.array(counts_of_counts, np.float32)
    if not n[1:4].all():
        return None
    counts = np.arange(1, 4, dtype=np.float32)
    discounts = counts - (counts + 1) * (n[1] / (n[1] + 2 * n[2])) * n[2:5] / n[1:4]
    one, two, more = discounts.tolist()
    # A discount of zero, which lmplz accepts, can leave a context no probability for its unseen words.
    return (one, two, more) if discounts.min() > 0 else None


def _costs(probabilities: NDArray[np.float64]) -> Rows:
    return np.asarray(np.rint(-k.COST_UNITS * np.log10(probabilities.clip(k.SMALLEST, 1))), np.int32)


@final
class KneserNey:
    """A model, whose n-grams wait on disk.

    `tokens` are blocks of ids below `sorter.words`, with `end` after each sentence, and without `start`.
    There is a pruning threshold for each order. The words in `unprunable` have a unigram in any case.
    """

    def __init__(
        self,
        tokens: Iterable[NDArray[np.int32]],
        start: int,
        end: int,
        thresholds: Sequence[int],
        unprunable: Collection[int],
        sorter: Sorter,
    ) -> None:
        self.order, self._sorter, self._thresholds = len(thresholds), sorter, np.array(thresholds, np.int64)
        self._ids = np.full(sorter.words, -1, np.int32)  # ours, for each of the caller's
        self._ids[[start, end]] = k.START, k.END
        self._ngrams = [Stack(sorter.folder / f"ngrams-{depth}") for depth in range(self.order)]
        self._backoffs = [Stack(sorter.folder / f"backoffs-{depth}") for depth in range(self.order)]
        self._nodes = Stack(sorter.folder / "nodes")
        self._kept: list[tuple[NDArray[np.int64], NDArray[np.int64]]] = []  # for each block of nodes

        counter = self._count(tokens)
        self.discounts = self._choose_discounts(counter)
        probabilities = np.zeros((self.order, sorter.words))
        probabilities[0] = self._make_unigrams(counter, self._ids[[start, end, *unprunable]])
        self.sizes: list[int] = np.sum([ngrams for ngrams, _ in self._kept], axis=0).tolist()
        self.sizes[0] = len(self._unigrams)
        self._interpolate(probabilities)

    def in_own_order(self, words: Sequence[str]) -> list[str]:
        """Rearrange the caller's words, so that the ids in `blocks` index them."""
        return [words[index] for index in np.argsort(self._ids).tolist()]

    def _rows(self, tokens: Iterable[NDArray[np.int32]], last: Rows) -> Iterator[Rows]:
        numbered, context = np.array([k.END + 1]), np.full(self.order, k.START, np.int32)
        for block in tokens:
            rows = np.empty((len(block), self.order), np.int32)
            bind(k.__name__, "list_ngrams", block, self._ids, numbered, context, last, rows)()
            yield rows
        self._ids[self._ids < 0] = np.arange(numbered[0], len(self._ids))

    def _count(self, tokens: Iterable[NDArray[np.int32]]) -> k.Counter:
        order, words = self.order, self._sorter.words
        counter = k.Counter(
            cursor=np.zeros(3, np.int64),
            context=np.zeros(order, np.int32),
            followers=np.zeros((order, words), np.int32),
            sizes=np.zeros(order, np.int64),
            counts=np.zeros((order, words), np.int64),
            occurrences=np.zeros((order, words), np.int64),
            thresholds=self._thresholds,
            last=np.zeros(order, np.int32),
            counts_of_counts=np.zeros((order, 5), np.int64),
            kept_ngrams=np.zeros(order, np.int64),
            kept_contexts=np.zeros(order, np.int64),
        )
        nodes = np.empty(_NODE_NUMBERS + order * (2 * words + k.TRAILER), np.int32)

        def push() -> None:
            self._nodes.push(nodes[: counter.cursor[k.USED]])
            self._kept.append((counter.kept_ngrams.copy(), counter.kept_contexts.copy()))
            counter.cursor[k.USED] = counter.kept_ngrams[:] = counter.kept_contexts[:] = 0

        by_context = self._sorter.sorted(self._rows(tokens, counter.last), order, keys=order - 1)
        for rows in chain(by_context, [np.full((1, order), -1, np.int32)]):
            counter.cursor[k.ROW] = 0
            while counter.cursor[k.ROW] < len(rows):
                bind(k.__name__, "count_contexts", rows, counter, nodes, _NODE_NUMBERS)()
                if counter.cursor[k.USED] >= _NODE_NUMBERS:
                    push()
        push()
        return counter

    def _choose_discounts(self, counter: k.Counter) -> list[Discounts]:
        # lmplz tallies the last n-gram of each order by its occurrences. On a small text, that shows.
        tallied, last = counter.counts[0].copy(), counter.last[-1]
        tallied[last] = counter.occurrences[0, last]
        counter.counts_of_counts[0] = np.bincount(tallied[tallied < 5], minlength=5)
        estimated = list(map(estimate_discounts, counter.counts_of_counts.tolist()))
        if failed := [f"{order}-grams" for order, each in enumerate(estimated, 1) if not each]:
            log.info(
                "the text is too small or too regular for the discounts of %s; falling back to %g, %g and %g",
                ", ".join(failed),
                *FALLBACK,
            )
        return [each or FALLBACK for each in estimated]

    def _make_unigrams(self, counter: k.Counter, unprunable: Rows) -> NDArray[np.float64]:
        """Return each word's probability. What is freed goes equally to all listed words but <s>."""
        counts, occurrences = counter.counts[0], counter.occurrences[0]
        is_kept = occurrences > self._thresholds[0]
        is_kept[k.END] = True
        is_listed = is_kept | (occurrences == 0)
        is_listed[unprunable] = True
        own = is_kept * (counts - np.array([0, *self.discounts[0]])[counts.clip(max=3)]) / counts.sum()
        probabilities: NDArray[np.float64] = own + (1 - own.sum()) / (is_listed.sum() - 1)
        probabilities[k.START] = 1
        listed = np.flatnonzero(is_listed).astype(np.int32)
        self._unigrams = np.column_stack([listed, _costs(probabilities[listed])])
        self._is_context = occurrences > 0
        self._is_context[[k.START, k.END]] = True, False
        return probabilities

    def _interpolate(self, probabilities: NDArray[np.float64]) -> None:
        discounts = np.array([[0, *each] for each in self.discounts])
        context, widths = np.zeros(self.order, np.int32), np.arange(self.order) + 2
        for nodes, (kept, contexts) in zip(self._nodes.pop_all(), reversed(self._kept), strict=True):
            ngrams, backoffs = (
                k.Section(np.empty((self.order, sizes.max()), np.int32), sizes.copy())
                for sizes in (kept * widths, contexts)
            )
            bind(k.__name__, "interpolate", nodes, discounts, context, probabilities, ngrams, backoffs)()
            for depth in range(1, self.order):
                rows = ngrams.values[depth, : kept[depth] * widths[depth]].reshape(-1, widths[depth])
                self._ngrams[depth].push(rows)
                self._backoffs[depth].push(backoffs.values[depth, : contexts[depth]])

    def blocks(self, order: int) -> Iterator[Block]:
        """Yield the n-grams of one order. This can be done once."""
        rows = self._ngrams[order - 1].pop_all() if order > 1 else iter([self._unigrams])
        if order == self.order:
            return ((block, np.empty(0, np.int32)) for block in _small(rows))
        waiting = self._backoffs[order].pop_all()
        if order > 1:
            return _with_backoffs(_small(self._sorter.sorted(rows, order + 1, keys=1)), waiting)
        backoffs = np.zeros(len(self._is_context), np.int32)
        backoffs[self._is_context] = np.concatenate(list(waiting))
        return ((block, backoffs[block[:, 0]]) for block in _small(rows))


def _small(blocks: Iterable[Rows]) -> Iterator[Rows]:
    """Copies, because the sorter uses its memory again."""
    for rows in blocks:
        for start in range(0, len(rows), _BLOCK_ROWS):
            yield rows[start : start + _BLOCK_ROWS].copy()


def _with_backoffs(blocks: Iterable[Rows], waiting: Iterator[Rows]) -> Iterator[Block]:
    """Every n-gram that does not end a sentence is a context, and takes the next weight."""
    held = np.empty(0, np.int32)
    for rows in blocks:
        is_context = rows[:, 0] != k.END
        needed = np.count_nonzero(is_context)
        while len(held) < needed:
            held = np.append(held, next(waiting))
        backoffs = np.zeros(len(rows), np.int32)
        backoffs[is_context], held = held[:needed], held[needed:]
        yield rows, backoffs
