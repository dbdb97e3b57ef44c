"""A small, fixed sample of a corpus."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.corpus.schema import MASKS, training_mask

_LONGEST = 1 << 12  # frames of one sequence
_MISMATCHED_FRAMES = 32  # that stay together, so that they still look like real input


@final
class Excerpts:
    """About `frames` frames, in stretches of whole sequences from `places` places spread over the corpus.

    A long sequence is cut only if `may_cut`. The only mask is `train`. The streams that `mismatched` names
    come from other frames of the sample than the rest do.
    """

    def __init__(self, source: Examples, frames: int, places: int, may_cut: bool) -> None:
        self.source = source
        self.mismatched: Sequence[str] = ()
        bounds, random = source.offsets, np.random.default_rng(0)
        total = int(bounds[-1])
        stretch = -(-min(frames, total) // places)
        marks = np.arange(places) * total // places
        marks += random.integers(max(1, total // places - stretch), size=places)
        starts: set[int] = set()  # each piece's first frame, counted in the corpus
        for mark in marks.tolist():
            first = np.searchsorted(bounds, mark, side="right") - 1
            for sequence in range(first, np.searchsorted(bounds[:-1], mark + stretch)):
                skipped = max(0, mark - bounds[sequence]) // _LONGEST * _LONGEST if may_cut else 0
                if bounds[sequence + 1] > bounds[sequence]:
                    starts.add(int(bounds[sequence] + skipped))
        self._starts = np.array(sorted(starts))
        self._sequences = np.searchsorted(bounds, self._starts, side="right") - 1
        lengths = np.minimum(bounds[self._sequences + 1] - self._starts, _LONGEST if may_cut else total)
        # Long sequences overshoot their stretches, so only some are kept.
        order = random.permutation(len(lengths))
        kept = np.sort(order[np.cumsum(lengths[order]) - lengths[order] < 2 * frames])
        self._starts, self._sequences = self._starts[kept], self._sequences[kept]
        self.offsets: Indices = np.append(0, np.cumsum(lengths[kept]))
        self._shifts = random.integers(self.offsets[-1], size=self.offsets[-1] // _MISMATCHED_FRAMES + 1)

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        rows = self.offsets[sequence] + frame
        streams = self._read(rows)
        if self.mismatched:
            others = self._read((rows + self._shifts[rows // _MISMATCHED_FRAMES]) % self.offsets[-1])
            streams |= {name: others[name] for name in self.mismatched}
        trained = training_mask({name: streams.pop(name) for name in MASKS if name in streams})
        return streams if trained is None else streams | {"train": trained}

    def _read(self, rows: Indices) -> dict[str, NDArray[Any]]:
        piece = np.searchsorted(self.offsets, rows, side="right") - 1
        sequence = self._sequences[piece]
        first = self._starts[piece] - self.source.offsets[sequence]
        return self.source.fetch(sequence, first + rows - self.offsets[piece])
