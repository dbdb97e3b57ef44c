"""Spreads a program over a few streams, so that calls which share no memory may run side by side.

A small step is hundreds of kernels that each fill a fraction of the GPU.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnlm.backend.accesses import Access, accesses
from nnlm.backend.device import ALL_GATHER, ALL_REDUCE, EXCHANGE, Call, Loop

STREAMS = 4


class Place(NamedTuple):
    stream: int
    waits_for: list[int]  # earlier items in other streams, by their number in the program


def _is_exchange(item: Call | Loop) -> bool:
    calls = item.first if isinstance(item, Loop) else [item]
    return any(call.kernel in (ALL_REDUCE, ALL_GATHER) or call.label == EXCHANGE for call in calls)


def _conflicts(items: Sequence[Call | Loop]) -> Iterator[set[int]]:
    """For each item, the earlier ones that write what it uses, or read what it writes."""
    earlier = defaultdict[int, list[tuple[int, Access]]](list)  # by allocation
    for number, item in enumerate(items):
        own = list(accesses(item))
        yield {
            other
            for mine in own
            for other, theirs in earlier[id(mine.owner)]
            if (mine.written or theirs.written) and mine.overlaps(theirs)
        }
        for mine in own:
            earlier[id(mine.owner)].append((number, mine))


def place_in_streams(items: Sequence[Call | Loop], streams: int = STREAMS) -> list[Place]:
    """An item goes behind one that it must wait for anyway, or else into the stream that has rested longest.

    Exchanges between ranks have the last stream to themselves. That keeps them in the same order on every
    rank, and lets each start once its gradients are done, while the backward pass goes on.
    """
    computing = range(streams - any(map(_is_exchange, items)))
    places = list[Place]()
    last = [-1] * streams  # the latest item of each stream
    finished = {-1: last.copy()}  # once an item is done: the latest item of each stream known to be done
    for number, (item, conflicts) in enumerate(zip(items, _conflicts(items), strict=True)):
        needed = [max((finished[other][s] for other in conflicts), default=-1) for s in range(streams)]
        free = [s for s in computing if last[s] <= needed[s]]
        if _is_exchange(item):
            stream = streams - 1
        elif free:
            stream = max(free, key=last.__getitem__)
        else:
            stream = min(computing, key=last.__getitem__)
        known, waits_for = finished[last[stream]], []
        for other in sorted(conflicts, reverse=True):
            if other > known[places[other].stream]:
                waits_for.append(other)
                known = list(map(max, known, finished[other]))
        finished[number] = [*known[:stream], number, *known[stream + 1 :]]
        last[stream] = number
        places.append(Place(stream, waits_for))
    return places
