"""The files for openWakeWord, in the package with which Home Assistant runs them."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pyopen_wakeword
import pytest
import soundfile
import tflite
from manual import GUIDES, example
from pyopen_wakeword import OpenWakeWord
from runs import nnlm, refusal, snapshot, train

from nnlm import Detector, build, load
from nnlm.data.speech.frontend import Frontend
from nnlm.export import openwakeword
from nnlm.layers.glue import Add

pytestmark = pytest.mark.usefixtures("project")

RATE, STEP = 16000, 0.08
LABELS = ["<none>", "low", "high"]
ENCODED = Frontend(encoder="openwakeword").model_dump_json()
DFSMN = "{type: dfsmn, size: 8, projection: 4, order: 3}"
EXPORT = "export", "model.h5", "word.tflite", "--label", "low"


def random_model(layers, framing="", frontend=ENCODED, output="softmax", bias=(9, 0, 0)):
    """Also as model.h5. It is unlikely to fire, even on features as unlike its own as those of silence."""
    with h5py.File("words.h5", "w") as file:
        file["features/data"] = np.random.default_rng(0).normal(5, 20, (40, 96)).astype(np.float32)
        file["features/offsets"] = [0, 40]
        file["features"].attrs["frontend"] = frontend
        labels = [1] if output == "maxpool" else np.arange(40) % 3
        file["targets/data"], file["targets/offsets"] = labels, [0, len(labels)]
        file["targets/vocabulary"] = LABELS
    Path("words.yaml").write_text(
        f"model: {{layers: [{layers}, {{type: {output}, name: out}}]}}\n"
        f"data: {{train: words.h5, normalize: mean-variance, {framing}}}\n"
    )
    model = build("words.yaml", device="cpu", threads=1)
    values = np.random.default_rng(0).normal(0, 0.4, len(model.parameters))
    values[-3:] = bias
    model.parameters = values
    model.save("model.h5")
    return model


def run_file(path, features):
    runner = OpenWakeWord.from_model(path)
    return np.array([p for frame in features for p in runner.process_streaming(frame[None, None, None])])


def random_features(frames=100):
    return np.random.default_rng(1).normal(5, 20, (frames, 96)).astype(np.float32)


def logit(probability):
    return np.log(probability / (1 - probability))


EVERYTHING = """
{type: specaugment}, {type: linear, size: 6, activation: gelu, name: a}, {type: dropout},
{type: fsmn, size: 6, order: 2, stride: 3, filter: scalar, activation: tanh}, {type: layernorm, name: b},
{type: linear, size: 6, activation: sigmoid, bias: false, from: [a@-2, b], name: c},
{type: multiply, from: [a, c]}, {type: rmsnorm},
{type: dfsmn, size: 8, projection: 6, order: 1, lookahead: 1, stride: 2},
{type: dfsmn, size: 8, projection: 6, order: 2}
"""


@pytest.mark.parametrize(
    ("layers", "framing", "output", "window", "ahead"),
    [
        ("{type: linear, size: 4}", "", "softmax", 1, 0),
        (EVERYTHING, "splice: {left: 2, right: 1}", "maxpool", 16, 3),
        ("{type: linear, size: 4, name: a}, {type: linear, size: 4, from: a@-79}", "", "softmax", 80, 0),
    ],
    ids=["one frame", "every layer", "the longest"],
)
def test_the_file_gives_nnlms_probability_at_every_frame(layers, framing, output, window, ahead):
    model, features = random_model(layers, framing, output=output), random_features()
    report = model.export("word.tflite", label="low")
    assert (report.format, report.window, report.delay) == (
        "openwakeword",
        window,
        pytest.approx(ahead * STEP),
    )
    (log_probs,) = model.predict({"features": features})
    expected = log_probs[window - 1 - ahead : len(features) - ahead, 1]
    assert expected.std() > 0.01
    np.testing.assert_allclose(np.log(run_file("word.tflite", features)), expected, atol=1e-4)

    # Old runtimes know operators only by the schema's first field, and only in their first versions.
    file = tflite.Model.GetRootAs(Path("word.tflite").read_bytes())
    for code in map(file.OperatorCodes, range(file.OperatorCodesLength())):
        assert code.DeprecatedBuiltinCode() == code.BuiltinCode() <= tflite.BuiltinOperator.POW
        assert code.Version() == 1 + (code.BuiltinCode() == tflite.BuiltinOperator.DEPTHWISE_CONV_2D)


@pytest.mark.parametrize("seed", range(5))
def test_branches_that_reach_unequally_far_meet_at_the_right_frames(seed):
    draw, layers = np.random.default_rng(seed).integers, ["{type: linear, size: 4, name: n0}"]
    for at in range(1, 4):
        shape = f"order: {draw(3)}, lookahead: {draw(2)}, stride: {draw(1, 3)}"
        sources = f"n{at - 1}@-{draw(1, 3)}, n{draw(at)}"
        layers.append(f"{{type: fsmn, size: 4, {shape}, activation: tanh, from: [{sources}], name: n{at}}}")
    model, features = random_model(", ".join(layers)), random_features()
    report = model.export("word.tflite", label="high")
    (log_probs,), found = model.predict({"features": features}), run_file("word.tflite", features)
    expected = log_probs[: len(features) - round(report.delay / STEP), 2]
    np.testing.assert_allclose(np.log(found), expected[-len(found) :], atol=1e-4)


@pytest.mark.parametrize("threshold", [0.3, 0.9999])
def test_labels_add_up_and_the_threshold_moves_to_a_half(threshold):
    model, features = random_model(DFSMN), random_features()
    options = "--label", "low", "--label", "high", "--threshold", threshold
    nnlm("export", "model.h5", "--format", "openwakeword", "-o", "word.tflite", *options)
    nnlm("export", "model.h5", "word.onnx", "--format", "openwakeword", *options)
    (log_probs,) = model.predict({"features": features})
    found = run_file("word.tflite", features)
    expected = logit(np.exp(log_probs[3:, 1:].astype(float)).sum(1)) - logit(threshold)
    np.testing.assert_allclose(logit(found), expected, atol=1e-4)

    session = onnxruntime.InferenceSession("word.onnx")
    (given,), (result,) = session.get_inputs(), session.get_outputs()
    assert (given.shape, result.shape) == ([1, 4, 96], [1, 1])
    assert session.run(None, {given.name: features[None, -4:]})[0].item() == pytest.approx(found[-1], 1e-4)


def tones(seed, *starts):
    """Four seconds that begin in digital silence, with a tone in noise at each start."""
    time = np.arange(4 * RATE) / RATE
    samples = np.random.default_rng(seed).normal(0, 100, len(time)) * (time > 0.5)
    for start in starts:
        samples += 8000 * np.sin(2 * np.pi * 500 * time) * (start <= time) * (time < start + 0.4)
    return np.int16(samples)


def test_from_samples_a_device_fires_when_nnlm_detect_does():
    soundfile.write("a.wav", tones(0, 1, 2.6), RATE)
    Path("regions").write_text("a 1.1 1.5 low\na 2.7 3.1 low\n")
    nnlm("prepare", "audio", "a.wav", "--encoder", "openwakeword", "--regions", "regions", "-o", "a.h5")
    Path("config.yaml").write_text(
        f"model: {{layers: [{DFSMN}, {{type: softmax}}]}}\ndata: {{train: a.h5, normalize: mean-variance}}\n"
    )
    train("output=run", epochs=30, batch_size=1, schedule="constant", optimizer="{learning_rate: 0.01}")
    nnlm("export", "run", "hey_nova.tflite", "--threshold", 0.8)
    samples = tones(1, 1.2, 2.8)
    events = Detector(load("run"), threshold=0.8, hysteresis=0, min_gap=0).detect(samples, RATE)
    assert len(events) >= 2

    names = {"samples": samples}
    exec(example(GUIDES / "export.md", "python", "pyopen_wakeword"), names)
    frames = (len(samples) - 480) // 1280  # the last is complete 30 ms after its own 80
    fired, start, found = np.array(names["probabilities"][-frames:]) >= 0.5, 0, []
    for fires, run in itertools.groupby(fired):
        stop = start + len(list(run))
        found += [(start * STEP, stop * STEP)] * int(fires)
        start = stop
    np.testing.assert_allclose(found, [event[:2] for event in events])
    assert max(names["probabilities"][:-frames]) < 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layers": "{type: gru, size: 4, name: cell}"}, "layer 'cell': it is recurrent"),
        ({"layers": "{type: gru, size: 4, bidirectional: true}"}, "it is recurrent"),
        ({"layers": "{type: linear, size: 4, name: a, from: [features, a@-1]}"}, "it is recurrent"),
        ({"layers": "{type: attention, heads: 1, order: 2}"}, "where the recording starts"),
        ({"layers": "{type: fsmn, size: 4, order: 80}"}, "hears 81 frames, and openWakeWord keeps 80"),
        ({"framing": "subsample: 2"}, "data.subsample: 2"),
        ({"frontend": Frontend(mel_bins=96).model_dump_json()}, "--encoder openwakeword"),
        ({"frontend": ENCODED.replace("null", '"0123"')}, "fingerprint 0123"),
        ({"bias": (0, 20, 0)}, "fires on digital silence"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_named(settings, cause):
    random_model(**{"layers": DFSMN} | settings)
    assert cause in refusal(*EXPORT)


def test_wrong_options_are_named():
    random_model(DFSMN)
    assert "give --label" in refusal(*EXPORT[:3])
    assert "--int8" in refusal(*EXPORT, "--int8")
    for threshold in 0, 1:
        assert "above 0 and below 1" in refusal(*EXPORT, "--threshold", threshold)
    assert "not for onnx" in refusal("export", "model.h5", "word.onnx", "--threshold", 0.7)
    assert "end it in .tflite" in refusal("export", "model.h5", "word.txt", "--format", "openwakeword")


def test_a_layers_operator_that_has_no_translation_is_named(monkeypatch):
    random_model("{type: linear, size: 4, name: a}, {type: add, from: [a, a@-1]}")
    monkeypatch.setattr(Add, "onnx", lambda self, io: io.op("Sum", *io.inputs))
    assert "operator Sum" in refusal(*EXPORT)


def test_a_runtime_that_is_built_for_another_system_is_named(monkeypatch):
    """pip installs pyopen-wakeword anywhere, but its library loads only on some systems."""
    random_model(DFSMN)
    Path("models").symlink_to(Path(pyopen_wakeword.__file__).with_name("models"))
    Path("lib").mkdir()
    Path("lib/libtensorflowlite_c.so").write_bytes(bytes(100))
    monkeypatch.setattr(pyopen_wakeword, "__file__", "__init__.py")
    assert "export on such a machine" in refusal(*EXPORT)
    nnlm("export", "model.h5", "word.onnx", "--format=openwakeword", "--label=low")


def test_a_file_that_differs_from_nnlm_is_not_written(monkeypatch):
    random_model(DFSMN, bias=(20, 0, 0))  # its probabilities are all but 0, right or wrong
    with monkeypatch.context() as patch:  # a small error is reported at its relative size
        run = openwakeword._run_tflite
        patch.setattr(openwakeword, "_run_tflite", lambda *given: [1.0001 * each for each in run(*given)])
        assert load("model.h5").export("near.tflite", label="low").difference == pytest.approx(1e-4, 0.3)
    translate = openwakeword.from_onnx
    monkeypatch.setattr(openwakeword, "from_onnx", lambda model: translate(model.replace(b"Relu", b"Tanh")))
    before = snapshot()
    assert "failed its check" in nnlm(*EXPORT, code=1).stderr
    assert snapshot() == before
