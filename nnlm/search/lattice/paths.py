"""Putting a lattice in order, and finding its best paths.

In an *ordered* lattice, state 0 is the start, every arc leads to a higher state or is final, every arc is on
a whole path, and arcs are sorted by source.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.errors import InputError
from nnlm.formats.lattice import FINAL, Arcs, Lattice

_LARGEST_COST = 1e30  # Kaldi's are float32
_MOST_CELLS = 10**8  # in the oracle's table of edit distances, at four bytes each


def run_kernel(name: str, *arguments: Any) -> None:
    bind("nnlm.search.lattice.kernels", name, *arguments)()


def first_arcs(source: HostArray, states: int) -> HostArray:
    """Where each state's arcs start once they are sorted by source, and where the last one's end."""
    return np.append(0, np.cumsum(np.bincount(source, minlength=states)))


def state_count(arcs: Arcs) -> int:
    """Of an ordered lattice."""
    return int(arcs.source[-1]) + 1 if len(arcs.source) else 0


def ordered(lattice: Lattice) -> Lattice:
    """It has no arcs if no path reaches a final state."""
    arcs = lattice.arcs
    costs = np.stack([arcs.graph, arcs.acoustic])
    if not (usable := costs > -_LARGEST_COST).all():
        raise InputError(f"{lattice.where} has a cost of {costs[~usable][0]}; check what wrote it")
    possible = np.flatnonzero((costs < _LARGEST_COST).all(0))
    source, target, start = arcs.source[possible], arcs.target[possible], lattice.start
    if start < 0 or FINAL not in target:
        return lattice._replace(start=0, arcs=Arcs.of([]))
    if max(source.max(), target.max(), start) > 2 * len(source):  # few of the states' numbers are in use
        used = np.unique(np.concatenate([source, target, [start]]))[1:]
        source, start = np.searchsorted(used, source), int(np.searchsorted(used, start))
        target = np.where(target == FINAL, FINAL, np.searchsorted(used, target))
    end = int(max(source.max(), target.max(), start)) + 1
    target = np.where(target == FINAL, end, target)
    if np.bincount(source[target == end]).max() > 1:
        raise InputError(f"{lattice.where} gives a state two final weights; keep one")

    order, after_start = _sorted_states(source, target, start, end + 1)
    if order[-1] < 0:
        raise InputError(f"{lattice.where} has a cycle; give a recognizer's lattice, not a grammar")
    useful = after_start & _sorted_states(target, source, end, end + 1)[1]
    number = np.empty(end + 1, np.int64)
    number[order], number[end] = np.cumsum(useful[order]) - 1, FINAL
    kept = np.flatnonzero(useful[source] & useful[target])
    kept = kept[np.argsort(number[source[kept]], kind="stable")]
    arcs = arcs.take(possible[kept])._replace(source=number[source[kept]], target=number[target[kept]])
    return lattice._replace(start=0, arcs=arcs)


def _sorted_states(
    source: HostArray, target: HostArray, origin: int, states: int
) -> tuple[HostArray, HostArray]:
    """The states in topological order, and whether each can be reached from `origin`."""
    order, reached = np.full(states, -1), (np.arange(states) == origin).astype(np.int64)
    targets, entering = target[np.argsort(source)], np.bincount(target, minlength=states)
    run_kernel("sort_states", first_arcs(source, states), targets, entering, order, reached)
    return order, reached > 0


def best_path(source: HostArray, target: HostArray, cost: HostArray) -> tuple[HostArray, HostArray]:
    """An ordered lattice's cheapest path, and each state's least cost to the end; FINAL's is the last."""
    if not len(source):
        return np.empty(0, np.int64), np.zeros(1)
    states = int(source[-1]) + 1
    to_end, path = np.append(np.full(states, np.inf), 0.0), np.full(states, -1)
    run_kernel("best_path", source, target, cost, to_end, np.full(states, -1), path)
    return path[path >= 0], to_end


def oracle_errors(arcs: Arcs, spellings: Sequence[Sequence[str]], reference: Sequence[str]) -> int:
    """The fewest errors of any path of an ordered lattice. `spellings` has the units of each label."""
    if not len(arcs.source):
        return len(reference)
    numbers = {unit: number for number, unit in enumerate(reference)}
    truth = np.array([numbers[unit] for unit in reference], np.int32)
    units = np.array([numbers.get(unit, -1) for unit in chain(*spellings)], np.int32)
    bounds = np.cumsum([0, *map(len, spellings)])
    row_of = np.full(state_count(arcs) + 1, -1)
    run_kernel("share_rows", arcs.source, arcs.target, row_of, np.empty_like(row_of))
    rows = int(row_of.max()) + 1
    if rows * len(truth) > _MOST_CELLS:
        raise InputError(
            f"a lattice with {rows:,} states side by side and a reference of length {len(truth):,} are too "
            "large for the oracle's error rate; prune the lattice, or decode shorter segments"
        )
    errors = np.full((rows + 2, len(truth) + 1), 1 << 30, np.int32)
    errors[0, 0] = 0
    run_kernel("fewest_errors", arcs.source, arcs.target, row_of, arcs.label, bounds, units, truth, errors)
    return int(errors[row_of[-1], -1])
