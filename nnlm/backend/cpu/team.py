"""Replays a list of compiled kernels on several threads, without Python in between.

Each call is cut into a fixed number of parts, so results do not depend on which thread ran which. A thread
takes its own part first, to find its rows still in cache, and then any that nobody has started. No thread
waits for another to arrive, only for work in progress, so a busy machine slows a run but never stalls it.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, final

import numba
import numpy as np

from nnlm.backend.cpu.jit import Ints, source_digest
from nnlm.backend.cpu.native import atomic_increment, atomic_load, atomic_raise, call, swap_float_mode
from nnlm.compiler import compiled

_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
_SPINS_BEFORE_YIELD = 20_000
_YIELDS_BEFORE_SLEEP = 10_000  # a few milliseconds
_FLUSH_DENORMALS = 0x9FC0  # decaying moments and tiny probabilities would otherwise slow x86 a hundredfold


class Task(NamedTuple):
    function: int  # the address of an entry point
    words: Ints  # [parts, words]: each part's packed arguments
    owners: object  # keeps the arrays among them alive


def _work(
    tasks: Ints, counters: Ints, run: int, latest: Ints, ticket: int, thread: int, yield_address: int
) -> None:
    """counters[i] holds task i's finished parts over all runs, then the last run that took each part."""
    mode, latest_address = swap_float_mode((_FLUSH_DENORMALS,)), np.int64(latest.ctypes.data)
    atomic_raise((latest_address, ticket))
    for i in range(len(tasks)):
        function, words, stride, parts = tasks[i, 0], tasks[i, 1], tasks[i, 2], tasks[i, 3]
        finished = np.int64(counters.ctypes.data) + i * counters.strides[0]
        if thread < parts:
            for turn in range(parts):
                part = (thread + turn) % parts
                claim = finished + 8 * (1 + part)
                if atomic_load((claim,)) < run and atomic_raise((claim, run)) < run:
                    call((function, words + part * stride, part, parts))
                    atomic_increment((finished,))
        spins = 0
        while atomic_load((finished,)) < run * parts:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                call((yield_address,))
    swap_float_mode((mode,))
    # Stay awake for the next replay: a thread that has slept is often woken on its waker's core.
    for _ in range(_YIELDS_BEFORE_SLEEP if thread else 0):
        if atomic_load((latest_address,)) > ticket:
            break
        call((yield_address,))


_SIGNATURE = "void(int64[:, ::1], int64[:, ::1], int64, int64[::1], int64, int64, int64)"
_compiled_work: Callable[..., None] = compiled(
    numba.njit, _work, _SIGNATURE, source_digest(__file__), nogil=True
)


@final
class Team:
    def __init__(self, threads: int) -> None:
        self.pool = ThreadPoolExecutor(max(1, threads - 1), "nnlm")
        self.tickets = itertools.count(1)  # one for each replay that uses the pool
        self.latest = np.zeros(1, np.int64)  # the last whose threads have started


@final
class Replay:
    def __init__(self, tasks: Sequence[Task], team: Team) -> None:
        rows = [
            (task.function, task.words.ctypes.data, task.words[0].nbytes, len(task.words)) for task in tasks
        ]
        self._tasks = np.array(rows, np.int64).reshape(-1, 4)
        self._threads = max((len(task.words) for task in tasks), default=1)
        self._counters = np.zeros((len(tasks), 8 * (self._threads // 8 + 1)), np.int64)
        self._team = team
        self._owners = tasks
        self._runs = 0

    def __call__(self) -> None:
        self._runs += 1
        ticket = next(self._team.tickets) if self._threads > 1 else 0
        shared = self._tasks, self._counters, self._runs, self._team.latest, ticket
        for thread in range(1, self._threads):
            self._team.pool.submit(_compiled_work, *shared, thread, _YIELD)
        _compiled_work(*shared, 0, _YIELD)
