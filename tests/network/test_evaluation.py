"""Every case's log-probabilities: right, normalized, causal, and the same however the data is cut."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import CASES, WORDS, InMemory, chunks, every_case, every_mode, model, schema, sentences
from network_rig import assert_close, random_parameters, unpack
from oracle import Oracle

from nnlm.inference.evaluate import Evaluator
from nnlm.layers.buffers import Purpose
from nnlm.layers.classes import _TILE_CLASSES
from nnlm.network.network import Network


def figures(parameters, sequences, mode, lanes=3, frames=4):
    """Each output's figures, at every frame in the order of `sequences`."""
    data, found = zip(*Evaluator(parameters, mode, lanes, frames).chunks(InMemory(sequences)), strict=True)
    flat = [{(name, key): rows for name in each for key, rows in each[name].items()} for each in found]
    runs = sorted(unpack(data, flat), key=lambda run: run["sequence"][0])
    return {key: np.concatenate([run[key] for run in runs]) for key in flat[0]}


def expected_figures(parameters, case, sequences, mode):
    oracle = Oracle(model(*case), parameters.graph, parameters.read())
    runs = [InMemory(sequences).streams] if mode == "streamed" else sequences
    expected = {}
    for name in parameters.graph.outputs:
        with torch.no_grad():
            found = [oracle.run(run, name, training=False) for run in runs]
        expected |= {(name, key): np.concatenate([each[key].numpy() for each in found]) for key in found[0]}
    return expected


def log_probs(parameters, data):
    """[outputs, frames, lanes] for each chunk in turn."""
    frames, lanes = data[0].position.shape
    network = Network(parameters, frames, lanes, Purpose.EVALUATE)
    step, outputs = parameters.ops.record(network.forward, network.carry), parameters.graph.outputs.items()
    for chunk in data:
        network.load(chunk)
        step()
        found = [layer.measure(network.wirings[name], network.span)["log_prob"] for name, layer in outputs]
        yield np.reshape(found, (-1, frames, lanes))


def with_streams(chunk, **streams):
    return replace(chunk, streams=chunk.streams | streams)


@every_mode
@every_case
def test_log_probabilities_and_ln_z_match_pytorch(cpu, case, mode):
    parameters = random_parameters(cpu, case)
    assert_close(
        figures(parameters, sentences(), mode), expected_figures(parameters, case, sentences(), mode)
    )


@every_case
def test_cuda_evaluates_like_the_cpu(cpu, cuda, case):
    found, expected = (
        figures(random_parameters(device, case, np.float32), sentences(), "unordered")
        for device in (cuda, cpu)
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("words", [_TILE_CLASSES, 2 * _TILE_CLASSES + 1])
@pytest.mark.parametrize("name", ["softmax-tied", "nce-ln-z"])
def test_a_vocabulary_of_several_tiles(device, name, words):
    parameters, text = random_parameters(device, CASES[name], np.float32, words), sentences((9, 5), words)
    text[0]["next"][:3] = _TILE_CLASSES - 1, _TILE_CLASSES % words, words - 1
    expected = expected_figures(parameters, CASES[name], text, "unordered")
    assert_close(figures(parameters, text, "unordered"), expected, 1e-5)


@every_mode
def test_the_report_sums_up_the_frames(cpu, mode):
    case, text = CASES["two-outputs"], sentences()
    parameters, oov = random_parameters(cpu, case), InMemory(text).streams["oov"]
    frames = expected_figures(parameters, case, text, mode)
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
    report = Evaluator(parameters, mode).evaluate(InMemory(text))
    assert oov.any() and report.pop("mode") == mode
    assert_close(report, {"sequences": len(text), "output2": second} | first)


@every_mode
@every_case
def test_batch_and_chunk_size_do_not_matter(cpu, case, mode):
    parameters = random_parameters(cpu, case, np.float32)
    expected = figures(parameters, sentences(), mode, 1, 64)
    for lanes, frames in (1, 1), (2, 5), (16, 3):
        assert_close(figures(parameters, sentences(), mode, lanes, frames), expected, 1e-5)


@every_case
def test_sentence_order_does_not_matter(cpu, case):
    parameters, text = random_parameters(cpu, case, np.float32), sentences()
    starts = InMemory(text).offsets[1:-1]
    expected = {
        key: np.concatenate(np.split(values, starts)[::-1])
        for key, values in figures(parameters, text, "unordered").items()
    }
    assert_close(figures(parameters, text[::-1], "unordered"), expected, 1e-5)


@every_mode
@every_case
def test_what_holes_hold_does_not_matter(cpu, case, mode):
    """`hole_value` is for real numbers only, so words are put in the holes here."""
    parameters, data = random_parameters(cpu, case, np.float32), chunks(mode, lanes=4) * 2
    filled = [with_streams(chunk, tokens=np.where(chunk.mask, chunk.streams["tokens"], 7)) for chunk in data]
    assert not data[-1].mask.all()
    for chunk, found, expected in zip(
        data, log_probs(parameters, filled), log_probs(parameters, data), strict=True
    ):
        assert_close(found[:, chunk.mask], expected[:, chunk.mask], 0)


@every_case
def test_no_output_depends_on_a_later_frame(cpu, case):
    parameters = random_parameters(cpu, case)
    [chunk] = chunks(sequences=sentences([12]), frames=12, lanes=1)
    tokens, cuts = chunk.streams["tokens"], range(1, 12)
    changed = [np.concatenate([tokens[:cut], (tokens[cut:] + 1) % WORDS]) for cut in cuts]
    expected, *others = log_probs(parameters, [with_streams(chunk, tokens=t) for t in (tokens, *changed)])
    assert parameters.graph.lookahead == 0
    for cut, found in zip(cuts, others, strict=True):
        assert_close(found[:, :cut], expected[:, :cut], 0)
    assert (others[0] != expected).any()


@every_case
def test_probabilities_sum_to_one(cpu, case):
    first = chunks()[0]
    data = [with_streams(first, next=np.full_like(first.position, word)) for word in range(WORDS)]
    assert_close(sum(map(np.exp, log_probs(random_parameters(cpu, case, np.float32), data))), 1, 1e-5)


@pytest.mark.parametrize("output", ["softmax", "nce, ln_z: 9"])
def test_an_untrained_output_gives_the_unigram_distribution(cpu, output):
    parameters = random_parameters(cpu, ("type: embedding, size: 4", f"init_std: 0, type: {output}"))
    parameters.initialize(0)
    counts, words = np.maximum(schema()["tokens"].counts, 1), InMemory(sentences()).streams["next"]
    expected = {("output", "log_prob"): np.log(counts / counts.sum())[words], ("output", "ln_z"): 0}
    assert_close(figures(parameters, sentences(), "unordered"), expected)
