"""Chunks that hold one whole sequence a lane, and so differ in length."""

import gc
import tracemalloc

import numpy as np
import pytest
from case_data import InMemory, recordings
from cases import CASES, chunks_of, for_cases
from network_rig import assert_close, make_stepper, random_parameters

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


@for_cases({name: CASES[name] for name in ("bidirectional", "lookahead-branches")})
def test_a_long_utterance_is_recorded_as_briefly_as_a_short_one(cpu, case, monkeypatch):
    step, sizes, compile_calls = make_stepper(random_parameters(cpu, case), chunk_size=64), [], cpu.compile
    monkeypatch.setattr(cpu, "compile", lambda calls: sizes.append(len(calls)) or compile_calls(calls))
    for length in 5, 60:
        step.step(chunks_of(case, [length])[0], 0, 0.1)
    assert len(sizes) == 2 and sizes[0] == sizes[1]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_lengths_met(cpu, monkeypatch):
    monkeypatch.setattr("nnlm.network.network._LENGTHS_KEPT", 4)
    case = CASES["bidirectional"]
    step, held = make_stepper(random_parameters(cpu, case), chunk_size=32), []
    data = [chunks_of(case, [length])[0] for length in range(5, 32)]
    tracemalloc.start()
    try:
        for chunk in data:
            step.step(chunk, 0, 0.1)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    one_length = held[2] - held[1]
    assert held[-1] - held[5] < 2 * one_length
