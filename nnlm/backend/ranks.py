"""The processes that train one model together. Rank 0 leads: it alone checks, validates, logs and writes."""

import ctypes
import logging
import os
import threading
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, final

from nnlm.errors import InputError, Interrupted, import_extra

log = logging.getLogger(__name__)

T = TypeVar("T")

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_GRACE_SECONDS = 3
_SILENT_SECONDS = 300  # after which a host counts as lost
_ROLL_CALL_SECONDS, _POLL_SECONDS = 1.0, 0.05
JOINING = "use `srun --mpi=pmi2` with MPICH, `srun --mpi=pmix` with Open MPI, or that MPI's own mpiexec"


@final
class Ranks:
    """Without a communicator, one process alone."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi, self._world = mpi, mpi and mpi.COMM_WORLD
        self.host = os.uname().nodename
        self.rank: int = self._world.rank if mpi else 0
        self.size: int = self._world.size if mpi else 1
        self.leads = self.rank == 0
        self._node = mpi and self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.rank_on_node: int = self._node.rank if mpi else 0
        self.size_on_node: int = self._node.size if mpi else 1

    def count_on_node(self, value: object) -> int:
        """How many of this machine's ranks give the same value."""
        return self._node.allgather(value).count(value) if self._mpi else 1

    def check_one_job(self, arguments: Mapping[str, object]) -> None:
        """A launcher joins its tasks even if they were meant as a sweep, and rank 0's would train alone."""
        tasks = self.from_all(arguments)
        for name in arguments:
            if any(task[name] != arguments[name] for task in tasks):
                raise InputError(
                    f"MPI has joined {self.size} tasks to train one model, but their {name} differs. "
                    "To train one each, start them with `srun --mpi=none`, or without mpiexec"
                )

    def lanes(self, total: int) -> range:
        """This rank's share of so many lanes."""
        if total < self.size:
            raise InputError(
                f"training.batch_size is {total}, which {self.size} ranks cannot share; raise it"
            )
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def share(self, value: T) -> T:
        """The leader's value."""
        if not self._mpi:
            return value
        # This way sends the arrays inside an object without copying them, and also those of over 2 GB.
        shared: T = import_extra("mpi4py.util.pkl5", "mpi").Intracomm(self._world).bcast(value)
        return value if self.leads else shared

    def from_all(self, value: T) -> list[T]:
        """Every rank's value."""
        return self._world.allgather(value) if self._mpi else [value]

    def gather(self, value: T) -> list[T]:
        """On the leader, every rank's value; on the others, their own."""
        return (self._mpi and self._world.gather(value)) or [value]

    def largest(self, number: int) -> int:
        numbers = array("q", [number])
        if self._mpi:
            self._world.Allreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)
        return numbers[0]

    def sum_in_place(self, address: int, count: int, type_code: str) -> None:
        """For host memory. `type_code` is NumPy's letter for the elements."""
        if self._mpi:
            element = self._mpi.Datatype.fromcode(type_code)
            self._world.Allreduce(self._mpi.IN_PLACE, [_memory(address, count * element.size), element])

    def concatenate(self, source: int, nbytes: int, target: int, used: int | None = None) -> None:
        """Each rank has `nbytes` of the target, and with `used` sends only so many."""
        whole = _memory(target, nbytes * self.size)
        if not self._mpi:
            ctypes.memmove(target, source, nbytes)
        elif used is None:
            self._world.Allgather(_memory(source, nbytes), whole)
        else:
            sizes = array("q", [used] * self.size)
            self._world.Allgather(self._mpi.IN_PLACE, sizes)
            places = sizes.tolist(), range(0, nbytes * self.size, nbytes)
            self._world.Allgatherv(_memory(source, used), [whole, places, self._mpi.BYTE])

    @contextmanager
    def watching_hosts(self) -> Iterator[None]:
        """A host that loses its power or its link closes no connection, and MPI would wait for it for ever.

        So a thread in each rank answers a roll call, also while that rank validates, saves or waits.
        """
        if self.size_on_node == self.size or self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
            yield
            return
        is_over = threading.Event()
        thread = threading.Thread(target=self._call_roll, args=(self._world.Dup(), is_over), daemon=True)
        thread.start()
        try:
            yield
        except Interrupted:
            is_over.set()
            thread.join()
            raise
        is_over.set()  # but not after a failure, as the other ranks may never get here
        thread.join()

    def _call_roll(self, everyone: Any, is_over: threading.Event) -> None:
        all_are_done = array("q", [False])
        while not all_are_done[0]:
            all_are_done[0] = is_over.wait(_ROLL_CALL_SECONDS)
            answers = everyone.Iallreduce(self._mpi.IN_PLACE, all_are_done, self._mpi.MIN)
            polls = 0  # and not the clock, which also runs while a scheduler suspends the job
            while not answers.Test():
                time.sleep(_POLL_SECONDS)
                polls += 1
                if polls * _POLL_SECONDS > _SILENT_SECONDS + _GRACE_SECONDS * bool(self.rank_on_node):
                    log.error(
                        "nnlm: error: %s has not heard from another host for %d s; the same command resumes",
                        self.host,
                        _SILENT_SECONDS,
                    )
                    self._world.Abort(1)
        everyone.Free()

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """If the block fails, all ranks are aborted once this one has given its message and exits."""
        try:
            yield
        except Interrupted:
            raise  # on all ranks at the same step
        except BaseException as error:
            if self._mpi:
                import_extra("mpi4py.run", "mpi").set_abort_status(2 if isinstance(error, InputError) else 1)
                time.sleep(0 if self.leads else _GRACE_SECONDS)  # a failure of all is the leader's to report
            raise


def _memory(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address)


def join_ranks() -> Ranks:
    """MPI is imported only under a launcher, since starting it elsewhere can hang or abort."""
    sizes = [int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()]
    if "PMIX_RANK" in os.environ and not sizes:
        sizes = [int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))]
    if max(sizes, default=1) == 1:
        return Ranks()
    try:
        ranks = Ranks(import_extra("mpi4py.MPI", "mpi"))
    except RuntimeError as error:
        raise InputError(
            f"mpi4py finds no MPI library ({str(error).splitlines()[0]}); load or install one"
        ) from None
    if ranks.size != sizes[0]:
        raise InputError(f"{sizes[0]} ranks were started, but mpi4py sees {ranks.size}; {JOINING}")
    return ranks
