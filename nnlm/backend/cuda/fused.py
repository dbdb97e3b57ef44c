"""Fused calls on a GPU: one kernel takes a few rows through all members, which it reads from its argument.

That kernel looks the members up for every few rows, and has the registers of the largest. A call that runs
often can therefore be given a tailored kernel, in which its members and their widths are fixed.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnlm.backend.cuda.launch import Launch, PackedArray, best_variant, check, is_narrow, kernel_values
from nnlm.backend.cuda.shapes import SHARED_BYTES, SLOTS, fused
from nnlm.backend.cuda.source import Variant, fused_entry_point, member_call, member_codes
from nnlm.backend.device import FUSED, Array, Call, HostArray, Loop
from nnlm.backend.fusion import adds, on_rows, row_bytes
from nnlm.backend.signature import SIGNATURES, declared_arguments

_WIDEST_ROW = 16 << 10  # bytes. Wider ones need more threads than a block has, and are launched alone
_PLAN, _SLOT = struct.Struct("qii"), struct.Struct("qiiiiii")  # as in fused.cuh
_TAILORED_BLOCKS = 8  # on a multiprocessor, which leaves a thread 64 registers


class Slot(NamedTuple):
    value: int
    step: int = 0
    rows: int = 0
    rows_a_row: int = 0
    columns: int = 0
    shared: bool = False
    narrow: bool = False


def _sums(members: Sequence[Call]) -> list[Array]:
    outs = (call.arguments[-1] for call in members if SIGNATURES[call.kernel][-1].summed)
    return [out for out in outs if isinstance(out, Array)]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 16


def _shared_places(call: Call) -> tuple[dict[int, int], int]:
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
    members = call.unfused()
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
            yield whole._replace(unkept=call.unkept.intersection(_shared_places(whole)[0]))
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


def _argument_slots(call: Call, pack: int, shared: dict[int, int]) -> Iterator[Slot]:
    first, second = (
        kernel_values(call._replace(arguments=on_rows(call, row, 1, {})), pack) for row in (0, 1)
    )
    for parameter, argument in declared_arguments(call):
        value, then = first[parameter.name], second[parameter.name]
        if not isinstance(value, PackedArray):
            yield Slot(value, then - value)
            continue
        rows = (0, value.rows) if parameter.by_row else (value.rows, 0)
        if isinstance(argument, Array) and argument.address in shared:
            yield Slot(shared[argument.address], 0, *rows, value.columns, True, value.narrow)
        else:
            yield Slot(value.address, then.address - value.address, *rows, value.columns, False, value.narrow)


def _plan(call: Call, variants: Sequence[Variant]) -> HostArray:
    (shared, _), sums = _shared_places(call), _sums(call.members)
    slots, codes = list[Slot](), member_codes(call.real, is_narrow(call))
    for member, variant in zip(call.members, variants, strict=True):
        slots += Slot(codes[member.kernel, variant]), *_argument_slots(member, variant.pack, shared)
    ends = [Slot(out.address, shared[out.address], out.size) for out in sums]
    packed = _PLAN.pack(call.rows, len(slots), len(sums)) + b"".join(_SLOT.pack(*s) for s in slots + ends)
    return np.frombuffer(packed.ljust(_PLAN.size + SLOTS * _SLOT.size, b"\0"), np.int64)


def member_variants(call: Call, following: Call) -> list[Variant]:
    """The form of each member's kernel, which must suit every row of every turn."""
    variants, narrow = [], is_narrow(call)
    for turns in zip(call.members, following.members, strict=True):
        check(turns[0])
        rows = [turn._replace(arguments=on_rows(turn, row, 1, {})) for turn in turns for row in (0, 1)]
        variants.append(best_variant(rows, narrow))
    return variants


def fused_launch(call: Call, following: Call) -> Launch:
    """As `kernel_launch`, for a fused call. The kernel's one argument is the plan."""
    variants = member_variants(call, following)
    first = _plan(call, variants)
    second = first if following is call else _plan(following, variants)
    return Launch(FUSED, fused(call.rows, summing=bool(_sums(call.members))), first, second, starts=[0])


class Tailored(NamedTuple):
    """It takes the same plan as the kernel for any call, and reads its addresses and numbers from that."""

    entry: str
    text: str


def _known(number: int, slot: Slot) -> str:
    return f"known<{', '.join(str(int(field)) for field in slot[1:])}>(plan.slots[{number}])"


def tailor(call: Call, following: Call) -> Tailored:
    shared, shared_bytes = _shared_places(call)
    fetches, calls = list[str](), list[str]()
    met, first = set(shared), 0
    for member, variant in zip(call.members, member_variants(call, following), strict=True):
        slots = _argument_slots(member, variant.pack, shared)
        known = [_known(number, slot) for number, slot in enumerate(slots, first + 1)]  # after its code
        first += 1 + len(known)
        for (parameter, argument), slot in zip(declared_arguments(member), known, strict=True):
            if parameter.by_row and isinstance(argument, Array) and argument.address not in met:
                met.add(argument.address)
                # The first member reads its own at once.
                if calls and (not parameter.fresh or adds(member)):
                    fetches.append(f"prefetch({slot}, rows);")
        calls.append(member_call(member.kernel, variant, known))
    across, down, _ = fused(call.rows).block
    facts = f"ASSUME(blockDim.x == {across} && blockDim.y == {down});"
    settings = _TAILORED_BLOCKS, max(16, shared_bytes), "\n".join([*fetches, *calls]), facts
    entry = "fused_" + hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
    return Tailored(entry, fused_entry_point(entry, *settings))
