"""Gives the products that ask for bfloat16 rounded copies of their operands."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from nnlm.backend.accesses import access, accesses
from nnlm.backend.cuda.memory import Allocation
from nnlm.backend.device import Array, Call, Loop
from nnlm.backend.recorder import Recorder
from nnlm.backend.signature import Out, Reals, Shorts, operation


@operation
def round_to_bfloat16(recorder: Recorder, x: Reals, out: Out[Shorts]) -> None:
    """The one kernel that only the GPU has."""


def _copy_of(x: Array, allocate: Callable[[int], Allocation]) -> Array:
    """An allocation has one bfloat16 twin, so that all views and all programs share their copies' memory."""
    whole = x.owner
    assert isinstance(whole, Allocation)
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
    rounded = set[Array]()
    for item in items:
        if isinstance(item, Call) and _wants_bfloat16(item):
            copies = []
            for x in item.arguments[:2]:
                assert isinstance(x, Array)
                copies.append(_copy_of(x, allocate))
                if x not in rounded:
                    rounded.add(x)
                    yield item._replace(
                        kernel=round_to_bfloat16.__name__, arguments=(x.flat, copies[-1].flat)
                    )
            item = item._replace(arguments=(*copies, *item.arguments[2:]))
        yield item
        if rounded:
            writes = [each for each in accesses(item) if each.written]
            rounded = {x for x in rounded if not any(map(access(x).overlaps, writes))}
