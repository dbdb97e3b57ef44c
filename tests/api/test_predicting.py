import csv
import io
from pathlib import Path

import h5py
import numpy as np
import pytest
from pytest import approx
from recorded import RATE, record
from runs import ONE_CORE, evaluate, nnlm, train
from series import LENGTHS, NARX, integers, noise, simulate_narx, write_corpus, write_series
from tones import audio

from nnlm import InputError, load

pytestmark = pytest.mark.usefixtures("project")

KEYS = ["z", "with, comma", "é", "a"]


def predict(data, *options):
    nnlm("predict", "run", data, "-o", "out.h5", *ONE_CORE, *options)
    with h5py.File("out.h5") as file:
        return file["output/data"][()]


def simulation(training, known, **changes):
    streams = training | changes
    initial = streams.get("start", [None] * len(LENGTHS))
    sequences = zip(streams["features"], streams["targets"], initial, strict=True)
    return np.concatenate([simulate_narx(training, x, y, known, first) for x, y, first in sequences])


def test_every_format_has_the_same_frames_in_order():
    streams = write_series(NARX, targets=[y + 1e9 for y in noise(1, 2)], keys=KEYS)
    train(epochs=1)
    frames = predict("train.h5")
    assert frames == approx(simulation(streams, 99), rel=0, abs=1e-4)
    with h5py.File("out.h5") as file:
        assert (list(file["keys"].asstr()), tuple(np.diff(file["output/offsets"]))) == (KEYS, LENGTHS)
    places = [[key, str(at)] for key, length in zip(KEYS, LENGTHS, strict=True) for at in range(length)]
    for output, separator in {"out.csv": ",", "out.tsv": "\t", "-": ","}.items():
        printed = nnlm("predict", "run", "train.h5", "-o", output, *ONE_CORE).stdout
        text = printed if output == "-" else Path(output).read_text("utf-8")
        head, *rows = csv.reader(io.StringIO(text), delimiter=separator)
        assert head == ["sequence", "frame", "targets0", "targets1"]
        assert [row[:2] for row in rows] == places
        assert np.array_equal(np.array([row[2:] for row in rows], float), frames)


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_predictions_need_no_targets_and_no_particular_chunk(mode):
    layers = (
        "[{name: h, type: gru, size: 3}, {type: mse}, {name: kind, type: softmax, from: h, target: labels}]"
    )
    features = write_series(layers, labels=integers(2, 0, 2))["features"]
    train(epochs=1, mode=mode)
    expected = predict("train.h5")
    write_corpus("bare.h5", features=[np.empty((0, 2)), *features, np.empty((0, 2))])
    assert predict("bare.h5", "--batch-size", 3, "--chunk-size", 2) == approx(expected, rel=1e-5)
    with h5py.File("out.h5") as file:
        assert tuple(np.diff(file["kind/offsets"])) == (0, *LENGTHS, 0)
        assert np.exp(file["kind/data"]).sum(1) == approx(1)
    head = nnlm("predict", "run", "bare.h5", "-o", "-", *ONE_CORE).stdout.splitlines()[0]
    assert head == "sequence,frame,output.targets0,output.targets1,kind.labels0,kind.labels1"


@pytest.mark.parametrize("kind", ["audio", "kaldi", "table"])
def test_a_streamed_model_starts_each_recording_afresh_but_goes_on_through_a_series(kind):
    for seed, key in enumerate("ab"):
        record(f"{key}.wav", audio(seed=seed)[: RATE // 2])
        rows = np.random.default_rng(seed).normal(size=(48, 2))
        Path(f"{key}.ark").write_text(f"{key} [\n" + "\n".join(f"{x} {y}" for x, y in rows) + " ]\n")
        Path(f"{key}.csv").write_text("x,y,on\n" + "".join(f"{x},{y},{x > 0}\n" for x, y in rows))
    Path("classes").write_text("".join(f"{key} {'0 1 ' * 24}\n" for key in "ab"))
    suffix = {"audio": "wav", "kaldi": "ark", "table": "csv"}[kind]
    targets = ["--targets=on", "--labels"] if kind == "table" else ["--alignments=classes"]
    for keys in "ab", "ba":
        nnlm("prepare", kind, *(f"{key}.{suffix}" for key in keys), *targets, "-o", f"{keys}.h5")
    Path("config.yaml").write_text(
        "model: {layers: [{type: gru, size: 3}, {type: softmax, init_std: 1}]}\n"
        "data: {train: ab.h5, valid: ab.h5, normalize: mean-variance}\noutput: run\n"
    )
    train(mode="streamed", batch_size=1, max_steps=1)
    model = load("run", device="cpu", threads=1)

    def depends_on_the_order(**options):
        (first, _), (_, second) = (model.predict(name, **options) for name in ("ab.h5", "ba.h5"))
        return bool(np.abs(first - second).max() > 1e-4)

    assert depends_on_the_order(mode="streamed") and not depends_on_the_order(mode="unordered")
    assert depends_on_the_order() == (kind == "table")
    mode = "streamed" if kind == "table" else "unordered"
    assert model.evaluate()["loss"] == model.evaluate(mode=mode)["loss"] == approx(model._progress["best"])


@pytest.mark.parametrize(("options", "known"), [((), 2), (("--warmup", 0), 0), (("--warmup", 6), 6)])
def test_a_closed_loop_reads_no_target_after_the_warm_up(options, known):
    streams = write_series(NARX)
    train(epochs=1)
    expected, options = simulation(streams, known), ("--closed-loop", "--chunk-size", 3, *options)
    forecast = predict("train.h5", *options)
    assert forecast == approx(expected, abs=1e-4)
    scored = np.concatenate([np.arange(length) >= known for length in LENGTHS])
    errors = (expected - np.concatenate(streams["targets"]))[scored]
    assert evaluate("run", "train.h5", *options)["rmse"] == approx(np.mean(errors**2) ** 0.5, rel=1e-5)
    spoiled = [np.r_[y[:known], y[known:] + 1e3] for y in streams["targets"]]
    write_corpus("spoiled.h5", **streams | {"targets": spoiled})
    assert np.array_equal(predict("spoiled.h5", *options), forecast)


def test_a_missing_past_target_is_replaced_by_its_prediction():
    streams = write_series(NARX, targets=[np.where(y > 0.5, np.nan, y) for y in noise(1, 2)])
    train(epochs=1)
    assert predict("train.h5") == approx(simulation(streams, 99), abs=1e-4)
    write_corpus("bare.h5", features=streams["features"])
    assert predict("bare.h5") == approx(simulation(streams, 0), abs=1e-4)


@pytest.mark.parametrize("initial", ["start", "[[1, 2], [3, 4]]"])
def test_delay_lines_start_from_initial_states_in_the_units_of_the_user(initial):
    states = noise(3, 2, [2] * 4) if initial == "start" else [np.array([[1.0, 2], [3, 4]])] * 4
    streams = write_series(NARX, start=states)
    train(f"model.initial.targets={initial}", epochs=1)
    assert predict("train.h5") == approx(simulation(streams, 99), abs=1e-4)
    assert predict("train.h5", "--closed-loop", "--warmup", 0) == approx(simulation(streams, 0), abs=1e-4)


def test_python_writes_the_file_that_the_command_does(trained):
    model = load("run", device="cpu", threads=1)
    model.write_predictions("test.txt", "python.csv", probabilities=True)
    printed = nnlm("predict", "run", "test.txt", "-o", "-", "--probabilities", *ONE_CORE).stdout
    assert Path("python.csv").read_text("utf-8") == printed
    _, *rows = csv.reader(io.StringIO(printed))
    arrays = np.concatenate(model.predict("test.txt", probabilities=True))
    assert np.array([row[2:] for row in rows], float) == approx(arrays)
    assert arrays.sum(1) == approx(1, abs=1e-5)


@pytest.mark.parametrize("output", ["run/best.h5", "test.txt"])
def test_python_replaces_neither_the_model_nor_the_data(trained, output):
    before = Path(output).read_bytes()
    with pytest.raises(InputError, match="is also an input"):
        load("run", device="cpu", threads=1).write_predictions("test.txt", output)
    assert Path(output).read_bytes() == before
