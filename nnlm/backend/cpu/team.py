"""Replays a list of compiled kernels on several threads, without Python in between.

Each call is cut into a fixed number of parts, so results do not depend on which thread ran which. A thread
takes its own part first, to find its rows still in cache, and then any that nobody has started. No thread
waits for another to arrive, only for work in progress, so a busy machine slows a run but never stalls it.
"""

import atexit
import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias, final

import numba
import numpy as np

from nnlm.backend.blas_threads import with_one_blas_thread
from nnlm.backend.cpu.jit import Ints, source_digest
from nnlm.backend.cpu.native import atomic_increment, atomic_load, atomic_raise, call, swap_float_mode
from nnlm.compiler import compiled

_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
_SPINS_BEFORE_YIELD = 20_000
_YIELDS_BEFORE_SLEEP = 10_000  # a few milliseconds
_FLUSH_DENORMALS = 0x9FC0  # decaying moments and tiny probabilities would otherwise slow x86 a hundredfold
_LINE = 8  # int64s in a cache line


class KernelTask(NamedTuple):
    function: int  # the address of an entry point
    words: list[list[int]]  # each part's packed arguments


class TaskLoop(NamedTuple):
    """Tasks that run in order, `turns` times. `second` has their arguments at the second turn."""

    first: Sequence[KernelTask]
    second: Sequence[KernelTask]
    turns: int


def _work(
    blocks: Ints, tasks: Ints, counters: Ints, latest: Ints, ticket: int, thread: int, yield_address: int
) -> None:
    """Thread 0 is the caller. Row 0 of `counters` counts the finished parts, and says whether it has begun.

    Row 1 + p has the last step that took part p.
    """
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
            for function, words, part_bytes, parts in tasks[start:stop]:
                step += 1
                parts_so_far += parts
                for attempt in range(parts if thread < parts else 0):
                    part = (thread + attempt) % parts
                    claim = finished + (1 + part) * counters.strides[0]
                    if atomic_load((claim,)) < step and atomic_raise((claim, step)) < step:
                        call((function, words + part * part_bytes, turn, part, parts))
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


_SIGNATURE = "void(int64[:, ::1], int64[:, ::1], int64[:, ::1], int64[::1], int64, int64, int64)"
_compiled_work: Callable[..., None] = compiled(
    numba.njit, _work, _SIGNATURE, source_digest(__file__), nogil=True
)


_Jobs: TypeAlias = SimpleQueue[tuple[object, ...] | None]  # arguments of `_work`, or None to end the threads


@final
class _Helper(threading.Thread):
    def __init__(self, jobs: _Jobs) -> None:
        super().__init__(name="nnlm", daemon=True)
        self.jobs = jobs

    def run(self) -> None:
        while job := self.jobs.get():
            _compiled_work(*job)
        self.jobs.put(None)  # for the next one


@atexit.register
def _end_helpers() -> None:
    """Before Python frees what they read. A team's finalizer must not wait, as it may run under any lock."""
    for thread in threading.enumerate():
        if isinstance(thread, _Helper):
            thread.jobs.put(None)
            thread.join()


@final
class Team:
    """Not a ThreadPoolExecutor, whose locks a KeyboardInterrupt can leave taken."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._jobs = _Jobs()
        self._process = 0  # the one in which the helpers run: a forked child has none of them
        self._tickets = itertools.count(1)  # one for each replay that uses the helpers
        self._latest = np.zeros(1, np.int64)  # the last that has begun

    def _start_helpers(self) -> None:
        jobs = _Jobs()
        weakref.finalize(self, jobs.put, None)
        for _ in range(self._threads - 1):
            _Helper(jobs).start()
        self._jobs, self._process = jobs, os.getpid()

    def run(self, blocks: Ints, tasks: Ints, threads: int) -> None:
        if threads > 1 and self._process != os.getpid():
            self._start_helpers()
        # New ones, since a late thread may still be reading the last run's.
        counters = np.zeros((1 + threads, _LINE), np.int64)
        shared = blocks, tasks, counters, self._latest, next(self._tickets) if threads > 1 else 0
        for thread in range(1, threads):
            self._jobs.put((*shared, thread, _YIELD))
        _compiled_work(*shared, 0, _YIELD)


def _all_words(tasks: Iterable[KernelTask]) -> Ints:
    return np.array([word for task in tasks for part in task.words for word in part], np.int64)


@final
class Replay:
    """Loops of tasks as three small tables. `owners` keeps the memory behind their addresses alive."""

    def __init__(self, blocks: Sequence[TaskLoop], team: Team, owners: object) -> None:
        tasks = [task for block in blocks for task in block.first]
        first, second = _all_words(tasks), _all_words(task for block in blocks for task in block.second)
        self._words = np.column_stack([first, second - first])
        rows, address = [], self._words.ctypes.data
        for task in tasks:
            part_bytes = len(task.words[0]) * 2 * first.itemsize
            rows.append((task.function, address, part_bytes, len(task.words)))
            address += part_bytes * len(task.words)
        self._tasks = np.array(rows, np.int64).reshape(-1, 4)
        bounds = np.cumsum([0, *(len(block.first) for block in blocks)])
        self._blocks = np.column_stack([bounds[:-1], bounds[1:], [block.turns for block in blocks]])
        self._threads = max((len(task.words) for task in tasks), default=1)
        self._team, self._owners = team, owners

    def __call__(self) -> None:
        with_one_blas_thread(self._team.run, self._blocks, self._tasks, self._threads)
