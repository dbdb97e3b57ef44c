"""Summing the ranks' gradients."""

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import Array
from nnlm.network.parameters import Gradients


def exchange(gradients: Gradients, status: Array, most_frames: int) -> None:
    """Ask for the operations after which every rank has the whole step's loss, count and gradients.

    `most_frames` is the size of the largest rank's chunk, which bounds the table rows that one can have used.
    """
    ops, ranks = gradients.ops, gradients.ops.device.ranks.size
    ops.all_reduce(status[Status.LOSS : Status.COUNT + 1])
    dense = [gradients.places[name].stop for name, parameter in gradients.of.items() if not parameter.slots]
    if dense:
        ops.all_reduce(gradients.flat[: max(dense)])
    for name, table in gradients.of.items():
        if table.slots:
            capacity = gradients.capacity(name, most_frames)
            ids, rows = (
                ops.zeros(ranks * capacity, dtype=np.int32),
                ops.zeros(ranks * capacity, table.value.shape[1]),
            )
            ops.release_rows(*table.slots)
            ops.all_gather(table.slots[1][:capacity], ids)
            ops.all_gather(table.gradient[:capacity], rows)
            ops.clear(table.gradient[:capacity])
            for start in range(0, len(ids), capacity):  # a rank at a time, so that all add in one order
                table.add_rows(ops, ids[start : start + capacity], rows[start : start + capacity])
