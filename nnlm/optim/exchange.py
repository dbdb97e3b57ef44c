"""Summing the ranks' gradients."""

from typing import final

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import Array
from nnlm.network.parameters import Gradients


@final
class Exchange:
    """`most_frames` is the size of the largest rank's chunk, which bounds the table rows that one can use."""

    def __init__(self, gradients: Gradients, most_frames: int) -> None:
        self._gradients, ops = gradients, gradients.ops
        self._gathered: dict[str, tuple[Array, Array]] = {}  # every rank's ids and rows, for each table
        for name, table in gradients.of.items():
            if table.slots:
                rows = ops.device.ranks.size * gradients.capacity(name, most_frames)
                self._gathered[name] = ops.zeros(rows, dtype=np.int32), ops.zeros(rows, table.value.shape[1])

    def sum(self, status: Array) -> None:
        """Ask for the operations after which every rank has the whole step's loss, count and gradients."""
        gradients, ops = self._gradients, self._gradients.ops
        ops.all_reduce(status[Status.LOSS : Status.COUNT + 1])
        dense = [place.stop for name, place in gradients.places.items() if name not in self._gathered]
        if dense:
            ops.all_reduce(gradients.flat[: max(dense)])
        for name, (ids, rows) in self._gathered.items():
            table, capacity = gradients.of[name], len(ids) // ops.device.ranks.size
            assert table.slots
            ops.release_rows(*table.slots)
            ops.all_gather(table.slots[1][:capacity], ids)
            ops.all_gather(table.gradient[:capacity], rows)
            ops.clear(table.gradient[:capacity])
            for start in range(0, len(ids), capacity):  # a rank at a time, so that all add in one order
                table.add_rows(ops, ids[start : start + capacity], rows[start : start + capacity])
