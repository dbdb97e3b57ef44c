"""Every case's outputs: right, normalized, causal, and the same however the data is cut."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from case_data import WORDS, InMemory, chunks, recordings, schema, sentences
from cases import (
    CASES,
    CAUSAL_CASES,
    TEXT_CASES,
    WHOLE_CASES,
    chunks_of,
    data_of,
    every_case,
    every_mode,
    for_cases,
    is_whole,
    modes_of,
)
from network_rig import assert_close, random_parameters, unpack
from oracle import Oracle

from nnlm.layers.output import Task
from nnlm.layers.softmax import TILE_CLASSES
from nnlm.metrics.evaluate import Evaluator
from nnlm.network.network import Network
from nnlm.runtime.outputs import OutputReader, Outputs
from nnlm.runtime.runtime import Runtime


def read_all(graph, chunk, outputs, losses=True):
    """Each (output, figure), with a row a frame. A log-probability comes before its ln Z."""
    figures = {}
    for name, found in outputs.items():
        task, targets = graph.task(name), chunk.streams[graph.outputs[name].target_key]
        if task is Task.TEXT:
            figures[name, "log_prob"] = found.log_probs(np.arange(targets.size), targets.ravel())
            figures[name, "ln_z"] = found.ln_z
        else:
            figures[name, "outputs" if task is Task.VALUES else "log_probs"] = found.predictions
        if task is Task.TRANSCRIPT and losses:
            figures[name, "loss"], figures[name, "counts"] = found.transcript_losses(targets)
    return figures


def figures(parameters, sequences, mode, lanes=3, frames=4, known=None):
    """Each output's figures, at every frame in the order of `sequences`."""
    sweep = Evaluator(Runtime(parameters, known), InMemory(sequences), mode, lanes, frames).sweep
    data, flat = zip(*((chunk, read_all(sweep.graph, chunk, found)) for chunk, found in sweep), strict=True)
    runs = sorted(unpack(data, flat), key=lambda run: run["sequence"][0])
    return {key: np.concatenate([run[key] for run in runs]) for key in flat[0]}


def expected_figures(parameters, sequences, mode, known=None):
    oracle = Oracle(parameters.graph, parameters.read(), known)
    runs = [InMemory(sequences).streams] if mode == "streamed" else sequences
    with torch.no_grad():
        found = [oracle.run(run, training=False)[0] for run in runs]
    return {key: np.concatenate([each[key].numpy() for each in found]) for key in found[0]}


def outputs(parameters, data, losses=True):
    """[frames, lanes, all figures] for each chunk in turn."""
    network = Network(parameters, *max(chunk.position.shape for chunk in data))
    step = network.program(network.forward, network.carry)
    readers = {name: OutputReader(network, name) for name in parameters.graph.outputs}
    for chunk in data:
        network.load(chunk)
        step()
        outputs = {name: Outputs(reader, chunk.mask.size) for name, reader in readers.items()}
        found = read_all(parameters.graph, chunk, outputs, losses)
        yield np.dstack([rows.reshape(*chunk.mask.shape, -1) for rows in found.values()])


def with_streams(chunk, **streams):
    return replace(chunk, streams=chunk.streams | streams)


@every_case
def test_outputs_match_pytorch(cpu, case):
    parameters, data = random_parameters(cpu, case), data_of(case, (11, 2, 1, 7))
    for mode in modes_of(case):
        assert_close(figures(parameters, data, mode), expected_figures(parameters, data, mode))


@pytest.mark.parametrize("known", [0, 3])
@for_cases({name: CASES[name] for name in ("narx", "narx-with-gaps", "warmup")})
def test_after_the_known_targets_a_model_reads_its_own(cpu, case, known):
    parameters, data = random_parameters(cpu, case), recordings((11, 2, 7))
    expected = expected_figures(parameters, data, "unordered", known)
    assert_close(figures(parameters, data, "unordered", known=known), expected)
    assert not np.allclose(figures(parameters, data, "unordered")["y", "outputs"], expected["y", "outputs"])


@every_case
def test_cuda_evaluates_like_the_cpu(cpu, cuda, case):
    found, expected = (
        figures(random_parameters(device, case, np.float32), data_of(case, (7, 2, 3, 4)), "unordered")
        for device in (cuda, cpu)
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("words", [TILE_CLASSES, 2 * TILE_CLASSES + 1, 5 * TILE_CLASSES + 1])
@pytest.mark.parametrize("name", ["softmax-tied", "nce-ln-z"])
def test_a_vocabulary_of_several_tiles(device, name, words):
    parameters, text = random_parameters(device, CASES[name], np.float32, words), sentences((9, 5), words)
    text[0]["next"][:3] = TILE_CLASSES - 1, TILE_CLASSES % words, words - 1
    expected = expected_figures(parameters, text, "unordered")
    assert_close(figures(parameters, text, "unordered"), expected, 1e-5)


@every_mode
def test_the_report_sums_up_the_frames(cpu, mode):
    case, text = CASES["two-outputs"], sentences()
    parameters, oov = random_parameters(cpu, case), InMemory(text).streams["oov"]
    frames = expected_figures(parameters, text, mode)
    first, second = (
        {
            "tokens": len(oov),
            "oov": oov.sum(),
            "log_prob": frames[name, "log_prob"].sum(),
            "perplexity": math.exp(-frames[name, "log_prob"].mean()),
            "perplexity_without_oov": math.exp(-frames[name, "log_prob"][~oov].mean()),
            "ln_z_mean": frames[name, "ln_z"].mean(),
            "ln_z_std": frames[name, "ln_z"].std(),
        }
        for name in ("output", "output2")
    )
    report = Evaluator(Runtime(parameters), InMemory(text), mode).evaluate().plain()
    assert oov.any() and report.pop("mode") == mode
    assert_close(report, {"sequences": len(text), "output2": second} | first)


@every_case
def test_batch_size_chunk_size_and_order_do_not_matter(cpu, case):
    parameters, data = random_parameters(cpu, case, np.float32), data_of(case, (9, 2, 1, 6))
    for mode in modes_of(case)[1:]:
        assert_close(figures(parameters, data, mode, 1, 1), figures(parameters, data, mode, 1, 7), 1e-5)
    expected, starts = figures(parameters, data, "unordered", 1, 18), InMemory(data).offsets[1:-1]
    assert_close(figures(parameters, data, "unordered", 16, 1), expected, 1e-5)
    backwards = {key: np.concatenate(np.split(values, starts)[::-1]) for key, values in expected.items()}
    assert_close(figures(parameters, data[::-1], "unordered", 2, 5), backwards, 1e-5)


@every_case
def test_what_holes_hold_does_not_matter(cpu, case):
    """`hole_value` is for real numbers only, so words are put in the holes here."""
    parameters = random_parameters(cpu, case, np.float32)
    mode = "unordered" if is_whole(case) else "streamed"
    data, filled = (chunks_of(case, mode=mode, lanes=4, hole_value=value) for value in (0, 3e38))
    for chunk in filled:
        chunk.streams["tokens" if "tokens" in chunk.streams else "symbols"][~chunk.mask] = 1
    assert not data[-1].mask.all()
    pairs = zip(outputs(parameters, filled * 2), outputs(parameters, data * 2), strict=True)
    for chunk, (found, expected) in zip(data * 2, pairs, strict=True):
        assert_close(found[chunk.mask], expected[chunk.mask], 0)


@for_cases(CAUSAL_CASES)
def test_no_output_depends_on_a_later_frame(cpu, case):
    parameters, cuts = random_parameters(cpu, case), range(1, 9)
    [chunk] = chunks(data_of(case, [9]), frames=9, lanes=1)
    changed = [
        with_streams(
            chunk, **{name: np.r_[rows[:cut], rows[: 9 - cut]] for name, rows in chunk.streams.items()}
        )
        for cut in cuts
    ]
    expected, *others = outputs(parameters, [chunk, *changed])
    assert parameters.graph.lookahead == 0
    for cut, found in zip(cuts, others, strict=True):
        assert_close(found[:cut], expected[:cut], 0)
    assert (others[0] != expected).any()


@for_cases(WHOLE_CASES)
def test_outputs_depend_on_frames_up_to_the_lookahead_and_no_later(cpu, case):
    parameters, [chunk] = random_parameters(cpu, case), chunks_of(case, [14], lanes=1)
    features, bumps = chunk.streams["features"], np.eye(14)[:, :, None, None]
    changed = [with_streams(chunk, features=features + bump) for bump in bumps]
    expected, *others = outputs(parameters, [chunk, *changed], losses=False)
    inputs, moved = np.nonzero([(found != expected).any(axis=(1, 2)) for found in others])
    assert (inputs - moved).max() == min(parameters.graph.lookahead, 13)


@for_cases({name: CASES[name] for name in ("narx", "narx-with-gaps", "warmup")})
def test_no_output_depends_on_its_own_target(cpu, case):
    parameters, [chunk] = random_parameters(cpu, case), chunks(recordings([4]), frames=4, lanes=1)
    shifts = np.eye(4)[:, :, None, None]
    changed = [
        with_streams(chunk, **{n: chunk.streams[n] + by for n in ("targets", "levels")}) for by in shifts
    ]
    expected, *others = outputs(parameters, [chunk, *changed])
    for frame, found in enumerate(others):
        assert_close(found[: frame + 1], expected[: frame + 1], 0)
    assert (others[0] != expected).any()


@for_cases(TEXT_CASES)
def test_probabilities_sum_to_one(cpu, case):
    first = chunks()[0]
    data = [with_streams(first, next=np.full_like(first.position, word)) for word in range(WORDS)]
    found = outputs(random_parameters(cpu, case, np.float32), data)
    assert_close(sum(np.exp(each[..., ::2]) for each in found), 1, 1e-5)


@pytest.mark.parametrize("output", ["softmax", "nce, ln_z: 9"])
def test_an_untrained_output_gives_the_unigram_distribution(cpu, output):
    parameters = random_parameters(cpu, ("type: embedding, size: 4", f"init_std: 0, type: {output}"))
    parameters.initialize(0)
    counts, words = np.maximum(schema()["tokens"].counts, 1), InMemory(sentences()).streams["next"]
    expected = {("output", "log_prob"): np.log(counts / counts.sum())[words], ("output", "ln_z"): 0}
    assert_close(figures(parameters, sentences(), "unordered"), expected)
