"""Cutting examples into chunks of [frames, lanes], and a thread that has them ready before the step asks.

Many chunks are built at once, as one slab.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from typing import Any, Literal, NamedTuple, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import (
    Plan,
    most_rows,
    padded_length,
    part_of,
    plan_passages,
    plan_streamed,
    plan_unordered,
    plan_whole,
)

MAX_POSITION = 1 << 30
SLAB_BYTES = 1 << 24
INDEX_BYTES = 128  # about what a frame's indices take while its slab is built
SLABS_AHEAD = 2


@dataclass(frozen=True)
class Chunk:
    """T frames of B lanes. In holes, signed integers are -1, booleans False and floats the hole value."""

    position: NDArray[np.int32]  # [T, B]: frames since the last reset
    sequence: NDArray[np.int64]  # [T, B]: the sequence's index in the corpus
    advance: NDArray[np.int32]  # [B]: each lane's real frames, which come before its holes
    streams: dict[str, NDArray[Any]]  # [T, B] or [T, B, width], C-contiguous
    place: tuple[int, int] | None = None  # if B varies: the first of these lanes, and those of all ranks

    @property
    def mask(self) -> NDArray[np.bool_]:
        return self.position >= 0


def _bytes_a_frame(examples: Examples) -> int:
    nothing = np.empty(0, np.int64)
    streams = examples.fetch(nothing, nothing).values()
    return INDEX_BYTES + sum(values.itemsize * math.prod(values.shape[1:]) for values in streams)


class Chunker:
    """Gives every frame once an epoch. Without a seed, it keeps the corpus's order.

    Without `frames`, a chunk has one whole sequence a lane, and is about as long as its longest. A `limit`
    on its frames, holes included, then leaves fewer lanes to long sequences. With `own`, only those lanes are
    read, but there is a chunk whenever any lane has frames.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        lanes: int,
        frames: int | None,
        mode: Literal["unordered", "streamed"],
        seed: int | None,
        reset: Literal["epoch", "never"] = "epoch",
        random_offset: bool = False,
        reset_share: float = 0.0,
        hole_value: float = 0.0,
        slab_bytes: int | None = None,
        own: range | None = None,
        limit: int | None = None,
    ) -> None:
        self.whole = frames is None
        frames = frames or padded_length(int(np.diff(examples.offsets).max()))
        self.examples = examples
        self.lanes = lanes
        self.frames = frames
        self.mode = mode
        self._seed = seed
        self._reset = reset
        self._random_offset = random_offset
        self._reset_share = reset_share
        self._hole_value = hole_value
        self._own = own or range(lanes)
        self._limit = limit
        self._rows = most_rows(frames, lanes, limit, lanes)
        self._total = int(examples.offsets[-1])
        self._fewest_chunks = -(-self._total // self._rows)
        chunks_that_fit = (slab_bytes or SLAB_BYTES) // (_bytes_a_frame(examples) * self._rows)
        self._slab_chunks = max(1, min(self._fewest_chunks, chunks_that_fit))

    def epoch(self, number: int, start: int = 0) -> Iterator[Chunk]:
        """The chunks of epoch `number` (the first is 0), less the first `start`, whose data is not read."""
        return chain.from_iterable(self.slabs(number, start))

    def slabs(self, epoch: int, start: int = 0) -> Iterator[list[Chunk]]:
        """The same chunks, in the lists in which they are built."""
        plans: list[Plan] = []
        rows = 0
        for plan in self._plans(epoch, start):
            plans.append(plan)
            rows += plan.sequence.size
            if rows >= self._slab_chunks * self._rows:
                yield list(self._chunks(plans))
                plans, rows = [], 0
        if plans:
            yield list(self._chunks(plans))

    def count(self, epoch: int) -> int:
        """The chunks in an epoch. Unordered lanes end at different times, so it depends on the order."""
        if self.whole:
            return sum(1 for _ in self._plans(epoch, 0))
        if self.mode == "streamed":
            return self._fewest_chunks
        times = sum(np.count_nonzero(plan.sequence.max(axis=1) >= 0) for plan in self._plans(epoch, 0))
        return -(-int(times) // self.frames)

    def _plans(self, number: int, start: int) -> Iterator[Plan]:
        offsets = self.examples.offsets
        times = self._slab_chunks * self.frames
        skip = start * self.frames
        if self.whole:
            return plan_whole(offsets, self.lanes, skip=start, random=self._random(number), limit=self._limit)
        if self.mode == "unordered":
            return plan_unordered(offsets, self.lanes, times, skip=skip, random=self._random(number))
        if self._reset_share and self._total and (random := self._random(number)):
            share = self._reset_share
            return plan_passages(offsets, self.lanes, times, skip=skip, share=share, random=random)
        turn = number if self._reset == "never" else 0
        # Lanes that never reset can't jump, so they keep the first epoch's rotation.
        random = self._random(number - turn) if self._random_offset else None
        rotation = int(random.integers(max(1, self._total))) if random else 0
        return plan_streamed(offsets, self.lanes, times, skip=skip, turn=turn, rotation=rotation)

    def _random(self, epoch: int) -> np.random.Generator | None:
        return None if self._seed is None else np.random.default_rng([self._seed, epoch])

    def _chunks(self, plans: list[Plan]) -> Iterator[Chunk]:
        """The plans may differ in their lanes, so the slab is flat: a row for each frame of each lane."""
        parts = [self._own_part(plan) for plan in plans]
        sequence, frame, position = (np.concatenate(each, axis=None) for each in zip(*parts, strict=True))
        position = np.minimum(position, MAX_POSITION).astype(np.int32)
        real = sequence >= 0
        fetched = self.examples.fetch(sequence[real], frame[real])
        streams = {name: self._with_holes(values, real) for name, values in fetched.items()}
        rows = slice(0, 0)
        for plan, part in zip(plans, parts, strict=True):
            times, lanes = part.sequence.shape
            length, used = times if self.whole else self.frames, plan.sequence.shape[1]
            rows, shape = slice(rows.stop, rows.stop + times * lanes), (times // length, length, lanes)
            positions, sequences = position[rows].reshape(shape), sequence[rows].reshape(shape)
            advances = real[rows].reshape(shape).sum(axis=1, dtype=np.int32)
            shaped = {name: slab[rows].reshape(shape + slab.shape[1:]) for name, slab in streams.items()}
            place = (part_of(self._own, self.lanes, used).start, used) if self._limit else None
            for at in np.flatnonzero(plan.sequence[::length].max(axis=1) >= 0).tolist():
                own_streams = {name: values[at] for name, values in shaped.items()}
                yield Chunk(positions[at], sequences[at], advances[at], own_streams, place)

    def _own_part(self, plan: Plan) -> Plan:
        """A rank that is left without a lane takes one of holes, since every rank takes every step."""
        times, used = plan.sequence.shape
        own = part_of(self._own, self.lanes, used)
        return Plan(*(each[:, own.start : own.stop] if own else np.full((times, 1), -1) for each in plan))

    def _with_holes(self, values: NDArray[Any], real: NDArray[np.bool_]) -> NDArray[Any]:
        shape = real.shape + values.shape[1:]
        if len(values) == real.size:
            return np.ascontiguousarray(values).reshape(shape)
        slab = np.empty(shape, values.dtype)
        slab[~real] = {"f": self._hole_value, "i": -1}.get(values.dtype.kind, 0)
        slab[real] = values
        return slab


class Position(NamedTuple):
    """The next chunk to read. It is all that a checkpoint keeps of a source."""

    epoch: int = 0
    chunk: int = 0  # within the epoch


class EpochSource:
    """Chunks of examples that are made anew for each epoch. `frames` is the length of the longest chunk."""

    def __init__(
        self, examples: Callable[[int], Examples], chunker: Callable[[Examples], Chunker], frames: int
    ) -> None:
        self.frames = frames
        self._chunker = lru_cache(1)(lambda epoch: chunker(examples(epoch)))

    def count(self, epoch: int) -> int:
        return self._chunker(epoch).count(epoch)

    def slabs(self, epoch: int, start: int = 0) -> Iterator[list[Chunk]]:
        return self._chunker(epoch).slabs(epoch, start)


# An epoch has one or more chunks. A chunk depends only on its position, never on what was read before.
ChunkSource: TypeAlias = Chunker | EpochSource


class _Slab(NamedTuple):
    chunks: deque[Chunk]
    chunks_in_epoch: int


def _slabs(source: ChunkSource, start: Position, epochs: int | None) -> Iterator[_Slab]:
    for epoch in count(start.epoch) if epochs is None else range(start.epoch, epochs):
        chunks_in_epoch = source.count(epoch)
        for chunks in source.slabs(epoch, start.chunk if epoch == start.epoch else 0):
            yield _Slab(deque(chunks), chunks_in_epoch)


@final
class ReadAhead:
    """A source's chunks, from `start` until `epochs` are done, prepared on another thread.

    The threads meet once a slab, because each meeting may cost the step a wait for the interpreter's lock.
    An error is raised when its slab is reached. Leave this context before closing the corpus.
    """

    def __init__(self, source: ChunkSource, start: Position, epochs: int | None = None) -> None:
        self._slabs = _slabs(source, start, epochs)
        self._thread = ThreadPoolExecutor(1, "nnlm-reader")
        self._coming = deque(self._order_slab() for _ in range(SLABS_AHEAD))
        self._slab = _Slab(deque(), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Wait for the slab that is being read, and begin no other."""
        self._thread.shutdown(cancel_futures=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return self._current_slab().chunks.popleft()

    def chunks_in_epoch(self) -> int:
        """Of the epoch that the next chunk belongs to."""
        return self._current_slab().chunks_in_epoch

    def _order_slab(self) -> Future[_Slab | None]:
        return self._thread.submit(lambda: next(self._slabs, None))

    def _current_slab(self) -> _Slab:
        while not self._slab.chunks:
            slab = self._coming[0].result()
            if slab is None:
                raise StopIteration
            self._slab = slab
            self._coming.popleft()
            self._coming.append(self._order_slab())
        return self._slab
