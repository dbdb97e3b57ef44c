"""The CPU as a device: NumPy memory, a team of threads, and MPI between ranks."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import final

import numpy as np

from nnlm.backend.cpu.tasks import Planner
from nnlm.backend.cpu.team import Replay, Team, Workspace
from nnlm.backend.device import (
    COLLECTIVES,
    Allocation,
    Array,
    Call,
    Device,
    HostArray,
    Loop,
    Precision,
    Program,
    unrolled,
)
from nnlm.backend.ranks import Ranks
from nnlm.compiler.target import enable_bfloat16
from nnlm.machine import usable_cores, usable_memory, visible_cores

_ALIGNMENT = 64


def available_cores(ranks: Ranks | None = None) -> int:
    """The cores this process may use, divided among ranks that have the same; at most OMP_NUM_THREADS."""
    sharing = ranks.count_on_node(visible_cores()) if ranks else 1
    cores = max(1, usable_cores() // sharing)
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores


def _is_collective(item: Call | Loop) -> bool:
    return isinstance(item, Call) and item.kernel in COLLECTIVES


@final
class CpuDevice(Device):
    uses_host_memory = True
    fuses_loops = False
    unfusable = frozenset({"scatter_rows"})  # its threads share out the table, not the rows

    def __init__(self, threads: int | None = None, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        cores = available_cores(self.ranks)  # a host's ranks ask together, whichever were given `threads`
        self.threads = threads or cores
        self.description = "cpu, 1 thread" if self.threads == 1 else f"cpu, {self.threads} threads"
        self._team, self._shared = Team(self.threads), weakref.WeakValueDictionary[object, Allocation]()
        self.streams = self.threads
        self._held, self._limit = 0, self.memory_bytes()

    def has(self, precision: Precision) -> bool:
        return precision == "float32" or (precision == "bfloat16" and enable_bfloat16())

    def _count(self, nbytes: int) -> None:
        self._held += nbytes

    def allocate(self, nbytes: int) -> Allocation:
        """The system would grant far more than it has, and kill the process once the pages are used."""
        if self._held + nbytes > self._limit:
            raise MemoryError
        memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
        self._count(nbytes)
        weakref.finalize(memory, self._count, -nbytes)
        return Allocation(memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, nbytes, memory)

    def memory_bytes(self) -> int:
        return usable_memory(self.ranks.size_on_node)

    def write(self, target: Array, source: HostArray) -> None:
        ctypes.memmove(target.address, source.ctypes.data, target.nbytes)

    def read(self, source: Array) -> HostArray:
        copy = np.empty(source.shape, source.dtype)
        ctypes.memmove(copy.ctypes.data, source.address, source.nbytes)
        return copy

    def in_place(self, array: Array) -> HostArray:
        memory = array.owner.memory
        assert isinstance(memory, np.ndarray)
        return np.ndarray(array.shape, array.dtype, memory, array.address - memory.ctypes.data)

    def compile(self, calls: Sequence[Call | Loop]) -> Program:
        steps = list[Program]()
        for collective, group in groupby(calls, _is_collective):
            if collective:
                steps += [partial(self._exchange, *call.arguments) for call in unrolled(group)]  # type: ignore[arg-type]
            else:
                workspace = Workspace(self.threads, self.allocate, self._shared)
                steps.append(Replay(Planner(workspace).plan(group), self._team, workspace.owners))

        def run() -> None:
            for step in steps:
                step()

        return steps[0] if len(steps) == 1 else run

    def _exchange(self, x: Array, out: Array | None = None, count: Array | None = None) -> None:
        if out is None:
            self.ranks.sum_in_place(x.address, x.size, x.dtype.char)
        else:
            used = None if count is None else x[: int(self.read(count)[0])].nbytes
            self.ranks.concatenate(x.address, x.nbytes, out.address, used)
