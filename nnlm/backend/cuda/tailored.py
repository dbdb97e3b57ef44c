"""Writes a kernel for one fused call, with its members and their widths fixed.

The kernel for any fused call looks those up for every few rows, and has the registers of its largest member.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnlm.backend.cuda.fused import Slot, member_slots, pack_sizes, shared_places
from nnlm.backend.cuda.shapes import fused
from nnlm.backend.cuda.source import definitions, fused_entry_point, member_call
from nnlm.backend.device import Array, Call
from nnlm.backend.signature import SIGNATURES

_BLOCKS = 8  # on a multiprocessor, which leaves a thread 64 registers


class Tailored(NamedTuple):
    """It takes the same plan as the kernel for any call, and reads its addresses and numbers from that."""

    entry: str
    text: str


def _known(number: int, slot: Slot) -> str:
    return f"known<{', '.join(str(int(field)) for field in slot[1:])}>(plan.slots[{number}])"


def _adds(member: Call) -> bool:
    names = (parameter.name for parameter in SIGNATURES[member.kernel])
    return bool(dict(zip(names, member.arguments, strict=True)).get("add"))


def tailor(call: Call, following: Call) -> Tailored:
    shared, shared_bytes = shared_places(call)
    fetches: list[str] = []
    calls: list[str] = []
    met, first = set(shared), 0
    for member, pack in zip(call.members, pack_sizes(call, following), strict=True):
        slots = list(member_slots(member, pack, shared))
        known = [_known(first + number, slot) for number, slot in enumerate(slots)][1:]
        first += len(slots)
        for parameter, argument, slot in zip(SIGNATURES[member.kernel], member.arguments, known, strict=True):
            if parameter.by_row and isinstance(argument, Array) and argument.address not in met:
                met.add(argument.address)
                # The first member reads its own at once.
                if calls and (not parameter.fresh or _adds(member)):
                    fetches.append(f"prefetch({slot}, rows);")
        calls.append(member_call(member.kernel, pack, known))
    across, down, _ = fused(call.rows).block
    facts = f"ASSUME(blockDim.x == {across} && blockDim.y == {down});"
    settings = _BLOCKS, max(16, shared_bytes), "\n".join([*fetches, *calls]), facts
    entry = "fused_" + hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
    return Tailored(entry, fused_entry_point(entry, *settings))


def tailored_source(kernels: Iterable[Tailored], real: np.dtype[np.floating]) -> str:
    return definitions(real) + "\n".join(each.text for each in sorted(set(kernels))) + "\n"
