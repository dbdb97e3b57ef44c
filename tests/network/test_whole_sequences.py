"""Chunks that hold one whole sequence a lane, and so differ in length."""

import numpy as np
import pytest
from case_data import InMemory, recordings
from network_rig import assert_close

from nnlm.data.batching import lanes
from nnlm.data.batching.chunker import Chunker

LENGTHS = (14, 2, 0, 1, 7, 35, 3, 9, 2, 6, 0, 13, 67, 5)


@pytest.fixture(params=[None, 1], ids=["in-order", "shuffled"])
def chunker(request, monkeypatch):
    monkeypatch.setattr(lanes, "BLOCK_FRAMES", 16)  # so that there are several windows
    monkeypatch.setattr(lanes, "WINDOW_BLOCKS", 2)
    return Chunker(InMemory(recordings(LENGTHS)), lanes=3, frames=None, mode="unordered", seed=request.param)


def test_each_sequence_comes_once_and_whole(chunker):
    data, seen, epoch = recordings(LENGTHS), [], list(chunker.epoch(0))
    for chunk in epoch:
        assert (
            chunk.advance.max() <= len(chunk.position) <= min(chunk.advance.max() * 17 / 16, chunker.frames)
        )
        for lane in np.flatnonzero(chunk.advance):
            sequence, length = chunk.sequence[0, lane], chunk.advance[lane]
            assert list(chunk.position[:, lane]) == [*range(length), *[-1] * (len(chunk.position) - length)]
            assert_close(chunk.streams["features"][:length, lane], data[sequence]["features"], 0)
            seen.append(sequence)
    assert sorted(seen) == list(np.flatnonzero(LENGTHS))
    assert chunker.count(0) == len(epoch)


def test_an_epoch_resumes_at_any_chunk(chunker):
    def order(start):
        return [chunk.sequence.tolist() for chunk in chunker.epoch(2, start)]

    whole = order(0)
    for start in range(1, len(whole) + 1):
        assert order(start) == whole[start:]
