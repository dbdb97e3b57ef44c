"""What each thread of the team runs. `cpu/team.py` explains it."""

import numpy as np

from nnlm.backend.cpu.kernels.jit import Ints, Part, kernel
from nnlm.backend.cpu.kernels.native import atomic_increment, atomic_load, atomic_raise, call, swap_float_mode

_SPINS_BEFORE_YIELD = 20_000
_YIELDS_BEFORE_SLEEP = 10_000  # a few milliseconds
_FLUSH_DENORMALS = 0x9FC0  # decaying moments and tiny probabilities would otherwise slow x86 a hundredfold


def work(
    own: Part, blocks: Ints, tasks: Ints, counters: Ints, latest: Ints, ticket: int, yield_address: int
) -> None:
    """Thread 0 is the caller. Row 0 of `counters` counts the finished parts, and says whether it has begun.

    Row 1 + p has the last step that took part p.
    """
    thread, threads = own
    finished, latest_address = np.int64(counters.ctypes.data), np.int64(latest.ctypes.data)
    begun = finished + counters.strides[1]
    if thread == 0:
        atomic_increment((begun,))
        atomic_raise((latest_address, ticket))
    waits = 0
    while not atomic_load((begun,)):  # after Ctrl-C the caller never comes, and nothing must be done
        waits += 1
        if waits > _YIELDS_BEFORE_SLEEP:
            return
        call((yield_address,))
    mode, step, parts_so_far = swap_float_mode((_FLUSH_DENORMALS,)), 0, 0
    for start, stop, turns in blocks:
        for turn in range(turns):
            for function, words, part_bytes, parts, pieces in tasks[start:stop]:
                step += 1
                parts_so_far += parts
                # Its own pieces from the first on, and then the others' from their last back.
                for attempt in range(parts if thread * pieces < parts else 0):
                    offset = attempt if attempt < pieces else pieces - 1 - attempt + parts
                    part = (thread * pieces + offset) % parts
                    claim = finished + (1 + part) * counters.strides[0]
                    if atomic_load((claim,)) < step and atomic_raise((claim, step)) < step:
                        index, count = (part, parts) if pieces == 1 else (thread, threads)
                        call((function, words + part * part_bytes, turn, index, count))
                        atomic_increment((finished,))
                spins = 0
                while atomic_load((finished,)) < parts_so_far:
                    spins += 1
                    if spins > _SPINS_BEFORE_YIELD:
                        call((yield_address,))
    swap_float_mode((mode,))
    # Stay awake for the next replay: a thread that has slept is often woken on its waker's core.
    for _ in range(_YIELDS_BEFORE_SLEEP if thread else 0):
        if atomic_load((latest_address,)) > ticket:
            break
        call((yield_address,))


@kernel
def fused(part: Part, members: Ints, whole_blocks: int, has_rest: int) -> None:
    """A row of `members` is an entry point, its words for whole blocks of rows, and those for the rest."""
    for block in range(whole_blocks):
        for function, words, _ in members:
            call((function, words, block, 0, 1))
    if has_rest:
        for function, _, words in members:
            call((function, words, 0, 0, 1))
