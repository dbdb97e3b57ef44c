"""Turning recorded calls into tasks for the thread team."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final
from weakref import WeakValueDictionary

import numba
import numpy as np

from nnlm.backend.cpu import cells, dense, filters, losses, tables, temporal, tree, updates, utterances  # noqa: F401
from nnlm.backend.cpu.blas import count_parts, gemm, plan_gemm, sums_over_rows
from nnlm.backend.cpu.jit import KERNELS, SERIAL, SUMMING, entry_point
from nnlm.backend.cpu.team import KernelTask, TaskLoop
from nnlm.backend.device import Argument, Array, Call, Loop

_ELEMENTS_A_PART = 8192  # less work than this is not worth handing to another thread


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


def _task(
    kernel: Callable[..., None], parts: Sequence[Sequence[Argument]], real: np.dtype[Any]
) -> KernelTask:
    """`parts` holds each part's arguments."""
    packed = [[_pack(argument, real) for argument in arguments] for arguments in parts]
    words = [[word for _, group in part for word in group] for part in packed]
    return KernelTask(entry_point(kernel, tuple(kind for kind, _ in packed[0])).address, words)


@final
@dataclass
class _Copies:
    address: int
    owner: object


@final
class Planner:
    """A sum over rows is cut by rows like all other work, so that a thread reads what it has just written.

    The first part adds to the result, and the others to zeroed copies, which a further task folds in.
    """

    def __init__(self, threads: int, allocate: Callable[[int], tuple[int, object]]) -> None:
        self._threads, self._allocate = threads, allocate
        self._copies = WeakValueDictionary[tuple[int, int], _Copies]()  # programs share them
        self._owners: dict[int, object] = {}  # of the memory that the program being planned uses

    def plan(self, calls: Iterable[Call | Loop]) -> tuple[list[TaskLoop], list[object]]:
        """The work, and the owners of all memory that it uses."""
        blocks = []
        for item in calls:
            if isinstance(item, Loop):
                blocks.append(TaskLoop(self._tasks(item.first), self._tasks(item.second), item.turns))
            else:
                tasks = self._tasks([item])
                blocks.append(TaskLoop(tasks, tasks, 1))
        owners, self._owners = self._owners, {}
        return blocks, list(owners.values())

    def _tasks(self, calls: Sequence[Call]) -> list[KernelTask]:
        for call in calls:
            self._owners |= {id(each.owner): each.owner for each in call.arguments if isinstance(each, Array)}
        return [task for call in calls for task in self._divide(call)]

    def _outputs(self, out: Array, parts: int) -> tuple[list[Array], list[KernelTask]]:
        """Where each part adds its share of a sum, and the task that then joins them."""
        if parts == 1:
            return [out], []
        key = parts, out.nbytes
        memory = self._copies.get(key) or _Copies(*self._allocate((parts - 1) * out.nbytes))
        self._copies[key] = self._owners[id(memory)] = memory
        copies = Array(memory.address, (parts - 1, out.size), out.dtype, memory)
        fold = _task(
            dense.fold, [(copies, out.flat)] * min(parts, 1 + copies.size // _ELEMENTS_A_PART), out.dtype
        )
        return [out, *(copies[at : at + 1].view(*out.shape) for at in range(parts - 1))], [fold]

    def _divide(self, call: Call) -> Iterator[KernelTask]:
        if call.kernel == "gemm":
            yield from self._product(*call.arguments)  # type: ignore[arg-type]
            return
        elements = sum(argument.size for argument in call.arguments if isinstance(argument, Array))
        parts = 1 if call.kernel in SERIAL else min(self._threads, 1 + elements // _ELEMENTS_A_PART)
        *inputs, out = call.arguments
        if call.kernel in SUMMING and isinstance(out, Array):
            outputs, fold = self._outputs(out, parts)
            yield from (_task(KERNELS[call.kernel], [(*inputs, own) for own in outputs], call.real), *fold)
        else:
            yield _task(KERNELS[call.kernel], [call.arguments] * parts, call.real)

    def _product(
        self, a: Array, b: Array, out: Array, add: bool, flip_a: bool, flip_b: bool
    ) -> Iterator[KernelTask]:
        parts, fold = count_parts(a, out, flip_a, self._threads), list[KernelTask]()
        if flip_a and not flip_b and sums_over_rows(len(a), out, parts):
            outputs, fold = self._outputs(out, parts)
            cuts = [slice(len(a) * part // parts, len(a) * (part + 1) // parts) for part in range(parts)]
            plans = [
                plan
                for rows, own in zip(cuts, outputs, strict=True)
                for plan in plan_gemm(a[rows], b[rows], own, add or own is not out, True, False, 1)
            ]
        else:
            plans = list(plan_gemm(a, b, out, add, flip_a, flip_b, parts))
        yield from (_task(gemm, plans, out.dtype), *fold)
