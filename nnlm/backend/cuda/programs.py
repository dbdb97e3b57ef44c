"""What a GPU does to a recorded program: it rounds operands, reorders calls and spreads them over streams.

A small step is hundreds of kernels that each fill a fraction of the GPU, so those that share no memory run
side by side.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.cuda.launch import is_narrow
from nnlm.backend.device import BFLOAT16, COLLECTIVES, EXCHANGE, Allocation, Array, Call, Loop
from nnlm.backend.fusion import Access, History, accesses

STREAMS = 4
# Multiplications. A smaller product of float32 arrays stays in TF32: at an H100's rated speeds, bfloat16
# would save it under three microseconds, which launches to round its operands would use up.
LEAST_TO_ROUND = 10**9


def _copy_of(x: Array, allocate: Callable[[int], Allocation]) -> Array:
    """An allocation has one bfloat16 twin, so that all views and all programs share their copies' memory."""
    whole = x.owner
    whole.halves = whole.halves or allocate(whole.nbytes // 2)
    address = whole.halves.address + (x.address - whole.address) // 2
    return Array(address, x.shape, BFLOAT16, whole.halves)


def _operands_to_round(call: Call) -> list[int]:
    """Their places among the arguments. cuBLAS wants both in bfloat16 if either is, or the result."""
    if call.kernel != "gemm" or call.real != np.float32:
        return []
    a, b, out = (_operand(call, at) for at in range(3))
    multiplications = math.sqrt(a.size * b.size * out.size)
    if is_narrow(call) or (call.precision == "bfloat16" and multiplications >= LEAST_TO_ROUND):
        return [at for at, x in enumerate((a, b)) if x.dtype == np.float32]
    return []


def _operand(call: Call, at: int) -> Array:
    x = call.arguments[at]
    assert isinstance(x, Array)
    return x


def _reading(x: Array) -> Access:
    return Access(x.owner, x.address, x.address + x.nbytes)


def _in_all_turns(first: Array, second: Array, turns: int) -> Array:
    """All from an array's first place in a loop to its last."""
    moved = (turns - 1) * (second.address - first.address)
    if not moved:
        return first
    size = first.size + abs(moved) // first.dtype.itemsize
    return Array(first.address + min(0, moved), (size,), first.dtype, first.owner)


@final
class _Rounder:
    """Gives products bfloat16 copies of their float32 operands, and knows which copies are up to date."""

    def __init__(self, allocate: Callable[[int], Allocation]) -> None:
        self._allocate = allocate
        self._current = list[Access]()

    def _rounding(self, x: Array, product: Call) -> Call:
        arguments = x.flat, None, _copy_of(x, self._allocate).flat, False
        return product._replace(kernel="total", arguments=arguments, rows=len(x) if len(x.shape) == 2 else 0)

    def _unless_current(self, x: Array, product: Call) -> Iterator[Call]:
        if not any(each.covers(_reading(x)) for each in self._current):
            self._current.append(_reading(x))
            yield self._rounding(x, product)

    def _on_copies(self, product: Call, places: Sequence[int]) -> Call:
        arguments = list(product.arguments)
        for at in places:
            arguments[at] = _copy_of(_operand(product, at), self._allocate)
        return product._replace(arguments=tuple(arguments)) if places else product

    def call(self, call: Call) -> Iterator[Call]:
        places = _operands_to_round(call)
        for at in places:
            yield from self._unless_current(_operand(call, at), call)
        yield self._on_copies(call, places)

    def loop(self, loop: Loop) -> Iterator[Call | Loop]:
        """What the loop does not change, such as its weights, is rounded before it."""
        first, second = list[Call](), list[Call]()
        for call, following in zip(loop.first, loop.second, strict=True):
            places = _operands_to_round(call)
            for at in places:
                x, then = _operand(call, at), _operand(following, at)
                whole = _in_all_turns(x, then, loop.turns)
                if any(map(_reading(whole).conflicts, accesses(loop))):
                    first.append(self._rounding(x, call))
                    second.append(self._rounding(then, following))
                else:
                    yield from self._unless_current(whole, call)
            first.append(self._on_copies(call, places))
            second.append(self._on_copies(following, places))
        yield Loop(first, second, loop.turns)

    def forget_overwritten(self, item: Call | Loop) -> None:
        if self._current:
            writes = [each for each in accesses(item) if each.written]
            self._current = [each for each in self._current if not any(map(each.overlaps, writes))]


def with_rounded_operands(
    items: Iterable[Call | Loop], allocate: Callable[[int], Allocation]
) -> Iterator[Call | Loop]:
    """An operand is rounded once for all the products that read it before it changes."""
    rounder = _Rounder(allocate)
    for item in items:
        yield from rounder.call(item) if isinstance(item, Call) else rounder.loop(item)
        rounder.forget_overwritten(item)


def with_early_claims(items: Iterable[Call | Loop]) -> list[Call | Loop]:
    """A table's rows get their slots as soon as they can, so that a scatter can join its input's launch."""
    ordered = list[Call | Loop]()
    for item in items:
        place = len(ordered)
        if isinstance(item, Call) and item.kernel == "claim_rows":
            used = list(accesses(item))
            while place and not any(own.conflicts(x) for x in accesses(ordered[place - 1]) for own in used):
                place -= 1
        ordered.insert(place, item)
    return ordered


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
