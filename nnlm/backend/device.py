"""What a device must offer: memory, copies, and a way to run a recorded list of kernel calls."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.ranks import Ranks

COLLECTIVES = "all_reduce", "all_gather"  # calls that involve all ranks, and are not kernels
EXCHANGE = "(exchange)"  # the label of those that sum gradients, and of the kernels between them
FUSED = "fused"  # a call that is made of others

Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]
HostArray: TypeAlias = NDArray[Any]
Program: TypeAlias = Callable[[], None]

BFLOAT16 = np.dtype(np.uint16)  # the upper half of a float32. NumPy has no such type, so this stands for it


def to_bfloat16(values: HostArray) -> HostArray:
    """Round float32 to the nearest, or to the even one of two. NaN stays NaN."""
    bits = values.view(np.uint32)
    rounded = (bits + (bits >> 16 & 1) + np.uint32(0x7FFF)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(BFLOAT16)


def from_bfloat16(halves: HostArray) -> HostArray:
    return (halves.astype(np.uint32) << 16).view(np.float32)


@final
@dataclass(eq=False)
class Allocation:
    """A piece of a device's memory, which is freed when no array refers to it any more."""

    address: int
    nbytes: int
    memory: object  # NumPy's or the GPU driver's
    halves: "Allocation | None" = None  # on a GPU, room for a bfloat16 copy, once a product has needed one


@final
@dataclass(frozen=True, slots=True)
class Array:
    """A contiguous, row-major array of one or two dimensions in a device's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: Allocation = field(compare=False)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "Array":
        """A view of some rows. Kernels check no bounds, so a slice that overhangs is an error."""
        start = rows.start or 0
        stop = len(self) if rows.stop is None else rows.stop
        if rows.step or not 0 <= start <= stop <= len(self):
            raise IndexError(f"{rows} is outside {self.shape}")
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return Array(self.address + offset, (stop - start, *self.shape[1:]), self.dtype, self.owner)

    def view(self, *shape: int) -> "Array":
        """The array's first elements, under another shape."""
        if math.prod(shape) > self.size:
            raise IndexError(f"{shape} is larger than {self.shape}")
        return Array(self.address, shape, self.dtype, self.owner)

    @property
    def flat(self) -> "Array":
        return self.view(self.size)


Argument: TypeAlias = Array | bool | int | float | None


class Call(NamedTuple):
    """One kernel launch. A float is passed at the precision of `real`, an int or bool as int64."""

    kernel: str
    arguments: tuple[Argument, ...]
    real: np.dtype[Any]
    precision: Precision = "float32"  # of a float32 product's multiplications
    label: str = ""  # whose work it is
    rows: int = 0  # if its operation works row by row
    # Among neighboring calls that have a strand, only those of the same one need keep their order.
    strand: int | None = None
    # Of a fused call. Its members work row by row on the same rows, so a device may take a few rows through
    # them all. The first may instead be a product, whose result the second activates.
    members: tuple["Call", ...] = ()
    unkept: frozenset[int] = frozenset()  # addresses of arrays that only pass from member to member

    def unfused(self) -> tuple["Call", ...]:
        """The members of a fused call, or else the call itself."""
        return self.members or (self,)


@final
@dataclass(frozen=True)
class Loop:
    """The same calls `turns` times. Addresses and integers move on as from the first turn to the second."""

    first: Sequence[Call]
    second: Sequence[Call]
    turns: int

    def turn(self, number: int) -> Iterator[Call]:
        def moved(start: Argument, then: Argument) -> Argument:
            if isinstance(start, Array) and isinstance(then, Array):
                address = start.address + number * (then.address - start.address)
                return Array(address, start.shape, start.dtype, start.owner)
            if isinstance(start, int) and isinstance(then, int) and start != then:
                return start + number * (then - start)
            return start

        def moved_call(call: Call, following: Call) -> Call:
            arguments = tuple(map(moved, call.arguments, following.arguments))
            members = tuple(map(moved_call, call.members, following.members))
            return call._replace(arguments=arguments, members=members)

        return map(moved_call, self.first, self.second)


def unrolled(recording: Iterable[Call | Loop]) -> Iterator[Call]:
    for item in recording:
        if isinstance(item, Loop):
            for number in range(item.turns):
                yield from item.turn(number)
        else:
            yield item


def one_by_one(recording: Iterable[Call | Loop]) -> Iterator[Call | Loop]:
    """Each call apart, to time it. One in a loop stays a loop, since a device may prepare all its turns."""
    for item in recording:
        if isinstance(item, Loop):
            yield from (Loop([a], [b], item.turns) for a, b in zip(item.first, item.second, strict=True))
        else:
            yield item


class Device(ABC):
    """Work runs in the order it was given, but may still be running when a method returns."""

    description: str
    uses_host_memory: bool
    fuses_loops: bool  # whether it gains by fusing the small calls of a loop over frames
    unfusable = frozenset[str]()  # operations that are declared row by row, but that it cannot cut so
    streams = 1  # how many calls that share no memory it can run side by side
    ranks: Ranks

    def has(self, precision: Precision) -> bool:
        """At a precision that it lacks, it computes in float32."""
        return True

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation:
        """Zeroed memory, aligned to 64 bytes or more."""

    @abstractmethod
    def memory_bytes(self) -> int:
        """The most memory that this process could have on the device."""

    @abstractmethod
    def write(self, target: Array, source: HostArray) -> None:
        """Copy from a contiguous host array of the same size and type, which may be reused at once."""

    @abstractmethod
    def read(self, source: Array) -> HostArray:
        """Wait for all work given so far, and return a copy."""

    def in_place(self, array: Array) -> HostArray | None:
        """The array's own memory, if the host may use it between programs."""
        return None

    def before_fusion(self, calls: Sequence[Call | Loop]) -> list[Call | Loop]:
        """The same work, with any calls that only this device needs, in the order that it fuses best."""
        return list(calls)

    def launches(self, calls: Sequence[Call | Loop]) -> list[Call | Loop]:
        """The calls as it would run them."""
        return list(calls)

    @abstractmethod
    def compile(self, calls: Sequence[Call | Loop]) -> Program:
        """A function that runs the calls in order, any number of times, and keeps their arrays alive."""
