"""Batches of whole sequences that are limited by their frames, and so differ in their lanes."""

from dataclasses import replace

import numpy as np
import pytest
from case_data import InMemory, recordings
from cases import CASES, data_of, for_cases
from network_rig import assert_close, random_parameters

from nnlm.backend.device import unrolled
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.chunker import Chunker
from nnlm.data.batching.lanes import most_rows
from nnlm.training.step import TrainingStep

LENGTHS = (14, 2, 0, 1, 7, 35, 3, 9, 2, 6, 0, 13, 67, 5, 1, 2, 4)
SGD = {"chunk_size": None, "optimizer": "sgd"}


def limited(data, lanes=5, limit=28, seed=None, own=None):
    return Chunker(
        InMemory(data), lanes=lanes, frames=None, mode="unordered", seed=seed, limit=limit, own=own
    )


def test_a_batch_takes_as_many_as_fit():
    epoch = list(limited(recordings(LENGTHS)).epoch(0))
    lengths = [[1, 1, 2], [2, 2, 3, 4, 5], [6, 7, 9], [13, 14], [35], [67]]
    assert [chunk.advance.tolist() for chunk in epoch] == lengths
    assert [chunk.position.shape for chunk in epoch] == [(2, 3), (5, 5), (9, 3), (14, 2), (36, 1), (68, 1)]


def test_each_sequence_comes_once_and_an_epoch_resumes_anywhere(monkeypatch):
    monkeypatch.setattr("nnlm.data.batching.lanes.BLOCK_FRAMES", 16)  # so that there are several windows
    monkeypatch.setattr("nnlm.data.batching.lanes.WINDOW_BLOCKS", 2)
    data = recordings(LENGTHS)
    chunker = limited(data, seed=1)
    epoch = list(chunker.epoch(2))
    for chunk in epoch:
        for lane, sequence in enumerate(chunk.sequence[0]):
            assert_close(chunk.streams["features"][chunk.mask[:, lane], lane], data[sequence]["features"], 0)
    order = [chunk.sequence[0].tolist() for chunk in epoch]
    assert sorted(np.concatenate(order)) == list(np.flatnonzero(LENGTHS))
    assert chunker.count(2) == len(order)
    for start in range(len(order) + 1):
        assert [chunk.sequence[0].tolist() for chunk in chunker.epoch(2, start)] == order[start:]


@pytest.mark.parametrize("ranks", [2, 3, 7])
@pytest.mark.parametrize("limit", [20, 75, 200])
def test_ranks_share_each_batch_and_their_parts_fit_their_buffers(ranks, limit):
    data = recordings(np.random.default_rng(0).integers(1, 40, 200))
    shares = [range(7 * rank // ranks, 7 * (rank + 1) // ranks) for rank in range(ranks)]
    chunkers = [limited(data, 7, limit, own=own) for own in (None, *shares)]
    for whole, *parts in zip(*(chunker.epoch(0) for chunker in chunkers), strict=True):
        taken = []
        for own, part in zip(shares, parts, strict=True):
            assert 0 < part.position.size <= most_rows(chunkers[0].frames, 7, limit, len(own))
            assert part.place == (len(taken), len(whole.advance))
            taken += list(part.sequence[0, part.advance > 0])
        assert taken == list(whole.sequence[0])


def check_against_networks_made_for_each_batch(device, case):
    chunker = limited(data_of(case), lanes=4, limit=20, seed=0)
    found, expected = random_parameters(device, case), random_parameters(device, case)
    step = TrainingStep(found, TrainingSettings(batch_size=4, batch_frames=20, **SGD), chunker.frames)
    for number, chunk in enumerate(chunker.epoch(0)):
        frames, lanes = chunk.position.shape
        step.step(chunk, number, 0.1)
        fitted = TrainingStep(expected, TrainingSettings(batch_size=lanes, **SGD), frames)
        fitted.step(replace(chunk, place=None), number, 0.1)
        assert_close(found.read(), expected.read())


@pytest.mark.slow
@for_cases(CASES)
def test_a_step_is_that_of_a_network_made_for_its_batch(cpu, case):
    check_against_networks_made_for_each_batch(cpu, case)


def test_the_same_holds_on_a_gpu(cuda):
    check_against_networks_made_for_each_batch(cuda, CASES["bidirectional"])


def test_buffers_and_work_follow_the_limit(cpu):
    case = CASES["bidirectional"]
    chunker = limited(data_of(case), lanes=1000, limit=20)
    settings = TrainingSettings(batch_size=1000, batch_frames=20, **SGD)
    step = TrainingStep(random_parameters(cpu, case), settings, chunker.frames)
    assert {len(value.data) for value in step.network.space.values.values() if not value.history} == {20}
    for chunk in chunker.epoch(0):
        calls = list(unrolled(step.engine.calls(chunk)))
        assert {len(call.arguments[0]) for call in calls if call.kernel == "reverse"} == {chunk.position.size}
