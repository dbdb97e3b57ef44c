"""Fused calls on a GPU: one kernel takes a few rows through all members, which it reads from its argument."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.cuda.launch import PackedArray, check, kernel_values, pack_size
from nnlm.backend.cuda.shapes import SHARED_BYTES, SLOTS, fused
from nnlm.backend.cuda.source import member_codes
from nnlm.backend.device import FUSED, Array, Call, Loop
from nnlm.backend.fusion import on_rows, row_bytes
from nnlm.backend.signature import SIGNATURES

_WIDEST_ROW = 16 << 10  # bytes. Wider ones need more threads than a block has, and are launched alone
_PLAN, _SLOT = struct.Struct("qii"), struct.Struct("qiiiiii")  # as in fused.cuh


class Slot(NamedTuple):
    value: int
    step: int = 0
    rows: int = 0
    rows_a_row: int = 0
    columns: int = 0
    shared: bool = False


def _sums(members: Sequence[Call]) -> list[Array]:
    outs = (call.arguments[-1] for call in members if SIGNATURES[call.kernel][-1].summed)
    return [out for out in outs if isinstance(out, Array)]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16


def shared_places(call: Call) -> tuple[dict[int, int], int]:
    """Offsets in shared memory, by address, of all sums and of the unkept arrays that fit; and its size."""
    places, used, block_rows = {}, 0, fused(call.rows).block[1]
    for out in _sums(call.members):
        places[out.address], used = used, used + _aligned(out.nbytes)
    for address, size in row_bytes(call.members).items():
        if address in call.unkept and used + size * block_rows <= SHARED_BYTES:
            places[address], used = used, used + _aligned(size * block_rows)
    return places, used


def _fits(members: Sequence[Call]) -> bool:
    sums = _sums(members)
    return (
        sum(1 + len(call.arguments) for call in members) + len(sums) <= SLOTS
        and sum(_aligned(out.nbytes) for out in sums) <= SHARED_BYTES
        and max(row_bytes(members).values(), default=0) <= _WIDEST_ROW
    )


def _launches(call: Call) -> Iterator[Call]:
    members = call.members or (call,)
    if members[0].kernel == "gemm":
        yield members[0]
        members = members[1:]
    runs = list[tuple[Call, ...]]()
    for member in members:
        if runs and _fits([*runs[-1], member]):
            runs[-1] += (member,)
        else:
            runs.append((member,))
    for run in runs:
        if len(run) == 1:
            yield run[0]
        elif len(runs) == 1:
            whole = call._replace(members=run)
            yield whole._replace(unkept=call.unkept.intersection(shared_places(whole)[0]))
        else:
            yield call._replace(members=run, unkept=frozenset())


def as_launches(recording: Iterable[Call | Loop]) -> Iterator[Call | Loop]:
    """Products are cuBLAS's, so they leave their fused calls. Those too large for the kernel are cut up."""

    def each(calls: Iterable[Call]) -> list[Call]:
        return [launch for call in calls for launch in _launches(call)]

    for item in recording:
        if isinstance(item, Loop):
            yield Loop(each(item.first), each(item.second), item.turns)
        else:
            yield from each([item])


def member_slots(call: Call, pack: int, shared: dict[int, int]) -> Iterator[Slot]:
    yield Slot(member_codes(call.real)[call.kernel, pack])
    first, second = (
        kernel_values(call._replace(arguments=on_rows(call, row, 1, {})), pack) for row in (0, 1)
    )
    for parameter, argument in zip(SIGNATURES[call.kernel], call.arguments, strict=True):
        value, then = first[parameter.name], second[parameter.name]
        if not isinstance(value, PackedArray):
            yield Slot(value, then - value)
            continue
        rows = (0, value.rows) if parameter.by_row else (value.rows, 0)
        if isinstance(argument, Array) and argument.address in shared:
            yield Slot(shared[argument.address], 0, *rows, value.columns, shared=True)
        else:
            yield Slot(value.address, then.address - value.address, *rows, value.columns)


def _plan(call: Call, packs: Sequence[int]) -> bytes:
    (shared, _), sums = shared_places(call), _sums(call.members)
    members = zip(call.members, packs, strict=True)
    slots = [slot for member, pack in members for slot in member_slots(member, pack, shared)]
    ends = [Slot(out.address, shared[out.address], out.size) for out in sums]
    packed = _PLAN.pack(call.rows, len(slots), len(sums)) + b"".join(_SLOT.pack(*s, 0) for s in slots + ends)
    return packed.ljust(_PLAN.size + SLOTS * _SLOT.size, b"\0")


def _pack_size(member: Call, following: Call) -> int:
    """The same for every row of every turn."""
    check(member)
    rows = (
        call._replace(arguments=on_rows(call, row, 1, {})) for call in (member, following) for row in (0, 1)
    )
    return min(map(pack_size, rows))


def pack_sizes(call: Call, following: Call) -> list[int]:
    """Of each member."""
    return list(map(_pack_size, call.members, following.members))


@final
class FusedLaunch:
    """Like a `Launch`."""

    entry = FUSED

    def __init__(self, call: Call, following: Call) -> None:
        packs = pack_sizes(call, following)
        self.shape = fused(call.rows, summing=bool(_sums(call.members)))
        self._first = np.frombuffer(_plan(call, packs), np.int64)
        self._move = (
            0 if following is call else np.frombuffer(_plan(following, packs), np.int64) - self._first
        )
        self.words = self._first.copy()
        self.pointers = np.array([self.words.ctypes.data], np.int64)
        self.pointers_address = self.pointers.ctypes.data

    def move_to(self, turn: int) -> None:
        self.words[:] = self._first + turn * self._move
