"""What a GPU does to a recorded program: it rounds operands to bfloat16, and spreads calls over streams.

A small step is hundreds of kernels that each fill a fraction of the GPU, so those that share no memory run
side by side.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import COLLECTIVES, EXCHANGE, Allocation, Array, Call, Loop
from nnlm.backend.fusion import Access, History, accesses
from nnlm.backend.recorder import Recorder
from nnlm.backend.signature import Out, Reals, Shorts, operation

STREAMS = 4


@operation
def round_to_bfloat16(recorder: Recorder, x: Reals, out: Out[Shorts]) -> None:
    """The one kernel that only the GPU has."""


def _copy_of(x: Array, allocate: Callable[[int], Allocation]) -> Array:
    """An allocation has one bfloat16 twin, so that all views and all programs share their copies' memory."""
    whole = x.owner
    whole.halves = whole.halves or allocate(whole.nbytes // 2)
    address = whole.halves.address + (x.address - whole.address) // 2
    return Array(address, x.shape, np.dtype(np.uint16), whole.halves)


def _wants_bfloat16(call: Call) -> bool:
    return call.kernel == "gemm" and call.precision == "bfloat16" and call.real == np.float32


def with_rounded_operands(
    items: Iterable[Call | Loop], allocate: Callable[[int], Allocation]
) -> Iterator[Call | Loop]:
    """An operand is rounded once for all the products that read it before it changes.

    The products inside loops stay in TF32: they are so small that rounding would take as long as they do.
    """
    rounded = dict[Array, Access]()
    for item in items:
        if isinstance(item, Call) and _wants_bfloat16(item):
            copies = []
            for x in item.arguments[:2]:
                assert isinstance(x, Array)
                copies.append(_copy_of(x, allocate))
                if x not in rounded:
                    rounded[x] = Access(x.owner, x.address, x.address + x.nbytes)
                    yield item._replace(kernel="round_to_bfloat16", arguments=(x.flat, copies[-1].flat))
            item = item._replace(arguments=(*copies, *item.arguments[2:]))
        yield item
        if rounded:
            writes = [each for each in accesses(item) if each.written]
            rounded = {x: read for x, read in rounded.items() if not any(map(read.overlaps, writes))}


class Place(NamedTuple):
    stream: int
    waits_for: list[int]  # earlier items in other streams, by their number in the program


def _is_exchange(item: Call | Loop) -> bool:
    calls = item.first if isinstance(item, Loop) else [item]
    return any(call.kernel in COLLECTIVES or call.label == EXCHANGE for call in calls)


def place_in_streams(items: Sequence[Call | Loop]) -> list[Place]:
    """An item goes behind one that it must wait for anyway, or else into the stream that has rested longest.

    Exchanges between ranks have the last stream to themselves. That keeps them in the same order on every
    rank, and lets each start once its gradients are done, while the backward pass goes on.
    """
    computing = range(STREAMS - any(map(_is_exchange, items)))
    places, history = list[Place](), History()
    last = [-1] * STREAMS  # the latest item of each stream
    finished = {-1: last.copy()}  # once an item is done: the latest item of each stream known to be done
    for number, item in enumerate(items):
        used = list(accesses(item))
        conflicts = history.conflicts(used)
        history.add(number, used)
        needed = [max((finished[other][s] for other in conflicts), default=-1) for s in range(STREAMS)]
        free = [s for s in computing if last[s] <= needed[s]]
        if _is_exchange(item):
            stream = STREAMS - 1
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
