"""A small, fixed sample of one or several corpora."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.batching.mixture import Joined, Runs
from nnlm.data.corpus.schema import MASKS, training_mask

_LONGEST_WHOLE, _PIECE = 1 << 12, 1 << 9  # frames. Of a longer sequence, only pieces are taken
_MISMATCHED_FRAMES = 32  # that stay together, so that they still look like real input


def _pieces(offsets: Indices, frames: int, places: int, may_cut: bool) -> Indices:
    """[2, pieces]: starts and stops, counted in the corpus. At each place, some neighbouring sequences."""
    total, random = int(offsets[-1]), np.random.default_rng(0)
    stretch = -(-min(frames, total) // places)
    marks = np.arange(places) * total // places
    marks += random.integers(max(1, total // places - stretch), size=places)
    found = set()
    for mark in marks.tolist():
        first = np.searchsorted(offsets, mark, side="right") - 1
        for sequence in range(first, np.searchsorted(offsets[:-1], mark + stretch)):
            start, stop = offsets[sequence : sequence + 2].tolist()
            if may_cut and stop - start > _LONGEST_WHOLE:
                start += max(0, mark - start) // _PIECE * _PIECE
                stop = min(stop, start + _PIECE)
            if stop > start:
                found.add((start, stop))
    # Long sequences overshoot their stretches, so only some are kept.
    shuffled = random.permutation(sorted(found))
    lengths = shuffled[:, 1] - shuffled[:, 0]
    return np.sort(shuffled[np.cumsum(lengths) - lengths < 2 * frames], axis=0).T


@final
class Excerpts:
    """About `frames` frames, from `places` places spread over the parts, each of which has its share.

    A long sequence is cut only if `may_cut`. The only mask is `train`. The streams that `mismatched` names
    come from other frames of the sample than the rest do.
    """

    def __init__(
        self, parts: Sequence[Examples], shares: Sequence[float], frames: int, places: int, may_cut: bool
    ) -> None:
        self.parts = parts
        self.mismatched: Sequence[str] = ()
        runs = []
        for index, (part, share) in enumerate(zip(parts, shares, strict=True)):
            own = _pieces(part.offsets, max(1, round(share * frames)), max(1, round(share * places)), may_cut)
            runs.append(np.vstack([np.full(own.shape[1], index), own]))
        self._joined = Joined(parts, Runs(*np.hstack(runs)))
        self.offsets: Indices = self._joined.offsets
        total = self.offsets[-1]
        self._shifts = np.random.default_rng(0).integers(total, size=total // _MISMATCHED_FRAMES + 1)

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        streams = self._joined.fetch(sequence, frame)
        if self.mismatched:
            rows = self.offsets[sequence] + frame
            rows = (rows + self._shifts[rows // _MISMATCHED_FRAMES]) % self.offsets[-1]
            other = np.searchsorted(self.offsets, rows, side="right") - 1
            others = self._joined.fetch(other, rows - self.offsets[other])
            streams |= {name: others[name] for name in self.mismatched}
        trained = training_mask({name: streams.pop(name) for name in MASKS if name in streams})
        return streams if trained is None else streams | {"train": trained}
