import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from runs import evaluate, train
from series import ELMAN, NARX, integers, noise, simulate_narx, weights, write_series

import nnlm

pytestmark = pytest.mark.usefixtures("project")

CPU = {"device": "cpu", "threads": 1}
MIXED = """[{name: e, type: embedding, size: 2, from: labels}, {type: dropout, rate: 0.5},
    {name: h, type: lstm, size: 2, from: [dropout1, features, features@-2, gain]}, {type: mse},
    {name: kind, type: softmax, from: h, target: kinds, weight: 2}]"""


def slope(loss, step=1e-6):
    return (loss(step) - loss(-step)) / (2 * step)


@pytest.mark.parametrize("layers", [ELMAN, NARX, MIXED], ids=["elman", "narx", "mixed"])
def test_gradients_match_finite_differences(layers):
    streams = write_series(
        layers,
        targets=[np.where(y > 1, np.nan, 3 * y) for y in noise(1, 2)],
        weights=[np.abs(each) for each in noise(2, 1)],
        gain=noise(3, 1, [1] * 4),
        labels=integers(4, 0, 3),
        kinds=integers(5, -1, 3),
        train=[each > 0 for each in integers(6, 0, 4)],
    )
    model = nnlm.build("config.yaml", dtype="float64", **CPU)
    start, found = model.parameters, model.loss_and_gradient("train.h5")
    assert found.loss == approx(model.evaluate(streams)["train"]["loss"], rel=1e-10)
    assert set(found.inputs) == ({"features", "gain"} if layers == MIXED else {"features"})
    for name, gradient in found.inputs.items():
        change = noise(7, gradient.shape[1], map(len, streams[name]))

        def loss_at_inputs(step, name=name, change=change):
            moved = [x + step * dx for x, dx in zip(streams[name], change, strict=True)]
            return model.loss_and_gradient(streams | {name: moved}).loss

        assert np.sum(gradient * np.concatenate(change)) == approx(slope(loss_at_inputs), rel=1e-5)
    direction = np.random.default_rng(8).normal(size=len(start))

    def loss_at_parameters(step):
        model.parameters = start + step * direction
        return model.loss_and_gradient(streams).loss

    assert found.parameters @ direction == approx(slope(loss_at_parameters), rel=1e-5)


def test_the_flat_vector_follows_the_shapes_and_is_saved(trained):
    model, saved = nnlm.load(trained, **CPU), weights()
    assert model.shapes == {name: value.shape for name, value in saved.items()}
    assert np.array_equal(model.parameters, np.concatenate([saved[name].ravel() for name in model.shapes]))
    assert model.evaluate() == evaluate("run")
    model.parameters = model.parameters / 2
    model.save("half.h5")
    assert all(np.array_equal(value, saved[name] / 2) for name, value in weights("half.h5").items())
    assert evaluate("half.h5") == model.evaluate("valid.txt") != evaluate("run", "valid.txt")


def test_a_built_model_is_where_training_starts():
    train("training.optimizer.learning_rate=0", max_steps=1)
    model = nnlm.build("config.yaml", **CPU)
    assert np.array_equal(model.parameters, nnlm.load("run", **CPU).parameters)
    assert model.evaluate() == evaluate("run")


def test_predicting_from_arrays():
    streams = write_series(NARX)
    train(epochs=1)
    one = {name: sequences[0] for name, sequences in streams.items()}
    (forecast,) = nnlm.load("run", **CPU).predict(one, closed_loop=True)
    assert forecast == approx(simulate_narx(streams, *one.values(), 2), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: setattr(model, "parameters", [1, 2]), "has 26 parameters"),
        (lambda model: model.predict("train.h5", output="outptu"), "did you mean 'output'"),
        (lambda model: model.predict({"features": [1.0, 2.0]}), "give an array"),
        (lambda model: model.predict("train.h5", warmup=1), "`warmup` needs `closed_loop`"),
        (lambda model: model.evaluate(), "no validation data"),
    ],
)
def test_a_mistake_is_an_input_error(call, message):
    write_series(ELMAN)
    with pytest.raises(nnlm.InputError, match=message):
        call(nnlm.build("config.yaml", **CPU))


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[2] / "docs/reference/python.md").read_text("utf-8")
    Path("arx.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["lm"].evaluate() == evaluate("run")
    assert names["total"] == approx(names["totals"][0], rel=1e-5)
    assert [sample.split()[0] for sample in names["samples"]] == ["a"] * 3
    assert names["model"].parameters == approx([0.5, 0.7], abs=1e-4)
    assert names["forecast"][:, 0] == approx(names["y"], abs=1e-3)
    assert names["figures"]["rmse"] < 1e-3


def test_no_output_replaces_a_models_file_from_another_folder_or_an_open_file(trained, monkeypatch):
    shutil.copy("run/best.h5", "model.bin")
    model = nnlm.load("model.bin", device="cpu", threads=1)
    with (
        Path(shutil.copy("test.txt", "text")).open() as lines,
        pytest.raises(nnlm.InputError, match="also an input"),
    ):
        nnlm.prepare_text(lines=lines, output="text")
    monkeypatch.chdir("run")
    with pytest.raises(nnlm.InputError, match="also an input"):
        model.export("../model.bin", format="word2vec")


def test_samples_in_place_of_paths_are_sent_to_the_detector(trained):
    with pytest.raises(nnlm.InputError, match=r"nnlm\.Detector"):
        nnlm.load("run", device="cpu", threads=1).detect(np.zeros(9), sample_rate=16000)
