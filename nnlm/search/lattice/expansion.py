"""Splitting a lattice's states by the words before them, so that a language model can score each arc.

Paths are added best first, by the first pass's costs, so a bound on the work drops the least likely ones.
"""

import math
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.formats.lattice import FINAL, NO_WORD, Arcs, Lattice
from nnlm.search.lattice.paths import best_path, first_arcs, run_kernel, state_count

DEFAULT_MERGE = 3
_FEWEST_WORDS = 10  # a shorter utterance may have the work of one this long
_ARCS_A_HISTORY = 100  # one history has an arc for each next word and each way to align it
_FIRST_ROOM = 1 << 16


class Limits(NamedTuple):
    """Histories with the same last `merge` words are merged. With None, only if there are too many."""

    histories: int  # for each word of the first pass's best path
    merge: int | None = None
    beam: float = math.inf
    least_merge: int = 0  # for when there are too many


class Expansion(NamedTuple):
    """An ordered lattice, and the tree of its word histories. History 0 is the empty one."""

    lattice: Lattice
    ends: HostArray  # [arcs]: the history that each arc's word ends, or 0 if it has none to score
    parents: HostArray  # [histories], each before its children
    labels: HostArray  # [histories]: the last word's. One past the lattice's labels stands for `</s>`
    bounded: bool  # whether the bound on the work left paths out


def expand(lattice: Lattice, cost: HostArray, spoken: HostArray, limits: Limits) -> Expansion:
    """`cost` is the first pass's for each arc, and `spoken` says which labels are to be scored."""
    arcs = lattice.arcs
    if not len(cost):
        return Expansion(lattice, arcs.label, np.zeros(1, np.int64), np.zeros(1, np.int64), False)
    path, to_end = best_path(arcs.source, arcs.target, cost)
    regret = (cost + to_end[arcs.target] - to_end[arcs.source]).clip(0)
    order = np.lexsort((regret, arcs.source))
    word = np.where(
        arcs.target == FINAL, len(lattice.words), np.where(spoken[arcs.label], arcs.label, NO_WORD)
    )
    most_histories = limits.histories * max(_FEWEST_WORDS, int(np.count_nonzero(word[path])))

    for merge in [limits.merge] if limits.merge else [0, max(DEFAULT_MERGE, limits.least_merge)]:
        states, found, histories, bounded = _search(
            arcs, order, word, regret, merge, limits.beam, most_histories
        )
        if not bounded:
            break

    number = np.full(len(states) + 1, FINAL)
    number[np.argsort(states[:, 0], kind="stable")] = np.arange(len(states))
    source, target, origin, ends = found[np.argsort(number[found[:, 0]], kind="stable")].T
    expanded = arcs.take(order[origin])._replace(source=number[source], target=number[target])
    parents, labels = histories[:, :2].T.copy()
    return Expansion(lattice._replace(arcs=expanded), ends.copy(), parents, labels, bounded)


def _search(
    arcs: Arcs,
    order: HostArray,
    word: HostArray,
    regret: HostArray,
    merge: int,
    beam: float,
    most_histories: int,
) -> tuple[HostArray, HostArray, HostArray, bool]:
    """The kernel's states, arcs and histories, and whether it met a bound."""
    old_states = state_count(arcs)
    given = first_arcs(arcs.source, old_states), arcs.target[order], word[order], regret[order]
    most_arcs = _ARCS_A_HISTORY * most_histories + old_states
    allowed = min(_FIRST_ROOM, most_arcs)
    while True:  # a kernel cannot allocate, so it starts again when its room is full
        room = allowed + old_states + 1  # the last path is always finished
        states, found, histories, waiting = (np.zeros((room, width), np.int64) for width in (2, 4, 4, 2))
        tables = (np.zeros((1 << (room * 4 // 3).bit_length(), 2), np.int64) for _ in range(2))
        counts = np.zeros(4, np.int64)
        limits = min(merge, old_states), float(beam), min(most_histories + 1, room), allowed
        run_kernel(
            "expand", *given, *limits, states, found, histories, counts, *tables, np.zeros(room), waiting
        )
        if not counts[3] or counts[1] < allowed or allowed == most_arcs:
            return states[: counts[0]], found[: counts[1]], histories[: counts[2]], bool(counts[3])
        allowed = min(4 * allowed, most_arcs)
