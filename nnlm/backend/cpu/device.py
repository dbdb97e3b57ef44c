"""The CPU as a device: NumPy memory, and recorded calls packed for the thread team."""

import ctypes
import functools
import os
import resource
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, final

import numba
import numpy as np

from nnlm.backend.cpu import cells, dense, losses, tables, temporal, updates, utterances  # noqa: F401  (their kernels)
from nnlm.backend.cpu.blas import plan_gemm
from nnlm.backend.cpu.jit import SERIAL, entry_point
from nnlm.backend.cpu.team import Replay, Task
from nnlm.backend.device import Argument, Array, Call, Device, HostArray, Program

_ALIGNMENT = 64
_ELEMENTS_A_PART = 8192  # less work than this is not worth handing to another thread


def available_cores() -> int:
    """The cores this process may use, or fewer if a job scheduler set OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores


@functools.cache
def _array_type(dtype: np.dtype[Any], dimensions: int) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), dimensions, "C")


def _pack(argument: Argument, real: np.dtype[Any]) -> tuple[Any, Sequence[int]]:
    """An argument's Numba type, and its words as native.unpacker reads them."""
    if argument is None:
        return numba.types.none, ()
    if isinstance(argument, Array):
        return _array_type(argument.dtype, len(argument.shape)), (argument.address, *argument.shape)
    if isinstance(argument, float):
        return numba.from_dtype(real), struct.unpack("q", struct.pack("d", argument))
    return numba.types.int64, (int(argument),)


@final
class CpuDevice(Device):
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or available_cores()
        self.description = f"cpu, {self.threads} thread{'s' * (self.threads > 1)}"
        self._pool = ThreadPoolExecutor(max(1, self.threads - 1), "nnlm")

    def allocate(self, nbytes: int) -> tuple[int, object]:
        memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
        return memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, memory

    def memory_bytes(self) -> int:
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
        with suppress(OSError):  # a container's or a cluster job's share
            group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{level}/memory.max").read_text()))
        return min(limit for limit in limits if limit > 0)

    def write(self, target: Array, source: HostArray) -> None:
        ctypes.memmove(target.address, source.ctypes.data, target.nbytes)

    def read(self, source: Array) -> HostArray:
        copy = np.empty(source.shape, source.dtype)
        ctypes.memmove(copy.ctypes.data, source.address, source.nbytes)
        return copy

    def compile(self, calls: Sequence[Call]) -> Program:
        owners: list[object] = list(calls)
        tasks = []
        for name, arguments, real in calls:
            if name == "gemm":
                plan = plan_gemm(*arguments, self.threads)  # type: ignore[arg-type, call-arg]
                owners.append(plan)
                arguments, parts = (Array(plan.ctypes.data, plan.shape, plan.dtype, plan),), len(plan)
            else:
                elements = sum(argument.size for argument in arguments if isinstance(argument, Array))
                parts = 1 if name in SERIAL else min(self.threads, 1 + elements // _ELEMENTS_A_PART)
            kinds, words = zip(*(_pack(argument, real) for argument in arguments), strict=True)
            packed = np.array([word for group in words for word in group], np.int64)
            tasks.append(Task(entry_point(name, kinds).address, packed, parts))
        return Replay(tasks, self._pool, owners)
