import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from language_rig import CPU, Reference
from pytest import approx
from series import ELMAN, NARX, integers, noise, write_series

import nnlm

pytestmark = pytest.mark.usefixtures("project")

FRAMES = 150  # more than a step runs at once
AHEAD = "{type: dfsmn, size: 4, projection: 3, order: 2, lookahead: 2}"
STRIDED = "{type: memory, order: 1, lookahead: 2, stride: 2}"
SPLICED = ["data.splice={left: 2, right: 3}", "data.subsample=3"]
MODELS = {
    "cells": ("[{type: lstm, size: 3}, {type: gru, size: 2}, {type: mse}]", []),
    "initial": (ELMAN, ["model.initial={h: 0.5}"]),
    "narx": (NARX, []),
    "ahead": (f"[{AHEAD}, {{type: gru, size: 3}}, {STRIDED}, {{type: mse}}]", []),
    "spliced": (f"[{AHEAD}, {AHEAD}, {{type: softmax, target: labels}}]", SPLICED),
    "subsampled": ("[{type: rnn, size: 3}, {type: ctc, target: labels}]", ["data.subsample=4"]),
}


def build(layers, settings=()):
    write_series(layers, labels=integers(2, 0, 3, [1] * 4))
    model = nnlm.build("config.yaml", settings, **CPU)
    model.parameters = np.random.default_rng(0).normal(0, 0.4, len(model.parameters))
    return model


def in_pieces(model, streams, cuts):
    state, outputs = None, []
    for start, stop in pairwise([0, *cuts, None]):
        piece = {name: values[start:stop] for name, values in streams.items()}
        output, state = model.step(piece, state, final=stop is None)
        outputs.append(output)
    return np.concatenate(outputs)


@pytest.mark.parametrize("name", MODELS)
def test_any_split_of_a_sequence_gives_the_predictions(name):
    model, random = build(*MODELS[name]), np.random.default_rng(1)
    for length in 1, 2, 7, FRAMES:
        streams = {
            stream: random.normal(size=(length, 2))
            for stream in ["features", "targets"][: 1 + (name == "narx")]
        }
        (expected,) = model.predict(streams)
        for cuts in [], range(length + 1), np.sort(random.integers(length + 1, size=5)):
            assert in_pieces(model, streams, cuts) == approx(expected, abs=1e-4)


def test_without_past_targets_the_loop_is_closed():
    model, (x,) = build(NARX), noise(0, 2, [9])
    (expected,) = model.predict({"features": x}, closed_loop=True, warmup=0)
    assert in_pieces(model, {"features": x}, [4]) == approx(expected, abs=1e-4)


def test_an_endless_stream_has_a_constant_state_and_delay():
    model, (x,), state, sizes = build(*MODELS["spliced"]), noise(0, 2, [30]), None, set()
    for _ in range(4):
        _, state = model.step(x, state)
        sizes.add(sum(each.size for each in (*state.history.values(), *state.pending.values())))
    assert len(sizes) == 1
    assert len(model.step([], state, final=True)[0]) == 5  # two layers' lookahead, and the splice


def test_a_state_can_be_branched(trained):
    model, reference = nnlm.load("run", **CPU), Reference()
    opening, state = model.step(["</s>", "a"])
    for ending in ["b", "c"], ["zebra"], ["b", "c"]:
        expected = reference.logits(["a", *ending]) - reference.ln_z(["a", *ending])[:, None]
        for given in ending, reference.ids(ending):
            assert np.vstack([opening, model.step(given, state)[0]]) == approx(expected, abs=1e-5)


def test_many_states_step_at_once_and_mix_with_those_of_step(trained):
    model, reference = nnlm.load("run", **CPU), Reference()
    _, opening = model.step(["</s>", "a"])
    found, states = model.step_many(["b", "</s>", "zebra"], [opening, None, opening])
    for row, words in zip(found, [["a", "b"], [], ["a", "zebra"]], strict=True):
        assert row == approx(reference.logits(words)[-1] - reference.ln_z(words)[-1], abs=1e-5)
    logits = reference.logits(["a", "b", "c"])[-1]
    chosen, _ = model.step_many(reference.ids(["c"]), states[:1], targets=[[3, 0]], normalized=False)
    assert chosen == approx(logits[None, [3, 0]] - model.evaluate()["ln_z_mean"], abs=1e-5)
    assert model.step(["c"], states[0])[0][0] == approx(
        logits - reference.ln_z(["a", "b", "c"])[-1], abs=1e-5
    )
    assert model.step_many([], [])[0].shape == (0, len(model.vocabulary))


@pytest.mark.parametrize("words", [["</s>"], ["</s>", "a", "b", "c", "d", "a"]])
def test_a_state_can_be_copied_pickled_or_given_to_another_model(trained, words):
    model, other = nnlm.load("run", **CPU), nnlm.load("run", **CPU)
    _, state = model.step(words)
    expected, _ = model.step(["b", "c"], state)
    for twin in state, copy.copy(state), copy.deepcopy(state), pickle.loads(pickle.dumps(state)):
        for each in model, other:
            assert each.step(["b", "c"], twin)[0] == approx(expected, abs=1e-6)
            assert each.step_many(["b"], [twin])[0] == approx(expected[:1], abs=1e-6)
    with pytest.raises(nnlm.InputError, match="other layers"):
        nnlm.build("config.yaml", ["model.layers.1.order=2"], **CPU).step(["b"], state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], [None]), "list of 2 states"),
        ((["a"], None), "list of 1 states"),
        ((["a"], ["b"]), "not str"),
        (([99], [None]), "ids below"),
        ((["a"], [None], [1]), "targets are ids"),
        ((["a"], [None], [[-1]]), "targets are ids"),
        ((["a"], [None], [[99]]), "targets are ids"),
        ((["a"], [None], [["b"]]), "targets are ids"),
        ((["a", "b"], [None, None], [[1], [1, 2]]), "rows of one length"),
    ],
)
def test_wrong_hypotheses_are_refused(arguments, message):
    with pytest.raises(nnlm.InputError, match=message):
        nnlm.build("config.yaml", **CPU).step_many(*arguments)


def test_only_a_language_model_steps_many_and_only_nce_unnormalized():
    softmax = nnlm.build("config.yaml", ["model.layers.2={type: softmax}"], **CPU)
    with pytest.raises(nnlm.InputError, match="only an NCE model"):
        softmax.step_many(["a"], [None], normalized=False)
    with pytest.raises(nnlm.InputError, match="needs a language model"):
        build(ELMAN).step_many([0], [None])


@pytest.mark.parametrize("given", ["a b", [99], [-1], [0.5], [["a"]], {"token": ["a"]}])
def test_wrong_symbols_are_refused(trained, given):
    with pytest.raises(nnlm.InputError, match="tokens"):
        nnlm.load("run", **CPU).step(given)


@pytest.mark.parametrize("given", [np.ones((2, 3)), [[1, np.nan]], ["a", "b"], {"targets": np.ones((1, 2))}])
def test_wrong_features_are_refused(given):
    with pytest.raises(nnlm.InputError, match="features"):
        build(NARX).step(given)


def test_a_bidirectional_model_cannot_step():
    with pytest.raises(nnlm.InputError, match="use predict"):
        build("[{type: gru, size: 2, bidirectional: true}, {type: mse}]").step(np.ones((3, 2)))
