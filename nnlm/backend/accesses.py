"""Which bytes a recorded call or loop uses, and how."""

from collections.abc import Iterator
from typing import NamedTuple

from nnlm.backend.device import Array, Call, Loop
from nnlm.backend.signature import SIGNATURES


class Access(NamedTuple):
    owner: object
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


def access(array: Array) -> Access:
    return Access(array.owner, array.address, array.address + array.nbytes)


def _of_call(call: Call) -> Iterator[Access]:
    if call.members:
        for member in call.members:
            yield from _of_call(member)
        return
    given = list(zip(SIGNATURES[call.kernel], call.arguments, strict=True))
    adds = any(argument for parameter, argument in given if parameter.name == "add")
    for parameter, x in given:
        if isinstance(x, Array) and (nbytes := x.nbytes):
            fresh = parameter.fresh and not adds
            yield Access(x.owner, x.address, x.address + nbytes, parameter.written, fresh, parameter.by_row)


def accesses(item: Call | Loop) -> Iterator[Access]:
    """In the order of the arguments. For a loop, all from an array's first place to its last."""
    if isinstance(item, Call):
        yield from _of_call(item)
        return
    for call, following in zip(item.first, item.second, strict=True):
        for first, second in zip(_of_call(call), _of_call(following), strict=True):
            moved = (item.turns - 1) * (second.start - first.start)
            yield Access(first.owner, first.start + min(0, moved), first.stop + max(0, moved), first.written)
