"""Several corpora as one source of chunks. Each epoch is a corpus of its own, made of runs of theirs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.chunker import Chunker, EpochSource
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Indices
from nnlm.data.corpus.schema import MASKS, training_mask
from nnlm.errors import InputError

# A run is neighbouring frames of one corpus. It is long beside a model's memory, and short beside an epoch.
RUN_FRAMES = 1 << 11

_LONGEST_WHOLE, _PIECE = 1 << 12, 1 << 9  # frames. Of a longer sequence, only pieces are taken
_MISMATCHED_FRAMES = 32  # that stay together, so that they still look like real input


class Runs(NamedTuple):
    """Each is [runs]. Frames are counted within each run's own corpus."""

    corpus: Indices
    start: Indices
    stop: Indices


@final
class _Cycle:
    """A corpus's runs, shuffled once and repeated without end. Each epoch takes the next stretch.

    So at weight 0.25, four epochs see every frame once. Only `streamed` may cut a sequence.
    """

    def __init__(self, offsets: Indices, weight: float, streamed: bool, random: np.random.Generator) -> None:
        self._offsets, self._streamed = offsets, streamed
        self._total = int(offsets[-1])
        # Lanes that never reset need epochs of one length.
        self.frames_an_epoch = round(weight * self._total) if streamed else weight * self._total
        marks = np.arange(0, self._total, RUN_FRAMES)
        starts = offsets[np.searchsorted(offsets, marks)]
        if streamed:
            starts = np.where(starts - marks < RUN_FRAMES, starts, marks)
        bounds = np.unique(np.append(starts, self._total))
        order = random.permutation(len(bounds) - 1)
        self._starts, self._stops = bounds[order], bounds[order + 1]
        self._before = np.append(0, np.cumsum(self._stops - self._starts))  # frames, in the cycle

    def _beginning(self, epoch: int) -> tuple[int, int]:
        """The run, counted through all turns of the cycle, and the frame."""
        turns, within = divmod(round(epoch * self.frames_an_epoch), self._total)
        run = int(np.searchsorted(self._before, within, side="right")) - 1
        frame = self._starts[run] + within - self._before[run]
        if not self._streamed:
            frame = self._offsets[np.searchsorted(self._offsets, frame)]
        return turns * len(self._starts) + run, int(frame)

    def runs(self, epoch: int) -> tuple[Indices, Indices]:
        """Their starts and stops."""
        (first, start), (last, stop) = self._beginning(epoch), self._beginning(epoch + 1)
        taken = np.arange(first, last + 1) % len(self._starts)
        starts, stops = self._starts[taken], self._stops[taken]
        starts[0], stops[-1] = start, stop
        return starts[stops > starts], stops[stops > starts]


class _Gathered(ABC):
    """Examples whose frames all come from others."""

    offsets: Indices

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts, nothing = parts, np.empty(0, np.int64)
        fetched = [part.fetch(nothing, nothing) for part in parts]
        # These have a type that holds every part's values.
        self._empty = {name: np.concatenate([each[name] for each in fetched]) for name in fetched[0]}

    @abstractmethod
    def origins(self, sequence: Indices, frame: Indices) -> tuple[Indices, Indices, Indices]:
        """Each frame's corpus, and its sequence and frame there."""

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        corpus, sequence, frame = self.origins(sequence, frame)
        streams = {name: np.empty((len(frame), *e.shape[1:]), e.dtype) for name, e in self._empty.items()}
        for index, part in enumerate(self.parts):
            if len(own := np.flatnonzero(corpus == index)):
                for name, values in part.fetch(sequence[own], frame[own]).items():
                    streams[name][own] = values
        return streams


@final
class Stretches(_Gathered):
    """Each sequence is so many `frames` of a `sequence` of a `part`, from its frame `first` on."""

    def __init__(
        self, parts: Sequence[Examples], part: Indices, sequence: Indices, first: Indices, frames: Indices
    ) -> None:
        super().__init__(parts)
        self.part, self.sequence, self.first, self.frames = part, sequence, first, frames
        self.offsets = np.append(0, np.cumsum(frames))

    def origins(self, sequence: Indices, frame: Indices) -> tuple[Indices, Indices, Indices]:
        return self.part[sequence], self.sequence[sequence], self.first[sequence] + frame

    def partial_origins(self) -> dict[int, int]:
        """With one part: the sequence of each stretch that is less than all of it."""
        partial = np.flatnonzero(self.frames < np.diff(self.parts[0].offsets)[self.sequence])
        return dict(zip(partial.tolist(), self.sequence[partial].tolist(), strict=True))


class Joined(_Gathered):
    """Examples made of runs. The part of a sequence that is in a run counts as a sequence."""

    def __init__(self, parts: Sequence[Examples], runs: Runs) -> None:
        super().__init__(parts)
        self._corpus = runs.corpus
        # For each run: the sequence that it starts in, the frame where it does, and how many it touches.
        self._first, self._skipped, counts = np.zeros((3, len(runs.corpus)), np.int64)
        for index, part in enumerate(parts):
            own = runs.corpus == index
            self._first[own] = first = np.searchsorted(part.offsets, runs.start[own], side="right") - 1
            self._skipped[own] = runs.start[own] - part.offsets[first]
            counts[own] = np.searchsorted(part.offsets, runs.stop[own]) - first
        self._before = np.append(0, np.cumsum(counts))
        self.offsets = np.zeros(self._before[-1] + 1, np.int64)
        for corpus, start, stop, first, at, count in zip(
            *runs, self._first, self._before, counts, strict=False
        ):
            ends = np.minimum(parts[corpus].offsets[first + 1 : first + 1 + count], stop)
            self.offsets[at + 1 : at + 1 + count] = ends - start + self.offsets[at]

    def origins(self, sequence: Indices, frame: Indices) -> tuple[Indices, Indices, Indices]:
        run = np.searchsorted(self._before, sequence, side="right") - 1
        within = sequence - self._before[run]
        return (
            self._corpus[run],
            self._first[run] + within,
            frame + np.where(within == 0, self._skipped[run], 0),
        )


@final
class MixedSource(EpochSource):
    """Its epochs see each part `weight` times. `chunker` cuts one epoch's examples."""

    def __init__(
        self,
        parts: Sequence[Examples],
        weights: Sequence[float],
        chunker: Callable[[Examples], Chunker],
        seed: int,
    ) -> None:
        alone = [chunker(part) for part in parts]
        self.parts, self._seed, self._streamed = parts, seed, alone[0].mode == "streamed"
        self._cycles = [
            _Cycle(part.offsets, weight, self._streamed, np.random.default_rng([seed, index, 1]))
            for index, (part, weight) in enumerate(zip(parts, weights, strict=True))
        ]
        needed = (1 if self._streamed else np.diff(part.offsets).max() for part in parts)
        if all(cycle.frames_an_epoch < least for cycle, least in zip(self._cycles, needed, strict=True)):
            raise InputError(
                "data.train: at these weights an epoch may be empty, as no corpus's share holds its longest "
                "sequence; raise them, or cut long sequences with training.mode: streamed"
            )
        super().__init__(self.examples, chunker, max(each.frames for each in alone))

    def examples(self, epoch: int) -> Joined:
        """Each corpus's runs are shuffled, and spread evenly: the kth of n falls in the kth nth."""
        random = np.random.default_rng([self._seed, epoch, 2])
        runs, places = [], []
        for index, cycle in enumerate(self._cycles):
            starts, stops = cycle.runs(epoch)
            runs.append(np.stack([np.full(len(starts), index), starts, stops]))
            places.append((random.permutation(len(starts)) + random.random(len(starts))) / len(starts))
        order = np.argsort(np.concatenate(places), kind="stable")
        return Joined(self.parts, Runs(*np.concatenate(runs, axis=1)[:, order]))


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
class Excerpts(Joined):
    """About `frames` frames, from `places` places spread over the parts, each of which has its share.

    A long sequence is cut only if `may_cut`. The only mask is `train`. The streams that `mismatched` names
    come from other frames of the sample than the rest do.
    """

    def __init__(
        self, parts: Sequence[Examples], shares: Sequence[float], frames: int, places: int, may_cut: bool
    ) -> None:
        self.mismatched: Sequence[str] = ()
        runs = []
        for index, (part, share) in enumerate(zip(parts, shares, strict=True)):
            own = _pieces(part.offsets, max(1, round(share * frames)), max(1, round(share * places)), may_cut)
            runs.append(np.vstack([np.full(own.shape[1], index), own]))
        super().__init__(parts, Runs(*np.hstack(runs)))
        total = self.offsets[-1]
        self._shifts = np.random.default_rng(0).integers(total, size=total // _MISMATCHED_FRAMES + 1)

    def fetch(self, sequence: Indices, frame: Indices) -> dict[str, NDArray[Any]]:
        streams = super().fetch(sequence, frame)
        if self.mismatched:
            rows = self.offsets[sequence] + frame
            rows = (rows + self._shifts[rows // _MISMATCHED_FRAMES]) % self.offsets[-1]
            other = np.searchsorted(self.offsets, rows, side="right") - 1
            others = super().fetch(other, rows - self.offsets[other])
            streams |= {name: others[name] for name in self.mismatched}
        trained = training_mask({name: streams.pop(name) for name in MASKS if name in streams})
        return streams if trained is None else streams | {"train": trained}
