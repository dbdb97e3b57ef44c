"""`init_from` a safetensors file: one that nnlm exported, or one that PyTorch wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from language_rig import CPU, vocabulary
from pytest import approx
from runs import CONFIG, bits, refusal, train, train_arguments
from runs import nnlm as command
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from series import integers, noise, write_corpus, write_series

import nnlm
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

FROM_FILE = ("init_from=m.safetensors", "output=new")
STILL = ("training.optimizer.learning_rate=0", "training.max_steps=1")
CLASSIFIER = "[{name: h, type: linear, size: 3, activation: relu}, {type: softmax}]"
SHAPES = {"h.weight": (2, 3), "h.bias": (3,), "output.weight": (2, 3), "output.bias": (2, 1)}
METADATA = {"features.shift": "[1, -2]", "features.scale": "[4, 0.5]", "targets.vocabulary": '["b", "a"]'}


def streams(run):
    schema = load_checkpoint(Path(run)).graph.schema
    return {name: {k: np.asarray(v).tolist() for k, v in vars(spec).items()} for name, spec in schema.items()}


def keep_metadata(*endings):
    with safe_open("m.safetensors", "numpy") as file:
        metadata = {key: value for key, value in file.metadata().items() if key.endswith(endings)}
    save_file(load_file("m.safetensors"), "m.safetensors", metadata)


@pytest.fixture
def outside():
    """Weights for a classifier of two features."""
    write_series(CLASSIFIER)
    write_corpus("train.h5", None, {"targets": ["a", "b"]}, features=noise(0, 2), targets=integers(0, 0, 2))
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_pytorchs_weights_and_normalization_give_pytorchs_outputs(outside, dtype):
    tensors = {name: torch.tensor(values, dtype=dtype) for name, values in outside.items()}
    safetensors.torch.save_file(tensors, "m.safetensors", METADATA | {"format": "pt", "config": "theirs"})
    assert "warning: init_from" not in train(*FROM_FILE, *STILL).stderr
    w, x = {name: values.double() for name, values in tensors.items()}, noise(7, 2)[0]
    hidden = (torch.tensor((x - [1, -2]) / [4, 0.5]) @ w["h.weight"] + w["h.bias"]).relu()
    expected = (hidden @ w["output.weight"].T + w["output.bias"].T).log_softmax(1)
    model = nnlm.load("new", **CPU)
    assert model.predict({"features": x})[0] == approx(expected.numpy(), abs=1e-5)
    assert model.vocabulary == ["b", "a"]


def test_an_exported_language_model_comes_back():
    train("data.units=chars", "data.reverse=true", "data.test=null", max_steps=2)
    command("export", "run", "m.safetensors")
    Path("config.yaml").write_text(CONFIG[CONFIG.index("data:") :])
    train(*FROM_FILE, *STILL, "data.test=null")
    assert (bits("new"), streams("new")) == (bits("run"), streams("run"))


def test_an_exported_model_takes_new_words_as_its_checkpoint_does(trained):
    command("export", "run", "m.bin", "--format", "safetensors")
    Path("train.txt").write_text("zebra a zebra\nb yak\n")
    found, expected = (
        nnlm.build("config.yaml", [f"init_from={source}", "data.vocabulary.extend=true"], **CPU)
        for source in ("m.bin", "run")
    )
    assert "yak" in found.vocabulary and np.array_equal(found.parameters, expected.parameters)


@pytest.mark.parametrize("normalize", ["min-max", "none"])
def test_an_exported_model_keeps_its_units_and_splicing(normalize):
    inputs = {"features": write_series("[{type: mse, error_scale: range}]", normalize)["features"]}
    train("data.splice={left: 1}", "data.subsample=2", max_steps=2)
    command("export", "run", "m.safetensors")
    write_series("[{type: mse, error_scale: range}]", "mean-variance", features=noise(5, 2))
    train(*FROM_FILE, *STILL)
    found, expected = (np.vstack(nnlm.load(run, **CPU).predict(inputs)) for run in ("new", "run"))
    assert np.array_equal(found, expected)


def test_an_export_that_states_its_splicing_only_in_its_config_keeps_it():
    write_series("[{type: mse}]")
    train("data.splice={left: 1}", "data.subsample=2", max_steps=1)
    command("export", "run", "m.safetensors")
    keep_metadata("config", "shift", "scale")
    train(*FROM_FILE, *STILL)
    assert (bits("new"), streams("new")) == (bits("run"), streams("run"))


def test_an_export_that_states_its_direction_only_in_its_config_keeps_it():
    train("data.reverse=true", max_steps=1)
    command("export", "run", "m.safetensors")
    keep_metadata("config", "vocabulary")
    train(*FROM_FILE, *STILL)
    assert streams("new")["tokens"]["backward"]


def test_weights_without_metadata_take_the_runs_vocabulary_and_resume():
    few = "data.vocabulary.size=5", "data.test=null"
    train(*few, max_steps=1)
    command("export", "run", "m.safetensors")
    keep_metadata()
    assert "does not describe 'tokens'" in train(*FROM_FILE, *few, *STILL).stderr
    assert (vocabulary("new"), bits("new")) == (vocabulary(), bits("run"))
    assert "resuming at step 1" in train(*FROM_FILE, *few, *STILL, max_steps=2).stderr
    Path("config.yaml").write_text(CONFIG[CONFIG.index("data:") :])
    assert "add a 'model' section" in refusal(*train_arguments(*FROM_FILE))


def test_a_frontend_alone_does_not_hide_that_the_normalization_is_missing(outside):
    misnamed = {"features.mean": "[1, -2]", "features.frontend": '{"sample_rate": 16000}'}
    save_file(outside, "m.safetensors", misnamed)
    assert "describe 'features' in full, so data.normalize applies" in train(*FROM_FILE, *STILL).stderr


def test_every_weight_of_the_wrong_shape_is_named(outside):
    wrong = {"h.weight": np.zeros((3, 2)), "output.bias": np.zeros(2)}
    save_file(outside | wrong, "m.safetensors", METADATA)
    message = refusal(*train_arguments(*FROM_FILE))
    assert "'h.weight' has shape (3, 2) there, and (2, 3) here (its transpose)" in message
    assert "'output.bias' has shape (2,) there, and (2, 1) here" in message


def test_a_faulty_file_is_refused(outside):
    def refused(tensors, metadata):
        save_file(outside | tensors, "m.safetensors", METADATA | metadata)
        return refusal("info", "config.yaml", "--set=init_from=m.safetensors")

    assert "'h.bias' holds a NaN" in refused({"h.bias": np.array([0, np.nan, 0])}, {})
    assert "'h.bias' is of type I8" in refused({"h.bias": np.zeros(3, np.int8)}, {})
    for key, value, cause in [
        ("features.scale", "[1, 0]", "'features.scale': 0 should be greater than 0"),
        ("features.scale", "[1]", "2 by 'features.shift', 1 by 'features.scale'"),
        ("features.scale", "null", "give both"),
        ("features.shift", "1, 2", "'features.shift' is not JSON"),
        ("features.frontend", json.dumps({"mel_bin": 80}), "did you mean 'mel_bins'"),
        ("targets.vocabulary", '["a", "a"]', "has 'a' twice"),
    ]:
        assert cause in refused({}, {key: value})
    Path("m.safetensors").write_bytes(Path("m.safetensors").read_bytes()[:-4])
    assert "cannot be read as safetensors" in refusal(*train_arguments(*FROM_FILE))
    assert "does not exist" in refusal(*train_arguments("init_from=gone.safetensors"))
