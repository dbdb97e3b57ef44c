import itertools

import numpy as np
import pytest

from nnlm.data.batching.chunker import Chunker


class Numbered:
    """Examples whose every frame holds its own index in the corpus."""

    def __init__(self, lengths):
        self.offsets = np.cumsum([0, *lengths])
        self.fetched = 0

    def fetch(self, sequence, frame):
        assert ((frame >= 0) & (frame < np.diff(self.offsets)[sequence])).all()
        self.fetched += len(frame)
        index = self.offsets[sequence] + frame
        return {"index": index, "wide": np.float32([index, -index]).T, "flag": index >= 0}


@pytest.fixture(params=range(25))
def case(request, monkeypatch):
    """Random examples and chunk shapes, with windows and slabs so small that their edges are crossed."""
    rng = np.random.default_rng(request.param)
    monkeypatch.setattr("nnlm.data.batching.lanes.BLOCK_FRAMES", rng.integers(1, 30))
    monkeypatch.setattr("nnlm.data.batching.lanes.WINDOW_BLOCKS", rng.integers(1, 5))
    monkeypatch.setattr("nnlm.data.batching.chunker.SLAB_BYTES", rng.choice([1, 5000, 1 << 20]))
    lengths = rng.integers(0, rng.choice([2, 6, 30]), rng.choice([1, 3, 40]))
    return Numbered(lengths), {"lanes": int(rng.integers(1, 7)), "frames": int(rng.integers(1, 8))}


def by_lane(chunker, number, field=lambda chunk: chunk.streams["index"]):
    lanes = [[] for _ in range(chunker.lanes)]
    for chunk in chunker.epoch(number):
        for lane, values in enumerate(lanes):
            values += field(chunk)[: chunk.advance[lane], lane].tolist()
    return lanes


def contents(chunks):
    return [np.stack([chunk.position, chunk.sequence, chunk.streams["index"]]).tolist() for chunk in chunks]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "unordered", "seed": 0},
        {"mode": "streamed", "seed": 0, "random_offset": True},
        {"mode": "streamed", "seed": 0, "random_offset": True, "reset": "never"},
        {"mode": "streamed", "seed": 0, "reset_share": 0.4},
    ],
)
def test_every_frame_comes_once_and_epochs_resume(case, options):
    examples, shape = case
    chunker = Chunker(examples, **shape, **options, hole_value=7.5)
    chunks = list(chunker.epoch(3))
    assert sorted(itertools.chain(*by_lane(chunker, 3))) == list(range(examples.offsets[-1]))
    assert len(chunks) == chunker.count(3)
    for chunk in chunks:
        index, real = chunk.streams["index"], np.arange(shape["frames"])[:, None] < chunk.advance
        assert real.any()
        for marked in (chunk.mask, chunk.position != -1, index != -1, chunk.streams["flag"]):
            assert np.array_equal(marked, real)
        assert np.array_equal(chunk.sequence, np.searchsorted(examples.offsets, index, "right") - 1)
        assert np.array_equal(chunk.streams["wide"][..., 1], np.where(real, -index, 7.5))
        assert (chunk.position.dtype, chunk.sequence.dtype, chunk.advance.dtype) == ("i4", "i8", "i4")
        assert all(
            array.flags.c_contiguous for array in [chunk.position, chunk.sequence, *chunk.streams.values()]
        )
    for start in {1, len(chunks) // 2, len(chunks)}:
        examples.fetched = 0
        assert contents(chunker.epoch(3, start)) == contents(chunks[start:])
        assert examples.fetched == sum(chunk.advance.sum() for chunk in chunks[start:])


@pytest.mark.parametrize("seed", [None, 0])
def test_the_lane_that_ends_first_takes_the_next_sequence(case, seed):
    examples, shape = case
    chunker = Chunker(examples, **shape, mode="unordered", seed=seed)
    order = range(len(examples.offsets) - 1)
    if seed is not None:
        order = [sequence for chunk in chunker.epoch(0) for sequence in chunk.sequence[chunk.position == 0]]
    indices, positions = [[] for _ in range(chunker.lanes)], [[] for _ in range(chunker.lanes)]
    for sequence in order:
        start, stop = examples.offsets[sequence : sequence + 2]
        min(indices, key=len).extend(range(start, stop))
        min(positions, key=len).extend(range(stop - start))
    assert by_lane(chunker, 0) == indices
    assert by_lane(chunker, 0, lambda chunk: chunk.position) == positions


def test_streamed_lanes_split_the_corpus_evenly(case):
    examples, shape = case
    chunker = Chunker(examples, **shape, mode="streamed", seed=0)
    lanes = by_lane(chunker, 2)
    assert list(itertools.chain(*lanes)) == list(range(examples.offsets[-1]))
    assert np.ptp([len(lane) for lane in lanes]) <= 1
    assert by_lane(chunker, 2, lambda chunk: chunk.position) == [list(range(len(lane))) for lane in lanes]


def test_lanes_that_never_reset_go_on_where_they_stopped(case):
    examples, shape = case
    chunker = Chunker(examples, **shape, mode="streamed", seed=0, reset="never", random_offset=True)
    indices = [by_lane(chunker, epoch) for epoch in range(7)]
    positions = [by_lane(chunker, epoch, lambda chunk: chunk.position) for epoch in range(7)]
    for lane in range(chunker.lanes):
        read = [index for epoch in indices for index in epoch[lane]]
        assert read == [(read[0] + step) % examples.offsets[-1] for step in range(len(read))]
        assert [position for epoch in positions for position in epoch[lane]] == list(range(len(read)))


def test_a_lane_that_jumps_is_reset_and_jumps_only_to_a_sequence_s_start(case):
    examples, shape = case
    chunker = Chunker(examples, **shape, mode="streamed", seed=0, reset_share=0.4)
    positions = by_lane(chunker, 1, lambda chunk: chunk.position)
    for indices, own in zip(by_lane(chunker, 1), positions, strict=True):
        assert own[:1] in ([], [0])
        for (before, was), (index, now) in itertools.pairwise(zip(indices, own, strict=True)):
            assert (index, now) == (before + 1, was + 1) or (now == 0 and index in examples.offsets)


def test_the_share_of_resets_is_the_one_asked_for_and_each_epoch_draws_its_own():
    chunker = Chunker(Numbered([3] * 4000), lanes=2, frames=50, mode="streamed", seed=0, reset_share=0.25)
    first, second = (
        np.concatenate([chunk.sequence[chunk.position == 0] for chunk in chunker.epoch(epoch)])
        for epoch in (0, 1)
    )
    assert len(first) == pytest.approx(1000, rel=0.1)
    assert len(np.intersect1d(first, second)) == pytest.approx(250, rel=0.2)
    assert abs(np.corrcoef(first, np.arange(len(first)))[0, 1]) < 0.1


def test_position_is_capped():
    chunker = Chunker(Numbered([10]), lanes=1, frames=10, mode="streamed", seed=None, reset="never")
    assert (next(chunker.epoch(2**30)).position == 2**30).all()


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_seed_and_epoch_each_change_the_order(mode):
    def order(seed, epoch):
        chunker = Chunker(Numbered([3] * 500), lanes=1, frames=50, mode=mode, seed=seed, random_offset=True)
        return tuple(by_lane(chunker, epoch)[0])

    assert len({order(0, 0), order(0, 0), order(0, 1), order(1, 0), order(None, 0)}) == 4
    assert order(None, 1) == tuple(range(1500))


def test_shuffling_mixes_distant_and_neighbouring_sequences(monkeypatch):
    monkeypatch.setattr("nnlm.data.batching.lanes.BLOCK_FRAMES", 10)
    order = np.array(
        by_lane(Chunker(Numbered([1] * 20_000), lanes=1, frames=500, mode="unordered", seed=0), 0)[0]
    )
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.1
    assert np.mean(np.abs(np.diff(order)) < 10) < 0.02
