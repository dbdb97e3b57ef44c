"""The loops of Kneser-Ney estimation. `kneser_ney.py` explains the passes.

A context is kept nearest word first, and its depth is its length. Tables have a row for each depth, so that
row 0 is for unigrams. The `nodes` of the tree of contexts lie end to end, each as

    word count  word count ...  farthest-word depth followers

where a count is negative if its n-gram is pruned.
"""

import math
from typing import Any, NamedTuple

from nnlm.compiler.library import helper

Array = Any

START, END = 0, 1  # ids
TRAILER = 3  # numbers after a node's followers
COST_UNITS = 1_000_000  # a cost is a whole number of these parts of -log10(p)
SMALLEST = 1e-99  # ARPA's zero
ROW, DEPTH, USED = range(3)  # of `Counter.cursor`

_MOST_COUNT = 2**31 - 1


class Counter(NamedTuple):
    """The open contexts, one at each depth, and the words that have followed them."""

    cursor: Array  # the next row, the depth of the longest open context, and how much of `nodes` is filled
    context: Array  # [order]
    followers: Array  # [order, words]
    sizes: Array  # [order]: how many followers there are
    counts: Array  # [order, words]: Kneser-Ney's, mostly of the different words before the n-gram
    occurrences: Array  # [order, words]
    thresholds: Array  # [order]: an n-gram is pruned unless it has more occurrences
    last: Array  # [order]: see `list_ngrams`
    counts_of_counts: Array  # [order, 5]
    kept_ngrams: Array  # [order]: in `nodes`
    kept_contexts: Array  # [order]: in `nodes`


def list_ngrams(tokens: Array, ids: Array, numbered: Array, context: Array, last: Array, rows: Array) -> None:
    """Give each token a row: its context, padded with <s>, and itself. Ids go by first appearance.

    `last` becomes the greatest row, if the word is compared first.
    """
    longest = rows.shape[1] - 1
    for at in range(len(tokens)):
        if ids[tokens[at]] < 0:
            ids[tokens[at]] = numbered[0]
            numbered[0] += 1
        word = ids[tokens[at]]
        for back in range(longest):
            rows[at, back] = context[back]
        rows[at, longest] = word
        if word >= last[longest]:
            same = _common_length(context, last, longest)
            if word > last[longest] or (same < longest and context[same] > last[same]):
                for column in range(longest + 1):
                    last[column] = rows[at, column]
        for back in range(longest):
            before = rows[at, back - 1] if back else word
            context[back] = START if word == END else before


@helper
def _common_length(first: Array, second: Array, most: int) -> int:
    same = 0
    while same < most and first[same] == second[same]:
        same += 1
    return same


@helper
def _add(counter: Counter, depth: int, word: int, occurrences: int) -> None:
    if not counter.counts[depth, word]:
        counter.followers[depth, counter.sizes[depth]] = word
        counter.sizes[depth] += 1
    counter.counts[depth, word] += 1
    counter.occurrences[depth, word] += occurrences


@helper
def _close(counter: Counter, depth: int, nodes: Array, used: int) -> int:
    """Write the context's node, and count its followers for the next shorter one. Return the new `used`."""
    size, total = counter.sizes[depth], 0
    for index in range(size):
        word = counter.followers[depth, index]
        count, occurrences = counter.counts[depth, word], counter.occurrences[depth, word]
        counter.counts[depth, word] = counter.occurrences[depth, word] = 0
        _add(counter, depth - 1, word, occurrences)
        total += occurrences
        is_last = word == counter.last[-1] and _common_length(counter.context, counter.last, depth) == depth
        if (tallied := occurrences if is_last else count) < counter.counts_of_counts.shape[1]:
            counter.counts_of_counts[depth, tallied] += 1
        is_kept = occurrences > counter.thresholds[depth]
        counter.kept_ngrams[depth] += is_kept
        nodes[used + 2 * index] = word
        nodes[used + 2 * index + 1] = min(count, _MOST_COUNT) * (1 if is_kept else -1)
    counter.sizes[depth] = 0
    if depth > 1 and total <= counter.thresholds[depth - 1]:  # it is pruned, and so is all that follows it
        return used
    counter.kept_contexts[depth] += 1
    end: int = used + 2 * size + TRAILER
    nodes[end - 3], nodes[end - 2], nodes[end - 1] = counter.context[depth - 1], depth, size
    return end


def count_contexts(rows: Array, counter: Counter, nodes: Array, enough: int) -> None:
    """Go through rows sorted by context, until `nodes` holds enough. A row of -1 closes all contexts."""
    at, depth, used = counter.cursor[ROW], counter.cursor[DEPTH], counter.cursor[USED]
    context, longest = counter.context, rows.shape[1] - 1
    while at < len(rows) and used < enough:
        same = 0
        while same < depth and rows[at, same] == context[same]:
            same += 1
        while depth > same:
            used = _close(counter, depth, nodes, used)
            depth -= 1
        if rows[at, longest] >= 0:
            while depth < longest and not (depth and context[depth - 1] == START):
                context[depth] = rows[at, depth]
                depth += 1
            _add(counter, depth, rows[at, longest], 1)
        at += 1
    counter.cursor[ROW], counter.cursor[DEPTH], counter.cursor[USED] = at, depth, used


class Section(NamedTuple):
    """Where a block's results go. Each row is filled from its end to its start."""

    values: Array  # [order, any]
    left: Array  # [order]: how much of each row is still empty


@helper
def _prepend(section: Section, depth: int, value: int) -> None:
    section.left[depth] -= 1
    section.values[depth, section.left[depth]] = value


@helper
def _cost(probability: float) -> int:
    return int(0.5 - COST_UNITS * math.log10(min(max(probability, SMALLEST), 1.0)))


def interpolate(
    nodes: Array, discounts: Array, context: Array, probabilities: Array, ngrams: Section, backoffs: Section
) -> None:
    """Go through the nodes backward, so that a context's shorter ones have filled in `probabilities`.

    An n-gram is written as its words, last first, and its cost.
    """
    start = len(nodes)
    while start:
        depth, size = nodes[start - 2], nodes[start - 1]
        context[depth - 1] = nodes[start - 3]
        stop = start - TRAILER
        start = stop - 2 * size

        total, freed = 0, 0.0
        for at in range(start, stop, 2):
            count = nodes[at + 1]
            total += abs(count)
            freed += discounts[depth, min(count, 3)] if count > 0 else -count
        _prepend(backoffs, depth, _cost(freed / total))

        for at in range(start, stop, 2):
            word, count = nodes[at], nodes[at + 1]
            if count > 0:
                mass = count - discounts[depth, min(count, 3)] + freed * probabilities[depth - 1, word]
                probabilities[depth, word] = mass / total
                _prepend(ngrams, depth, _cost(mass / total))
                for back in range(depth - 1, -1, -1):
                    _prepend(ngrams, depth, context[back])
                _prepend(ngrams, depth, word)
