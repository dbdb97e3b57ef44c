"""Several corpora as one source of chunks, checked by counting frames."""

from functools import partial

import numpy as np
import pytest

from nnlm.data.batching.chunker import Chunker
from nnlm.data.batching.mixture import RUN_FRAMES, MixedSource
from nnlm.errors import InputError

MODES = {
    "unordered": {"mode": "unordered", "frames": 5},
    "whole": {"mode": "unordered", "frames": None},
    "limited": {"mode": "unordered", "frames": None, "limit": 40},
    "streamed": {"mode": "streamed", "frames": 5, "random_offset": True},
    "passages": {"mode": "streamed", "frames": 5, "reset_share": 0.3},
    "never reset": {"mode": "streamed", "frames": 5, "reset": "never"},
}


class Labelled:
    """Examples whose every frame says where it is."""

    def __init__(self, corpus, lengths):
        self.corpus, self.offsets = corpus, np.cumsum([0, *lengths])

    def fetch(self, sequence, frame):
        assert ((frame >= 0) & (frame < np.diff(self.offsets)[sequence])).all()
        index = self.offsets[sequence] + frame
        # Only the later corpora need double precision.
        fine = (index + 1e-9 * self.corpus).astype(float if self.corpus else np.float32)
        return {"corpus": np.full(len(frame), self.corpus), "index": index, "frame": frame, "fine": fine}


def mixture(parts, weights, seed=0, lanes=3, **options):
    return MixedSource(parts, weights, partial(Chunker, lanes=lanes, seed=seed, **options), seed)


def chunks(source, epoch, start=0):
    return [chunk for slab in source.slabs(epoch, start) for chunk in slab]


def real(some, name):
    return np.concatenate([chunk.streams[name][chunk.mask] for chunk in some])


@pytest.fixture(params=range(12))
def case(request, monkeypatch):
    """Random corpora, with empty sequences and some longer than a run."""
    rng = np.random.default_rng(request.param)
    monkeypatch.setattr("nnlm.data.batching.mixture.RUN_FRAMES", rng.integers(1, 40))
    monkeypatch.setattr("nnlm.data.batching.chunker.SLAB_BYTES", rng.choice([1, 1 << 20]))
    parts = []
    for corpus in range(rng.integers(1, 4)):
        lengths = rng.integers(0, rng.choice([2, 6, 30]), rng.choice([1, 3, 20]))
        parts.append(Labelled(corpus, [*lengths, 4 - lengths.sum() % 4, 0]))  # so a quarter is whole frames
    return parts, [rng.choice([1, 1.25, 3]), *rng.choice([0.25, 0.5, 1, 2.75], len(parts) - 1)]


@pytest.mark.parametrize("mode", MODES)
def test_each_frame_is_seen_as_often_as_its_weight_says(case, mode):
    parts, weights = case
    source = mixture(parts, weights, **MODES[mode])
    seen = [np.zeros(part.offsets[-1]) for part in parts]
    for epoch in range(4):
        some = chunks(source, epoch)
        assert len(some) == source.count(epoch) and max(len(each.position) for each in some) <= source.frames
        corpus, index = real(some, "corpus"), real(some, "index")
        assert np.array_equal(real(some, "fine"), index + 1e-9 * corpus)
        for number, (counts, weight) in enumerate(zip(seen, weights, strict=True)):
            now = np.bincount(index[corpus == number], minlength=len(counts))
            assert set(now) <= {np.floor(weight), np.ceil(weight)}
            counts += now
        if MODES[mode]["mode"] == "unordered":  # state is reset where sequences start, and nowhere else
            assert all(np.array_equal(each.position, each.streams["frame"]) for each in some)
    assert [set(counts) for counts in seen] == [{4 * weight} for weight in weights]


@pytest.mark.parametrize("mode", ["unordered", "whole", "never reset"])
def test_chunks_depend_only_on_their_position_and_ranks_share_them(case, mode):
    def contents(some, lanes=slice(None)):
        return [[each[:, lanes].tolist() for each in (c.position, *c.streams.values())] for c in some]

    source = mixture(*case, **MODES[mode])
    *_, third = (chunks(source, epoch) for epoch in range(3))
    start = len(third) // 2
    assert contents(chunks(mixture(*case, **MODES[mode]), 2, start)) == contents(third[start:])
    assert contents(chunks(mixture(*case, **MODES[mode], own=range(1, 3)), 2)) == contents(third, slice(1, 3))


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
@pytest.mark.parametrize("lanes", [1, 16])
def test_every_part_of_an_epoch_has_each_corpus_in_proportion(mode, lanes):
    parts = [Labelled(0, [20] * 40_000), Labelled(1, [20] * 2_500)]
    some = chunks(mixture(parts, [0.75, 4], lanes=lanes, mode=mode, frames=256), 0)
    assert [part.mean() for part in np.array_split(real(some, "corpus"), 5)] == pytest.approx(
        [0.25] * 5, abs=0.1
    )


@pytest.mark.parametrize("lengths", [[20] * 2_500, [50_000]], ids=["sentences", "one line"])
def test_a_streamed_lane_reads_long_runs_in_a_new_order_each_epoch(lengths):
    source = mixture(
        [Labelled(0, lengths), Labelled(1, lengths)], [1, 2], lanes=1, mode="streamed", frames=512
    )
    first, second = (chunks(source, epoch) for epoch in range(2))
    corpus, index = real(first, "corpus"), real(first, "index")
    jumps = np.flatnonzero((np.diff(index) != 1) | (np.diff(corpus) != 0)) + 1
    assert np.count_nonzero(np.diff(corpus)) > 30 and len(jumps) < 1.1 * len(index) / RUN_FRAMES
    assert len(lengths) == 1 or not real(first, "frame")[jumps].any()
    assert not np.array_equal(index, real(second, "index"))


def test_weights_that_could_leave_an_epoch_empty_are_refused():
    parts = [Labelled(0, [100]), Labelled(1, [60, 40])]
    with pytest.raises(InputError, match="an epoch may be empty"):
        mixture(parts, [0.9, 0.5], **MODES["unordered"])
    assert len(real(chunks(mixture(parts, [0.001, 0.5], **MODES["streamed"]), 0), "index")) == 50
