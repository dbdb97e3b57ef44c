"""Chunks that run on past their end, so that a model with a finite lookahead sees all it needs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk


def _joined(parts: Sequence[HostArray], frames: int) -> HostArray:
    """Past the end of the data come holes."""
    joined = np.concatenate(parts)[:frames]
    holes = [(0, frames - len(joined))] + [(0, 0)] * (joined.ndim - 1)
    return np.pad(joined, holes, constant_values=-1 if joined.dtype.kind == "i" else 0)


def with_lookahead(chunks: Iterable[Chunk], lookahead: int) -> Iterator[tuple[Chunk, Chunk]]:
    """Each chunk, and the same followed by the next `lookahead` frames.

    The longer one keeps the shorter's `advance`, so the state is carried from where the next chunk starts.
    """
    source, queue = iter(chunks), list[Chunk]()
    while True:
        while sum(len(chunk.position) for chunk in queue[1:]) < lookahead or not queue:
            if (chunk := next(source, None)) is None:
                break
            queue.append(chunk)
        if not queue:
            return
        first = longer = queue[0]
        if lookahead:
            frames = len(first.position) + lookahead
            streams = {
                name: _joined([chunk.streams[name] for chunk in queue], frames) for name in first.streams
            }
            position = _joined([chunk.position for chunk in queue], frames)
            longer = Chunk(
                position, _joined([chunk.sequence for chunk in queue], frames), first.advance, streams
            )
        yield queue.pop(0), longer
