"""A recognizer's word lattice, whichever format it came in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FINAL = -1  # the target of an arc that stands for a state's final weight. Such an arc has no word
NO_WORD = 0


class Arcs(NamedTuple):
    """An entry for each arc. Costs are negated natural logs."""

    source: NDArray[np.int64]
    target: NDArray[np.int64]
    label: NDArray[np.int64]  # its place in the lattice's words
    graph: NDArray[np.float64]  # the first pass's language model, and whatever else is not acoustic
    acoustic: NDArray[np.float64]  # unscaled
    # The bytes of its transition ids, which are little-endian int32. For SLF, its number of frames.
    alignment: NDArray[np.object_] | NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[tuple[int, int, int, float, float, bytes]]) -> "Arcs":
        columns = zip(*rows, strict=True) if rows else [()] * len(cls._fields)
        types = np.int64, np.int64, np.int64, np.float64, np.float64, object
        return Arcs(*map(np.array, columns, types))

    def take(self, chosen: NDArray[Any]) -> "Arcs":
        return Arcs(*[np.asarray(column)[chosen] for column in self])


class Lattice(NamedTuple):
    key: str
    where: str  # for messages
    start: int
    arcs: Arcs
    words: list[str]  # the first is "", for NO_WORD
    acoustic_scale: float | None = None  # the first pass's, if the format tells
