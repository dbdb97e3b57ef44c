"""What owns a piece of a GPU's memory, and which bytes a recorded call or loop uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, final

from nnlm.backend.device import Array, Call, Loop
from nnlm.backend.signature import arrays_of


@final
@dataclass(eq=False)
class Allocation:
    address: int
    nbytes: int
    memory: object  # the driver's
    halves: "Allocation | None" = None  # room for a bfloat16 copy, once a product has needed one


class Access(NamedTuple):
    owner: object
    start: int
    stop: int
    written: bool

    def overlaps(self, other: "Access") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


def access(array: Array, written: bool = False) -> Access:
    return Access(array.owner, array.address, array.address + array.nbytes, written)


def accesses(item: Call | Loop) -> Iterator[Access]:
    """For a loop, all that lies between an array's first place and its last."""
    if isinstance(item, Call):
        yield from (access(array, written) for array, written in arrays_of(item))
        return
    for call, last_call in zip(item.first, item.turn(item.turns - 1), strict=True):
        for first, last in zip(accesses(call), accesses(last_call), strict=True):
            yield first._replace(start=min(first.start, last.start), stop=max(first.stop, last.stop))
