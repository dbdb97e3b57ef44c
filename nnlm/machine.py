"""The cores and memory that this process may use: a container or a cluster job has only a share."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of those above them. Version 2 names no controller."""
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (_GROUPS / controllers / level for level in (own, *own.parents))


def _limits(controller: str, *versions: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in each version's files, from each group that sets a limit."""
    for group in _groups(controller):
        for names in versions:
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                numbers = [int(word) for name in names for word in (group / name).read_bytes().split()]
                if min(numbers) > 0:
                    yield numbers


def visible_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Threads beyond a CPU quota would use it up early in each period, and then all be paused."""
    quotas = _limits("cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([len(visible_cores()), *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(processes: int = 1) -> int:
    """Return the bytes that each of so many equal processes may use, of the machine's and the cgroup's."""
    shared = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    shared += [limit for (limit,) in _limits("memory", ("memory.max",), ("memory.limit_in_bytes",))]
    limits = min(shared) // processes, resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(limit for limit in limits if limit > 0)
