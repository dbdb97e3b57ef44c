"""Where training gets its chunks, and a thread that has them ready before the step asks."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Protocol, Self, final

from nnlm.data.batching.chunker import Chunk, Chunker

SLABS_AHEAD = 2


class Position(NamedTuple):
    """The next chunk to read. It is all that a checkpoint keeps of a source."""

    epoch: int = 0
    chunk: int = 0  # within the epoch


class ChunkSource(Protocol):
    """Epochs of one or more chunks. A chunk depends only on its position, never on what was read before."""

    @property
    def frames(self) -> int:
        """The length of the longest chunk."""

    def count(self, epoch: int) -> int:
        """The chunks in an epoch."""

    def slabs(self, epoch: int, start: int = 0) -> Iterator[list[Chunk]]:
        """An epoch's chunks from number `start` on, in lists of bounded size."""


class EpochSource:
    """A `ChunkSource` whose examples are made anew for each epoch. `chunker` gives an epoch's."""

    frames: int

    def __init__(self, chunker: Callable[[int], Chunker]) -> None:
        self._chunker = lru_cache(1)(chunker)

    def count(self, epoch: int) -> int:
        return self._chunker(epoch).count(epoch)

    def slabs(self, epoch: int, start: int = 0) -> Iterator[list[Chunk]]:
        return self._chunker(epoch).slabs(epoch, start)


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
    An error is raised when its slab is reached. Close this before the corpus that it reads.
    """

    def __init__(self, source: ChunkSource, start: Position, epochs: int | None = None) -> None:
        self._slabs = _slabs(source, start, epochs)
        self._thread = ThreadPoolExecutor(1, "nnlm-reader")
        self._coming = deque(self._order_slab() for _ in range(SLABS_AHEAD))
        self._slab = _Slab(deque(), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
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
