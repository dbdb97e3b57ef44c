"""What ranks send each other in a step: their gradients, and the directions that each found for Muon."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import final

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import EXCHANGE, Array
from nnlm.backend.ops import Ops
from nnlm.layers.buffers import DeviceParameter
from nnlm.network.parameters import Gradients

_BUCKET = 1 << 20  # elements; neighbouring dense gradients go together until they have so many


@final
class Exchange:
    """It sums the ranks' gradients, in the order in which the backward pass finishes them.

    `names` has the parameters in their layers' order. `most_frames` is the size of the largest rank's chunk,
    which bounds the table rows that one can use.
    """

    def __init__(self, gradients: Gradients, names: Iterable[str], most_frames: int) -> None:
        self._ops = ops = gradients.ops
        self._parts: list[Callable[[], None]] = []
        places = gradients.places
        unsent = max(
            (place.stop for name, place in places.items() if not gradients.of[name].slots), default=0
        )
        for name in reversed(list(names)):
            start = places[name].start
            if gradients.of[name].slots:
                self._parts.append(
                    self._plan_table(gradients.of[name], gradients.capacity(name, most_frames))
                )
            elif unsent - start >= _BUCKET or not start:
                self._parts.append(partial(ops.all_reduce, gradients.flat[start:unsent]))
                unsent = start

    def sum(self, status: Array) -> None:
        """Ask for the operations after which every rank has the whole step's loss, count and gradients."""
        self._ops.label = EXCHANGE
        self._ops.all_reduce(status[Status.LOSS : Status.COUNT + 1])
        for part in self._parts:
            part()

    def _plan_table(self, table: DeviceParameter, capacity: int) -> Callable[[], None]:
        ops, (words, width) = self._ops, table.value.shape
        ids = ops.zeros(ops.device.ranks.size * capacity, dtype=np.int32)  # every rank's
        # A GPU would send the unused rows too, and an all-reduce moves at most twice the table.
        if not ops.device.uses_host_memory and len(ids) >= 2 * words:
            return partial(self._sum_whole, table, ids, ops.zeros(words, width))
        return partial(self._sum_rows, table, ids, ops.zeros(len(ids), width))

    def _sum_rows(self, table: DeviceParameter, ids: Array, rows: Array) -> None:
        ops, capacity = self._ops, len(ids) // self._ops.device.ranks.size
        assert table.slots
        _, claimed, count = table.slots
        ops.all_gather(table.gradient[:capacity], rows, count)
        ops.release_rows(*table.slots)
        ops.all_gather(claimed[:capacity], ids)
        ops.clear(table.gradient[:capacity])
        for start in range(0, len(ids), capacity):  # a rank at a time, so that all add in one order
            table.add_rows(ops, ids[start : start + capacity], rows[start : start + capacity])

    def _sum_whole(self, table: DeviceParameter, ids: Array, whole: Array) -> None:
        """The update still touches only the rows that some rank used."""
        ops, capacity = self._ops, len(ids) // self._ops.device.ranks.size
        assert table.slots
        _, claimed, _ = table.slots
        ops.release_rows(*table.slots)
        ops.clear(whole)
        ops.scatter_rows(table.gradient[:capacity], claimed[:capacity], None, 1.0, whole)
        ops.all_reduce(whole)
        ops.all_gather(claimed[:capacity], ids)
        ops.claim_rows(ids, *table.slots)
        ops.gather_rows(whole, claimed, 1.0, table.gradient)


def deal_matrices(shapes: Sequence[Sequence[int]], workers: int) -> list[int]:
    """Choose a worker for each of Muon's matrices, so that all have about as much to do."""
    costs = [min(shape) ** 2 * (3 * max(shape) + min(shape)) for shape in shapes]
    loads, chosen = [0] * workers, [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        chosen[index] = loads.index(min(loads))
        loads[chosen[index]] += costs[index]
    return chosen


@final
class SharedDirections:
    """One rank replaces each of these gradients by Muon's direction, and sends that to the others.

    So the work is divided, and all get the same bits, whatever their processors and threads.
    """

    def __init__(self, ops: Ops, gradients: Mapping[int, Array]) -> None:
        self._ops, self._gradients, ranks = ops, gradients, ops.device.ranks
        owners = deal_matrices([gradient.shape for gradient in gradients.values()], ranks.size)
        sizes, places = [0] * ranks.size, dict[int, tuple[int, int]]()
        for index, rank in zip(gradients, owners, strict=True):
            places[index] = rank, sizes[rank]
            sizes[rank] += gradients[index].size
        room = max(sizes)
        self._sent, self._received = ops.zeros(room), ops.zeros(ranks.size * room)
        self._count = ops.array([sizes[ranks.rank]], np.int32)
        self.own, self.others = dict[int, Array](), dict[int, Array]()  # where directions leave and arrive
        for index, (rank, start) in places.items():
            if rank == ranks.rank:
                self.own[index] = self._sent[start:].view(gradients[index].size)
            else:
                self.others[index] = self._received[rank * room + start :].view(gradients[index].size)

    def exchange(self) -> None:
        for index, direction in self.own.items():
            self._ops.total(self._gradients[index], None, direction, add=False)
        self._ops.all_gather(self._sent, self._received, self._count)
        for index, direction in self.others.items():
            self._ops.total(direction, None, self._gradients[index], add=False)
