"""Cutting examples into chunks of [frames, lanes]. Many chunks are built at once, as one slab."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import Plan, padded_length, plan_streamed, plan_unordered, plan_whole

MAX_POSITION = 1 << 30
SLAB_BYTES = 1 << 24
INDEX_BYTES = 128  # about what a frame's indices take while its slab is built


@dataclass(frozen=True)
class Chunk:
    """T frames of B lanes. In holes, signed integers are -1, booleans False and floats the hole value."""

    position: NDArray[np.int32]  # [T, B]: frames since the last reset
    sequence: NDArray[np.int64]  # [T, B]: the sequence's index in the corpus
    advance: NDArray[np.int32]  # [B]: each lane's real frames, which come before its holes
    streams: dict[str, NDArray[Any]]  # [T, B] or [T, B, width], C-contiguous

    @property
    def mask(self) -> NDArray[np.bool_]:
        return self.position >= 0


def _bytes_a_frame(examples: Examples) -> int:
    nothing = np.empty(0, np.int64)
    streams = examples.fetch(nothing, nothing).values()
    return INDEX_BYTES + sum(values.itemsize * math.prod(values.shape[1:]) for values in streams)


class Chunker:
    """Gives every frame once an epoch. Without a seed, it keeps the corpus's order.

    Without `frames`, a chunk has one whole sequence a lane, and is about as long as its longest. With `own`,
    only those lanes are read, but there is a chunk whenever any lane has frames.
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
        hole_value: float = 0.0,
        slab_bytes: int | None = None,
        own: range | None = None,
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
        self._hole_value = hole_value
        self._own = slice(own.start, own.stop) if own else slice(None)
        self._total = int(examples.offsets[-1])
        self._fewest_chunks = -(-self._total // (lanes * frames))
        chunks_that_fit = (slab_bytes or SLAB_BYTES) // (_bytes_a_frame(examples) * lanes * frames)
        self._slab_chunks = max(1, min(self._fewest_chunks, chunks_that_fit))

    def epoch(self, number: int, start: int = 0) -> Iterator[Chunk]:
        """The chunks of epoch `number` (the first is 0), less the first `start`, whose data is not read."""
        return chain.from_iterable(self.slabs(number, start))

    def slabs(self, epoch: int, start: int = 0) -> Iterator[list[Chunk]]:
        """The same chunks, in the lists in which they are built."""
        plans: list[Plan] = []
        times = 0
        for plan in self._plans(epoch, start):
            plans.append(plan)
            times += len(plan.sequence)
            if times >= self._slab_chunks * self.frames:
                yield list(self._chunks(plans))
                plans, times = [], 0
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
            return plan_whole(offsets, self.lanes, skip=start, random=self._random(number))
        if self.mode == "unordered":
            return plan_unordered(offsets, self.lanes, times, skip=skip, random=self._random(number))
        turn = number if self._reset == "never" else 0
        # Lanes that never reset can't jump, so they keep the first epoch's rotation.
        random = self._random(number - turn) if self._random_offset else None
        rotation = int(random.integers(max(1, self._total))) if random else 0
        return plan_streamed(offsets, self.lanes, times, skip=skip, turn=turn, rotation=rotation)

    def _random(self, epoch: int) -> np.random.Generator | None:
        return None if self._seed is None else np.random.default_rng([self._seed, epoch])

    def _chunks(self, plans: list[Plan]) -> Iterator[Chunk]:
        sequence, frame, position = (self._own_lanes(parts) for parts in zip(*plans, strict=True))
        position = np.minimum(position, MAX_POSITION).astype(np.int32)
        real = sequence >= 0
        fetched = self.examples.fetch(sequence[real], frame[real])
        streams = {name: self._with_holes(values, real) for name, values in fetched.items()}
        if self.whole:
            lengths = [len(plan.sequence) for plan in plans]
        else:
            lengths = [self.frames] * (len(real) // self.frames)
        starts = np.cumsum([0, *lengths[:-1]])
        advances = np.add.reduceat(real, starts, dtype=np.int32)
        busy = np.concatenate([plan.sequence.max(axis=1) for plan in plans]) >= 0
        for start, length, advance in zip(starts.tolist(), lengths, advances, strict=True):
            if busy[start]:
                rows = slice(start, start + length)
                yield Chunk(
                    position[rows],
                    sequence[rows],
                    advance,
                    {name: slab[rows] for name, slab in streams.items()},
                )

    def _own_lanes(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return np.ascontiguousarray(joined[:, self._own])

    def _with_holes(self, values: NDArray[Any], real: NDArray[np.bool_]) -> NDArray[Any]:
        shape = real.shape + values.shape[1:]
        if len(values) == real.size:
            return np.ascontiguousarray(values).reshape(shape)
        slab = np.empty(shape, values.dtype)
        slab[~real] = {"f": self._hole_value, "i": -1}.get(values.dtype.kind, 0)
        slab[real] = values
        return slab
