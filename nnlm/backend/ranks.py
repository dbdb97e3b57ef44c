"""The processes that train one model together. Rank 0 leads: it alone checks, validates, logs and writes."""

import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, final

from nnlm.errors import InputError, Interrupted, import_extra

T = TypeVar("T")

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_GRACE_SECONDS = 3
JOINING = "use `srun --mpi=pmi2` with MPICH, `srun --mpi=pmix` with Open MPI, or that MPI's own mpiexec"


@final
class Ranks:
    """Without a communicator, one process alone."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi, self._world = mpi, mpi and mpi.COMM_WORLD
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
        tasks = self._world.allgather(arguments) if self._mpi else []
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
        return self._world.bcast(value) if self._mpi else value

    def gather(self, value: T) -> list[T]:
        """On the leader, every rank's value; on the others, their own."""
        return (self._mpi and self._world.gather(value)) or [value]

    def largest(self, number: int) -> int:
        return self._world.allreduce(number, self._mpi.MAX) if self._mpi else number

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
            places = self._world.allgather(used), range(0, nbytes * self.size, nbytes)
            self._world.Allgatherv(_memory(source, used), [whole, places, self._mpi.BYTE])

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
