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
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.device import Allocation
from nnlm.compiler import library

KERNELS = "nnlm.backend.cpu.kernels"
WORK = library.Function(KERNELS, "work", (library.PART, *["int64/2"] * 3, "int64/1", "int64", "int64"))
# Of each part: for a product's panel and block, or the rows that a fused call does not keep.
SCRATCH_BYTES = 704 << 10

_ELEMENTS_A_PART = 8192  # less work than this is not worth handing to another thread
_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
_LINE = 8  # int64s in a cache line


class KernelTask(NamedTuple):
    function: library.Function
    words: Sequence[Sequence[int]]  # each part's packed arguments
    pieces: int = 1  # parts for each thread. With several, the kernel is told its thread in place of its part


def kernel_task(kernel: str, parts: Sequence[Sequence[Any]], real: np.dtype[Any]) -> KernelTask:
    """`parts` holds each part's arguments."""
    name = "float32" if real.itemsize == 4 else "float64"
    kinds, words = zip(*(library.pack(arguments, name) for arguments in parts), strict=True)
    return KernelTask(library.Function(KERNELS, kernel, (library.PART, *kinds[0])), words)


def cuts(count: int, parts: int, unit: int = 1) -> list[int]:
    """Where each part starts, and where the last one stops."""
    units = -(-count // unit)
    return [min(count, units * part // parts * unit) for part in range(parts + 1)]


@final
@dataclass(frozen=True)
class Workspace:
    """The threads and the memory that one program's tasks work with."""

    team_size: int
    allocate: Callable[[int], Allocation]
    shared: weakref.WeakValueDictionary[object, Allocation]  # with other programs
    strand: int | None = None  # the one part that does all these tasks, with memory of its own, beside others
    owners: dict[int, object] = field(default_factory=dict)  # of all that the tasks' addresses point to

    @property
    def threads(self) -> int:
        return self.team_size if self.strand is None else 1

    def keep(self, owner: object) -> None:
        self.owners[id(owner)] = owner

    def _shared(self, key: object, nbytes: int) -> Allocation:
        memory = self.shared[key] = self.shared.get(key) or self.allocate(nbytes)
        self.keep(memory)
        return memory

    def memory(self, key: object, nbytes: int) -> Allocation:
        """The same for all that ask with this key."""
        return self._shared((key, self.strand), nbytes)

    def scratch(self, part: int = 0) -> int:
        whole = self._shared("scratch", self.team_size * SCRATCH_BYTES)
        return whole.address + (self.strand or part) * SCRATCH_BYTES

    def parts(self, elements: int) -> int:
        return min(self.threads, 1 + elements // _ELEMENTS_A_PART)


class TaskLoop(NamedTuple):
    """Tasks that run in order, `turns` times. `second` has their arguments at the second turn."""

    first: Sequence[KernelTask]
    second: Sequence[KernelTask]
    turns: int


Ints: TypeAlias = NDArray[np.int64]
_Jobs: TypeAlias = SimpleQueue[Callable[[], None] | None]  # None ends the threads


@final
class _Helper(threading.Thread):
    def __init__(self, jobs: _Jobs) -> None:
        super().__init__(name="nnlm", daemon=True)
        self.jobs = jobs

    def run(self) -> None:
        while job := self.jobs.get():
            job()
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

    def bind_alone(self, blocks: Ints, tasks: Ints, parts: int) -> Callable[[], None]:
        """A run on one thread, whose arguments are packed once: that takes as long as a small step."""
        counters = np.zeros((1 + parts, _LINE), np.int64)
        work = library.bind(KERNELS, WORK.name, blocks, tasks, counters, self._latest, 0, _YIELD, parts=1)

        def run() -> None:
            counters.fill(0)
            work()

        return run

    def run(self, blocks: Ints, tasks: Ints, threads: int, parts: int) -> None:
        if self._process != os.getpid():
            self._start_helpers()
        # New ones, since a late thread may still be reading the last run's.
        counters = np.zeros((1 + parts, _LINE), np.int64)
        ticket = next(self._tickets)
        work = library.bind(
            KERNELS, WORK.name, blocks, tasks, counters, self._latest, ticket, _YIELD, parts=threads
        )
        for thread in range(1, threads):
            self._jobs.put(partial(work, thread))
        work(0)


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
            rows.append((library.address(task.function), address, part_bytes, len(task.words), task.pieces))
            address += part_bytes * len(task.words)
        self._tasks = np.array(rows, np.int64).reshape(-1, 5)
        bounds = np.cumsum([0, *(len(block.first) for block in blocks)])
        self._blocks = np.column_stack([bounds[:-1], bounds[1:], [block.turns for block in blocks]])
        self._threads = max((len(task.words) // task.pieces for task in tasks), default=1)
        self._parts = max((len(task.words) for task in tasks), default=1)
        self._team, self._owners = team, owners
        self._alone = team.bind_alone(self._blocks, self._tasks, self._parts) if self._threads == 1 else None

    def __call__(self) -> None:
        if self._alone:
            self._alone()
        else:
            self._team.run(self._blocks, self._tasks, self._threads, self._parts)
