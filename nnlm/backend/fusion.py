"""Joins the calls that work row by row, so that a device takes rows through several while they are at hand.

It knows only what the operations declare: which arrays they read and write, and which they treat row by row.
From that, `accesses` finds the bytes that a call uses, and so the calls whose order matters.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, final

from nnlm.backend.device import FUSED, Allocation, Argument, Array, Call, Loop
from nnlm.backend.signature import declared_arguments


class Access(NamedTuple):
    """A use of the bytes from address `start` up to `stop`."""

    owner: Allocation
    start: int
    stop: int
    written: bool = False
    fresh: bool = False  # all of it is written, and what it held does not matter
    by_row: bool = False

    def overlaps(self, other: "Access") -> bool:
        return self.start < other.stop and other.start < self.stop

    def conflicts(self, other: "Access") -> bool:
        """Whether the order of the two matters."""
        return (self.written or other.written) and self.start < other.stop and other.start < self.stop

    def covers(self, other: "Access") -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def matches(self, other: "Access") -> bool:
        return self.start == other.start and self.stop == other.stop


def adds(call: Call) -> bool:
    """Whether the call adds its result to what the output holds."""
    return any(argument for parameter, argument in declared_arguments(call) if parameter.name == "add")


def _of_call(call: Call) -> Iterator[Access]:
    for member in call.unfused():
        for parameter, x in declared_arguments(member):
            if isinstance(x, Array) and (nbytes := x.nbytes):
                fresh, stop = parameter.fresh and not adds(member), x.address + nbytes
                yield Access(x.owner, x.address, stop, parameter.written, fresh, parameter.by_row)


def accesses(item: Call | Loop) -> Iterator[Access]:
    """They come in the order of the arguments. A loop uses all from an array's first place to its last."""
    if isinstance(item, Call):
        yield from _of_call(item)
        return
    for call, following in zip(item.first, item.second, strict=True):
        for first, second in zip(_of_call(call), _of_call(following), strict=True):
            moved = (item.turns - 1) * (second.start - first.start)
            yield Access(first.owner, first.start + min(0, moved), first.stop + max(0, moved), first.written)


@final
class History:
    """The accesses so far to each allocation, with the number of the call or group that made each."""

    def __init__(self) -> None:
        self.uses = defaultdict[Allocation, list[tuple[int, Access]]](list)

    def add(self, number: int, used: Iterable[Access]) -> None:
        for each in used:
            self.uses[each.owner].append((number, each))

    def conflicts(self, used: Iterable[Access]) -> set[int]:
        """The numbers of those that must be done before these accesses."""
        return {number for own in used for number, other in self.uses[own.owner] if own.conflicts(other)}


class _Item(NamedTuple):
    work: Call | Loop
    accesses: list[Access]

    @property
    def rows(self) -> int:
        return self.work.rows if isinstance(self.work, Call) else 0


def _item(work: Call | Loop) -> _Item:
    return _Item(work, list(accesses(work)))


@final
@dataclass
class _Group:
    """Calls on the same rows, or a single item that cannot be fused, with no rows."""

    rows: int
    items: list[_Item] = field(default_factory=list)

    def accesses(self) -> Iterator[Access]:
        return (each for item in self.items for each in item.accesses)

    def admits(self, item: _Item) -> bool:
        """Whatever the call shares with a member must be the same rows to both."""
        return item.rows == self.rows > 0 and all(
            own.by_row and other.by_row and own.matches(other)
            for other in self.accesses()
            for own in item.accesses
            if own.conflicts(other)
        )

    def shares_rows(self, item: _Item) -> bool:
        return any(own.by_row and own.matches(other) for other in self.accesses() for own in item.accesses)


def _without_needless_clears(items: list[_Item]) -> Iterator[_Item]:
    """If the next call to touch a cleared array adds to all of it, that call can overwrite it instead."""
    cleared: dict[Allocation, int] = {}  # the number of the clear that was the last to touch each
    dropped = set()
    for number, (work, used) in enumerate(items):
        owners = [each.owner for each in used]
        for use in used:
            clear = cleared.pop(use.owner, None)
            if clear is None or isinstance(work, Loop) or owners.count(use.owner) > 1:
                continue
            overwriting = _item(_without_add(work))
            overwrites = any(each.fresh and each.matches(use) for each in overwriting.accesses)
            if overwrites and use.matches(items[clear].accesses[0]):
                dropped.add(clear)
                items[number] = overwriting
        if isinstance(work, Call) and work.kernel == "clear" and used:
            cleared[used[0].owner] = number
    return (item for number, item in enumerate(items) if number not in dropped)


def _without_add(call: Call) -> Call:
    arguments = (False if parameter.name == "add" else value for parameter, value in declared_arguments(call))
    return call._replace(arguments=tuple(arguments))


def _grouped(items: Iterable[_Item]) -> list[_Group]:
    """A call moves up past all that it does not depend on, if possible to a group with its rows at hand."""
    groups, history = list[_Group](), History()
    for item in items:
        place = len(groups)
        if item.rows:
            earliest = max(history.conflicts(item.accesses), default=0)
            fitting = [at for at in range(earliest, len(groups)) if groups[at].admits(item)]
            place = max([at for at in fitting if groups[at].shares_rows(item)] or fitting or [place])
        if place == len(groups):
            groups.append(_Group(item.rows))
        groups[place].items.append(item)
        history.add(place, item.accesses)
    return groups


def _unkept(groups: Sequence[_Group], temporary: Iterable[Array]) -> list[frozenset[int]]:
    """For each group, the arrays that it makes, and that nothing else reads before they are overwritten."""
    temporary_owners, history = {array.owner for array in temporary}, History()
    for number, group in enumerate(groups):
        for item in group.items:  # a call that reads and writes the same array reads it first
            history.add(number, sorted(item.accesses, key=lambda each: each.fresh))
    found: list[set[int]] = [set() for _ in groups]
    for owner, uses in history.uses.items():
        for number, made in uses:
            if not (made.fresh and made.by_row):
                continue
            touching = [(at, each) for at, each in uses if each.overlaps(made)]
            inside = [each for at, each in touching if at == number]
            later = [each for at, each in touching if at > number]
            if not later and owner in temporary_owners:
                later = [each for _, each in touching]  # those of the next run
            alike = all(each.by_row and each.matches(made) for each in inside)
            if inside[0].fresh and alike and later and later[0].fresh and later[0].covers(made):
                found[number].add(made.start)
    return [frozenset(addresses) for addresses in found]


def _fused(members: Sequence[Call], unkept: frozenset[int] = frozenset()) -> Call:
    if len(members) == 1:
        return members[0]
    return members[0]._replace(
        kernel=FUSED, arguments=(), rows=members[-1].rows, members=tuple(members), unkept=unkept
    )


def _activates(call: Call, product: Call | Loop) -> bool:
    is_product = isinstance(product, Call) and product.kernel == "gemm"
    return is_product and call.kernel == "activate" and call.arguments[0] == product.arguments[2]  # type: ignore[union-attr]


def _rotated(loop: Loop) -> Iterator[Call | Loop]:
    """If turns begin and end with calls that can be fused, each one's beginning joins the last one's end."""
    head = next((number for number, call in enumerate(loop.first) if not call.rows), 0)
    if not head or loop.first[-1].rows != loop.first[0].rows:
        yield loop
        return
    first, second, third, last = (list(loop.turn(number)) for number in (0, 1, 2, loop.turns - 1))
    yield from first[:head]
    yield Loop(first[head:] + second[:head], second[head:] + third[:head], loop.turns - 1)
    yield from last[head:]


def _fused_loop(loop: Loop) -> Loop:
    """Only neighbors are joined, and only if that is safe in the first turn, the second and the last."""
    turns = [list(map(_item, loop.turn(number))) for number in (0, 1, loop.turns - 1)]
    starts: list[int] = []
    for number in range(len(loop.first)):
        start = starts[-1] if starts else 0
        if not starts or not all(
            _Group(turn[start].rows, turn[start:number]).admits(turn[number]) for turn in turns
        ):
            starts.append(number)
    runs = list(map(slice, starts, [*starts[1:], None]))
    return Loop(
        [_fused(loop.first[run]) for run in runs], [_fused(loop.second[run]) for run in runs], loop.turns
    )


def fuse(recording: Sequence[Call | Loop], temporary: Iterable[Array], loops: bool) -> list[Call | Loop]:
    """The same work in fewer calls. Afterwards, the `temporary` arrays may hold anything."""
    if loops:
        rotated = (
            new for work in recording for new in (_rotated(work) if isinstance(work, Loop) else [work])
        )
        recording = [_fused_loop(work) if isinstance(work, Loop) else work for work in rotated]
    groups = _grouped(_without_needless_clears(list(map(_item, recording))))
    result = list[Call | Loop]()
    for group, unkept in zip(groups, _unkept(groups, temporary), strict=True):
        if not group.rows:
            result.append(group.items[0].work)
            continue
        members = [item.work for item in group.items if isinstance(item.work, Call)]
        if result and _activates(members[0], result[-1]):
            members.insert(0, result.pop())  # type: ignore[arg-type]
        result.append(_fused(members, unkept))
    return result


def on_rows(call: Call, first: int, count: int, moved: dict[int, int]) -> tuple[Argument, ...]:
    """A member's arguments for `count` of its rows. `moved` gives some arrays another address."""
    arguments = list(call.arguments)
    for index, (parameter, x) in enumerate(declared_arguments(call)):
        if parameter.by_row and isinstance(x, Array):
            address = moved.get(x.address) or x.address + x.nbytes // call.rows * first
            arguments[index] = Array(address, (len(x) // call.rows * count, *x.shape[1:]), x.dtype, x.owner)
        elif parameter.by_row and isinstance(x, int):
            arguments[index] = x + first
    return tuple(arguments)


def row_bytes(members: Iterable[Call]) -> dict[int, int]:
    """The size of a row of each array that the calls treat row by row, by the array's address."""
    return {
        each.start: (each.stop - each.start) // call.rows
        for call in members
        for each in accesses(call)
        if each.by_row
    }


def bytes_moved(call: Call) -> int:
    """The call's memory traffic, if it reads each array once and writes each once. A table counts whole."""
    read, written = dict[int, int](), dict[int, int]()
    for member in call.unfused():
        for each in sorted(accesses(member), key=lambda each: each.written):
            if not each.fresh and each.start not in written:
                read[each.start] = each.stop - each.start
            if each.written:
                written[each.start] = each.stop - each.start
    return sum(read.values()) + sum(size for start, size in written.items() if start not in call.unkept)
