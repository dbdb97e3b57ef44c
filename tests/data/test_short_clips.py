"""The surroundings of short clips, on frames that say where they come from."""

from types import SimpleNamespace

import numpy as np
import pytest

from nnlm.data.batching.short_clips import ShortClips, Surrounded
from nnlm.data.corpus.schema import StreamSpec

LENGTHS, LABELS = np.array([4, 5, 6, 3, 40, 0, 30] * 6), np.array([1, 2, 1, 0, 0, 0, 1] * 6)
CLIPS = ShortClips("targets", 0, np.array([4, 5, 6]), 8, StreamSpec(1))


def fetch(sequence, frame):
    assert (frame >= 0).all() and (frame < LENGTHS[sequence]).all()
    level = frame[:, None].astype(np.float32)
    return {"features": level, "targets": LABELS[sequence], "clip": sequence, "frame": frame}


SOURCE = SimpleNamespace(offsets=np.append(0, np.cumsum(LENGTHS)), fetch=fetch)


def all_frames(examples):
    lengths = np.diff(examples.offsets)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    return sequence, np.arange(len(sequence)) - examples.offsets[sequence]


@pytest.mark.parametrize("seed", [None, (0, 0), (0, 1)])
def test_a_frame_does_not_depend_on_those_fetched_with_it(seed):
    examples = Surrounded(SOURCE, CLIPS, seed)
    sequence, frame = all_frames(examples)
    whole = examples.fetch(sequence, frame)
    for count in 0, 1, 50:
        rows = np.random.default_rng(count).integers(len(frame), size=count)
        for name, values in Surrounded(SOURCE, CLIPS, seed).fetch(sequence[rows], frame[rows]).items():
            np.testing.assert_array_equal(values, whole[name][rows])


def test_in_training_a_keyword_is_a_target_only_in_its_whole_clip():
    examples = Surrounded(SOURCE, CLIPS, (3, 0))
    sequence, frame = all_frames(examples)
    found, lengths = examples.fetch(sequence, frame), np.diff(examples.offsets)
    for clip in np.flatnonzero(LABELS):
        marked = (found["clip"] == clip) & (found["targets"] == LABELS[clip])
        assert found["features"][marked, 0].tolist() == list(range(LENGTHS[clip]))
        assert set(sequence[marked]) == {clip}
    assert not found["targets"][LABELS[found["clip"]] == 0].any()
    assert len(lengths) > len(LENGTHS) and set(LENGTHS[found["clip"][sequence >= len(LENGTHS)]]) == {30, 40}
    assert (lengths[:42][LENGTHS > 10] == LENGTHS[LENGTHS > 10]).all()
    assert not np.array_equal(examples.offsets, Surrounded(SOURCE, CLIPS, (3, 1)).offsets)


def test_in_evaluation_each_short_clip_has_both_sides():
    examples = Surrounded(SOURCE, CLIPS, None)
    assert np.diff(examples.offsets).tolist() == [34, 35, 36, 33, 40, 0, 30] * 6
    sequence, frame = all_frames(examples)
    assert np.array_equal(examples.fetch(sequence, frame)["targets"], LABELS[sequence])
