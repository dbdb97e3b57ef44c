import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from runs import bits, evaluate, metrics, nnlm, report, train
from safetensors import safe_open
from series import (
    ELMAN,
    LENGTHS,
    LINEAR,
    NARX,
    STILL,
    integers,
    moments,
    noise,
    standardized,
    weights,
    write_corpus,
    write_series,
)

from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

PARTS = integers(5, 0, 3)
MASKS = {name: [part == index for part in PARTS] for index, name in enumerate(("train", "valid", "test"))}


def linear_errors(streams, output="output", target="targets", inputs=None):
    w = weights()
    inputs = np.concatenate(streams["features"]) if inputs is None else inputs
    return inputs @ w[f"{output}.weight"] + w[f"{output}.bias"] - np.concatenate(streams[target])


def log_probs(inputs, output="output"):
    logits = inputs @ weights()[f"{output}.weight"].T + weights()[f"{output}.bias"].T
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("kind", ["mean-variance", "min-max"])
def test_normalization_comes_from_training_frames_and_is_exported(kind):
    features = [np.c_[x[:, 0] + 1e9, np.full(len(x), 0.1)] for x in noise(0, 1)]
    write_series(LINEAR, f"{{features: {kind}}}", features=features, **MASKS)
    train(epochs=1)
    seen = np.concatenate(features)[np.concatenate(MASKS["train"]), 0] - 1e9
    shift, scale = (
        (seen.mean(), seen.std()) if kind != "min-max" else (seen.min() + np.ptp(seen) / 2, np.ptp(seen) / 2)
    )
    nnlm("export", "run", "model.safetensors")
    with safe_open("model.safetensors", "numpy") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
    assert metadata["features.shift"] == approx([1e9 + shift, 0.1], abs=1e-6)
    assert metadata["features.scale"] == approx([scale, 1], rel=1e-6)
    assert "targets.shift" not in metadata


def test_a_sequence_without_training_frames_is_left_out_of_normalization():
    mask = [np.arange(length) >= start for length, start in zip(LENGTHS, (0, 3, 99, 8), strict=True)]
    write_series(LINEAR, targets=[[1.0], [2.0], [1000.0], [6.0]], train=mask)
    train(epochs=1)
    assert load_checkpoint(Path("run")).graph.schema["targets"].shift == approx([3])


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_errors_are_in_the_units_of_the_user(loss, scaled):
    targets = [np.where(y > 1, np.nan, y * [50, 0.5] + 1e6) for y in noise(1, 2)]
    streams = write_series(
        f"[{{type: {loss}, error_scale: {'range' if scaled else 'none'}}}]", targets=targets
    )
    train("data.valid=train.h5", **STILL)
    w, (mean, deviation), truth = weights(), moments(targets), np.concatenate(targets)
    outputs = standardized(streams["features"]) @ w["output.weight"] + w["output.bias"]
    errors = np.abs(outputs * deviation + mean - truth)
    span = np.nanmax(truth, 0) - np.nanmin(truth, 0) if scaled else 1
    expected = {
        "targets": np.isfinite(truth).sum(),
        "rmse": np.nanmean(errors**2) ** 0.5,
        "mae": np.nanmean(errors),
        "loss": np.nanmean((errors / span) ** (2 if loss == "mse" else 1)),
    }
    figures = evaluate("run")
    assert {name: figures[name] for name in expected} == approx(expected, rel=1e-5)
    assert metrics()[0]["train_loss"] == approx(expected["loss"], rel=1e-5)
    assert metrics()[0]["valid_rmse"] == approx(expected["rmse"], rel=1e-5)


def test_masks_stand_in_for_validation_and_test_data():
    streams = write_series(LINEAR, "none", **MASKS)
    printed = train(epochs=1).stdout
    errors, figures = linear_errors(streams), evaluate("run")
    rmse = {name: np.mean(errors[np.concatenate(mask)] ** 2) ** 0.5 for name, mask in MASKS.items()}
    assert {name: figures[name]["rmse"] for name in MASKS} == approx(rmse, rel=1e-5)
    assert figures["rmse"] == approx(np.mean(errors**2) ** 0.5, rel=1e-5)
    assert metrics()[0]["valid_rmse"] == approx(rmse["valid"], rel=1e-5)
    assert json.loads(Path("run/test.json").read_text())["rmse"] == approx(rmse["test"], rel=1e-5)
    assert printed.startswith("test RMSE")


@pytest.mark.parametrize("masks", [("train",), ("valid", "test")])
def test_only_training_frames_make_gradient(masks):
    targets = write_series(ELMAN, **{name: MASKS[name] for name in masks})["targets"]
    train()
    hidden = [np.where(mask[:, None], y, np.nan) for y, mask in zip(targets, MASKS["train"], strict=True)]
    write_series(ELMAN, targets=hidden, train=MASKS["train"])
    train("output=hidden")
    assert bits("hidden/last.h5") == bits("run/last.h5")


@pytest.mark.parametrize(("lengths", "width"), [((1,) * 4, 1), (LENGTHS, 1), (LENGTHS, 2)])
def test_a_step_follows_the_weighted_gradient(lengths, width):
    given = [np.abs(each) for each in noise(2, width, lengths)]
    targets = [np.where(y > 1, np.nan, y) for y in noise(1, 2)]
    streams = write_series(LINEAR, "none", weights=given, targets=targets)
    train(**STILL)
    errors, before = linear_errors(streams), weights()["output.weight"]
    factors = np.concatenate([np.broadcast_to(w, (n, 2)) for w, n in zip(given, LENGTHS, strict=True)])
    count = np.isfinite(errors).sum()
    assert evaluate("run", "train.h5")["loss"] == approx(np.nansum(factors * errors**2) / count, rel=1e-5)
    train("output=step", accumulate="epoch", epochs=1, clip="none", optimizer="{type: sgd, learning_rate: 1}")
    gradient = np.concatenate(streams["features"]).T @ np.nan_to_num(2 * factors * errors) / count
    assert before - weights("step")["output.weight"] == approx(gradient, rel=1e-4)


def test_several_inputs_and_outputs():
    layers = """[{type: mse, from: [features, gain]},
        {name: kind, type: softmax, from: features, target: labels, weight: 3, init_std: 1}]"""
    streams = write_series(layers, "none", gain=noise(2, 1, [1] * 4), labels=integers(3, -1, 3))
    train("data.valid=train.h5", **STILL)
    features, labels = np.concatenate(streams["features"]), np.concatenate(streams["labels"])
    errors = linear_errors(streams, inputs=np.c_[features, np.repeat(np.ravel(streams["gain"]), LENGTHS)])
    found, labels = log_probs(features, "kind")[labels >= 0], labels[labels >= 0]
    loss = (np.sum(errors**2) - 3 * found[range(len(labels)), labels].sum()) / (errors.size + len(labels))
    accuracy, figures = 100 * np.mean(found.argmax(1) == labels), evaluate("run")
    assert figures["rmse"] == approx(np.mean(errors**2) ** 0.5, rel=1e-5)
    assert figures["kind"] == approx(
        {"targets": len(labels), "accuracy": accuracy, "error_rate": 100 - accuracy}
    )
    assert (figures["loss"], metrics()[0]["train_loss"]) == approx((loss, loss), rel=1e-5)


def test_labels_are_matched_by_spelling():
    streams = write_series(
        "[{type: softmax}]", targets=[[0], [1], [2], [1]], vocabularies={"targets": [*"abc"]}
    )
    train()
    write_corpus(
        "other.h5", None, {"targets": [*"zcba"]}, features=streams["features"], targets=[[3], [2], [1], [2]]
    )
    assert evaluate("run", "other.h5") | {"data": "train.h5"} == evaluate("run", "train.h5")


def test_a_language_model_reads_other_streams_of_the_words_before():
    tokens, pitch, topic = integers(0, 0, 3), noise(1, 1), noise(2, 2, [1] * 4)
    write_series(
        "[{type: softmax, from: [pitch, topic], init_std: 1}]",
        "none",
        features=None,
        targets=None,
        tokens=tokens,
        pitch=pitch,
        topic=topic,
        vocabularies={"tokens": [*"abc"]},
    )
    train(epochs=1)
    vocabulary, total = load_checkpoint(Path("run")).graph.schema["tokens"].vocabulary, 0
    for words, before, whole in zip(tokens, pitch, topic, strict=True):
        ids = [vocabulary.index(word) for word in (*np.array([*"abc"])[words], "</s>")]
        total += log_probs(np.c_[np.r_[[[0]], before], whole.repeat(len(ids), 0)])[range(len(ids)), ids].sum()
    assert evaluate("run", "train.h5")["log_prob"] == approx(total, rel=1e-5)


def test_only_the_validation_data_of_a_narx_model_has_gaps():
    streams = write_series(NARX)
    write_corpus(
        "gaps.h5", **streams | {"targets": [np.where(y > -3, np.nan, y) for y in streams["targets"]]}
    )
    train("data.valid=gaps.h5", epochs=1)
    assert metrics()[0]["valid_rmse"] == approx(evaluate("run", "gaps.h5")["rmse"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate": 3},
        {"accumulate": "epoch", "optimizer": "rprop"},
        {"mode": "streamed", "reset": "never", "error_clip": 0.1},
        {"gradient": "rtrl"},
        {"gradient": "rtrl", "mode": "streamed", "reset": "never", "accumulate": 2},
    ],
    ids=str,
)
def test_every_kind_of_update_resumes_to_the_same_bits(settings):
    write_series(ELMAN)
    train("output=whole", epochs=3, **settings)
    for steps in (1, 2, "null"):
        train(epochs=3, max_steps=steps, **settings)
    assert bits("run/last.h5") == bits("whole/last.h5")


@pytest.mark.parametrize("gradient", ["bptt", "rtrl"])
def test_a_linear_system_is_identified_from_its_own_outputs(gradient):
    inputs = noise(0, 1, [40] * 2)
    outputs = [np.convolve(x[:, 0], 0.5 * 0.7 ** np.arange(40))[:40] for x in inputs]
    write_series(
        "[{type: mse, from: [input, output@-1], init_std: 0.1}]", "none", features=inputs, targets=outputs
    )
    train(gradient=gradient, epochs=8, optimizer="{type: sgd, learning_rate: 0.1}")
    assert weights()["output.weight"].ravel() == approx([0.5, 0.7], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda p: p.name
)
def test_the_shipped_configs_train(path):
    write_series(LINEAR, **{"targets": integers(1, 0, 3, [1] * 4)} if path.name.startswith("fsdd") else {})
    Path("words.txt").write_text("a b c\n" * 30)
    data = "words.txt" if path.name.startswith(("ptb", "novels", "80k", "billion")) else "train.h5"
    train(
        f"data.train={data}",
        f"data.valid={data}",
        "output=run",
        config=path,
        max_steps=2,
        batch_size=2,
        chunk_size=4,
    )
    assert np.isfinite(metrics()[-1]["train_loss"]) and metrics()[-1]["step"] == 2


def test_info_shows_shapes_loops_and_cost():
    write_series(ELMAN)
    facts = report("info", "config.yaml")
    assert (facts["loops"], facts["multiply_adds_per_frame"], facts["parameters"]) == ([["h"]], 21, 26)
    assert facts["layers"][0]["shapes"] == {"weight": [5, 3], "bias": [3]}
    text = nnlm("info", "config.yaml").stdout
    assert "loop 1: h\n" in text and "features, h@-1" in text and "weight 5x3" in text
