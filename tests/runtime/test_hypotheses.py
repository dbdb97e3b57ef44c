"""Hypotheses in the prefix tree: right for every causal case, shared, and freed."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from case_data import WORDS
from cases import CASES, CAUSAL_CASES, TEXT_CASES, data_of, for_cases
from network_rig import assert_close, random_parameters
from oracle import Oracle

from nnlm.lm.network import NetworkModel
from nnlm.runtime import stepping, tree
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import step, step_many
from nnlm.runtime.tree import ROOT, Chains, Prefix


@pytest.fixture(autouse=True)
def _small_tree(monkeypatch):
    """So that nodes are used again, and the tree grows, within a few steps."""
    monkeypatch.setattr(tree, "_FIRST_CAPACITY", 4)


def related_sentences(count, seed=0, endings=(0, 1, 3, 9)):
    """Each goes on from part of an earlier one, as in an n-best list, and ends with word 0."""
    random, sentences = np.random.default_rng(seed), [[]]
    for _ in range(count):
        earlier = sentences[random.integers(len(sentences))]
        ending = random.integers(1, WORDS, random.choice(endings)).tolist()
        sentences.append(earlier[: random.integers(len(earlier) // 2, len(earlier) + 1)] + ending)
    return [[*words, 0] for words in sentences]


def score(runtime, sentences, normalized=True, lanes=5):
    symbols, schema = ["</s>", "<unk>", *map(str, range(2, WORDS))], runtime.graph.schema
    with mock.patch.dict(schema, tokens=replace(schema["tokens"], vocabulary=symbols)):
        model = NetworkModel(runtime, "the model", normalized, streamed=False, lanes=lanes)
    words = [[symbols[each] for each in sentence[:-1]] for sentence in sentences]
    scored = model.score_sentences([model.start()] * len(words), words)
    return np.split(scored.log_probs, scored.bounds[1:-1])


def step_through(runtime, sentences, normalized):
    """A beam that holds only its last states, one for each distinct prefix."""
    states, found = {(): None}, {}
    for length in range(max(map(len, sentences))):
        prefixes = sorted({(0, *words[:length]) for words in sentences if len(words) > length})
        symbols, before = [each[-1] for each in prefixes], [states[each[:-1]] for each in prefixes]
        rows, after = step_many(runtime, symbols, before, None, normalized)
        wanted = np.random.default_rng(length).integers(WORDS, size=(len(prefixes), 3))
        chosen, _ = step_many(runtime, symbols, before, wanted, normalized)
        assert_close(chosen, np.take_along_axis(rows, wanted, 1), 1e-4)
        states = dict(zip(prefixes, after, strict=True))
        found |= dict(zip(prefixes, rows, strict=True))
    return [[found[0, *words[:at]][word] for at, word in enumerate(words)] for words in sentences]


@for_cases(TEXT_CASES)
def test_stepping_many_equals_scoring_and_pytorch(device, case):
    parameters, sentences = random_parameters(device, case, np.float32), related_sentences(8)
    runtime, oracle = Runtime(parameters), Oracle(parameters.graph, parameters.read())
    with torch.no_grad():
        texts = [{"tokens": np.array([0, *words[:-1]]), "next": np.array(words)} for words in sentences]
        figures = [oracle.run(text, training=False)[0] for text in texts]
    exact, ln_z = (np.concatenate([each["output", key] for each in figures]) for key in ("log_prob", "ln_z"))
    parameters.ln_z = 0.7, 0.1  # as if validation had found that
    for normalized in {True, not runtime.graph.outputs["output"].self_normalizing}:
        expected = exact if normalized else exact + ln_z - 0.7
        assert_close(np.concatenate(score(runtime, sentences, normalized)), expected, 1e-4)
        assert_close(np.concatenate(step_through(runtime, sentences, normalized)), expected, 1e-4)


@pytest.mark.slow
@for_cases(CAUSAL_CASES)
def test_chains_that_fork_anywhere_give_what_their_sequences_would(cpu, case):
    """Each round, random held nodes gain a few frames of random data, and most others are let go."""
    parameters, random = random_parameters(cpu, case), np.random.default_rng(0)
    runtime, [data] = Runtime(parameters), data_of(case, [30])
    beam = [(None, [])]  # each hypothesis's node, and the rows of `data` that it has read
    for _ in range(6):
        chosen = [beam[index] for index in random.integers(len(beam), size=5)]
        lengths, rows = random.integers(1, 4, size=5), random.integers(30, size=(3, 5))
        parents = np.int32([ROOT if node is None else node.node for node, _ in chosen])
        starts = np.array([len(read) for _, read in chosen])
        streams = {name: values[rows] for name, values in data.items()}
        nodes, places, outputs = runtime.extend(Chains(parents, starts, lengths, streams), 3)
        beam = [
            (Prefix(runtime.tree, int(nodes[length - 1, lane])), [*read, *rows[:length, lane]])
            for lane, ((_, read), length) in enumerate(zip(chosen, lengths, strict=True))
        ]
    oracle = Oracle(parameters.graph, parameters.read())
    for lane, (_, read) in enumerate(beam):
        with torch.no_grad():
            figures, _ = oracle.run({name: values[read] for name, values in data.items()}, training=False)
        last = places[lengths[lane] - 1, lane]
        for (name, key), expected in figures.items():
            row = outputs[name].predictions[last]
            if key != "ln_z":
                assert_close(row[data["next"][read[-1]]] if key == "log_prob" else row, expected[-1].numpy())


@pytest.mark.parametrize("lanes", [1, 7, 256])
def test_scoring_computes_each_distinct_prefix_once(cpu, lanes, monkeypatch):
    runtime, sentences = Runtime(random_parameters(cpu, CASES["blocks"])), related_sentences(150)
    frames, extend = [], runtime.extend

    def counting(chains, *others, **options):
        frames.append(chains.lengths.sum())
        return extend(chains, *others, **options)

    monkeypatch.setattr(runtime, "extend", counting)
    together = score(runtime, sentences, lanes=lanes)
    assert sum(frames) == len({tuple(words[:at]) for words in sentences for at in range(len(words))})
    for words, found in zip(sentences[::10], together[::10], strict=True):
        assert_close(found, score(runtime, [words])[0])


def test_an_endless_search_needs_no_more_nodes_and_spares_those_held(cpu):
    runtime, random = Runtime(random_parameters(cpu, CASES["memory-strided"])), np.random.default_rng(0)
    _, kept = step(runtime, {"tokens": range(20)}, stepping.State(), "output")
    expected, beam = step_many(runtime, [5] * 8, [kept] * 8, None, True)
    for _ in range(300):
        survivors = [beam[index] for index in random.integers(8, size=8)]
        _, beam = step_many(runtime, random.integers(WORDS, size=8), survivors, [[0]] * 8, True)
    history = 6
    assert runtime.tree.capacity <= 2 * (8 * history + history + 2 * 8)  # of 2,400 made
    assert_close(step_many(runtime, [5] * 8, [kept] * 8, None, True)[0], expected, 0)
    del beam, survivors, kept
    assert not runtime.tree.held


def test_a_hypothesis_holds_one_frame_however_long_its_history(cpu):
    case = "type: embedding, size: 4", "type: memory, order: 50, stride: 4", "type: softmax"
    runtime = Runtime(random_parameters(cpu, case, np.float32))
    _, opening = step(runtime, {"tokens": [1] * 300}, stepping.State(), "output")
    _, forks = step_many(runtime, [2] * 5000, [opening] * 5000, [[0]] * 5000, True)
    stored = sum(store.nbytes for store in runtime.tree.stores.values())
    assert 4 * 4 <= stored / len(forks) <= 2.2 * 4 * 4


def test_unnormalized_scores_read_only_the_wanted_rows_of_the_table(cpu):
    parameters = random_parameters(cpu, CASES["nce-ln-z"])
    runtime, weights = Runtime(parameters), parameters.read()
    parameters.ln_z = 0.5, 0.1
    expected, _ = step_many(runtime, [0, 4], [None, None], [[3], [7]], False)
    weights["output.weight"][np.setdiff1d(range(WORDS), [3, 7])] = np.nan
    parameters.write(weights)
    parameters.ln_z = 0.5, 0.1
    assert_close(step_many(runtime, [0, 4], [None, None], [[3], [7]], False)[0], expected, 0)
    assert np.isnan(step_many(runtime, [0, 4], [None, None], [[3], [7]], True)[0]).all()
