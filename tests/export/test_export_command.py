"""`nnlm export`, and its files in a user's hands."""

import json
import runpy
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from manual import REFERENCE, example
from runs import evaluate, nnlm, refusal, snapshot

from nnlm import InputError, build, load

pytestmark = pytest.mark.usefixtures("project")

ROOT = Path(__file__).parents[2]

SPEECH = """\
model:
  layers:
    - {type: dfsmn, size: 8, projection: 4, order: 2, lookahead: 2}
    - {type: dfsmn, size: 8, projection: 4, order: 2, lookahead: 1, stride: 2}
    - {type: ctc}
data: {train: speech.h5, normalize: mean-variance, splice: {left: 2, right: 4}, subsample: 3}
"""


def saved(*settings, config="config.yaml"):
    """A model with random weights, also as model.h5."""
    model = build(config, settings, device="cpu", threads=1)
    model.parameters = np.random.default_rng(0).normal(0, 0.4, len(model.parameters))
    model.save("model.h5")
    return model


def speech_model():
    with h5py.File("speech.h5", "w") as file:
        file["features/data"] = np.random.default_rng(0).normal(5, 3, (60, 2)).astype(np.float32)
        file["features/offsets"] = [0, 60]
        file["targets/data"], file["targets/offsets"], file["targets/vocabulary"] = [0, 1], [0, 2], ["a", "b"]
    Path("speech.yaml").write_text(SPEECH)
    return saved(config="speech.yaml")


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_the_example_script_gives_evals_perplexity(mode, capsys):
    saved(f"training.mode={mode}")
    Path("text.txt").write_text("a b é\n\n<s> c unseen d </s>\nb\n", "utf-8")
    nnlm("export", "model.h5", "model.onnx")
    runpy.run_path(str(ROOT / "scripts/onnx_perplexity.py"))["main"]("model.onnx", "text.txt")
    printed = float(capsys.readouterr().out.split()[1])
    assert printed == pytest.approx(evaluate("model.h5", "text.txt")["perplexity"], rel=1e-5)


@pytest.mark.parametrize("frames", [1, 30, 44])
def test_the_manuals_stream_gives_predicts_outputs(frames):
    model, features = speech_model(), np.float32(np.random.default_rng(1).normal(5, 3, (frames, 2)))
    nnlm("export", "model.h5", "model.onnx")
    exec(example(REFERENCE / "export.md", "python", "onnxruntime"), names := {"features": features})
    np.testing.assert_allclose(names["log_probs"], model.predict({"features": features})[0], atol=1e-4)
    assert json.loads(names["metadata"]["vocabulary"]) == ["<blank>", "a", "b"]


def test_sherpa_scores_with_the_recognizers_ids():
    Path("tokens.txt").write_text("<blk> 0\nd 1\n<unk> 2\nc 3\nb 4\na 5\n")
    model = saved("data.vocabulary.file=tokens.txt")
    nnlm("export", "model.h5", "lm.onnx", "--sherpa")
    session = onnxruntime.InferenceSession("lm.onnx")
    (nll,) = session.run(None, {"x": np.array([[5, 4, 1], [3, -1, 999]]), "x_lens": np.array([3, 1])})
    np.testing.assert_allclose(-nll, model.score(["a b d", "c"]), rtol=1e-5)


def test_word_vectors_are_the_table():
    model = saved()
    nnlm("export", "model.h5", "words.vec")
    header, *rows = [line.split(" ") for line in Path("words.vec").read_text("utf-8").splitlines()]
    assert header == [str(len(model.vocabulary)), "8"]
    assert [row[0] for row in rows] == model.vocabulary
    assert np.array_equal(np.float32([row[1:] for row in rows]).ravel(), model.parameters[: 8 * len(rows)])


def test_one_of_several_embeddings_must_be_named():
    embeddings = "{name: a, type: embedding, size: 2}, {name: b, type: embedding, size: 3, from: tokens}"
    saved(f"model.layers=[{embeddings}, {{type: softmax, from: [a, b]}}]")
    assert "a, b" in refusal("export", "model.h5", "words.txt")
    assert "no embedding 'c'" in refusal("export", "model.h5", "words.txt", "--layer", "c")
    nnlm("export", "model.h5", "words.txt", "--layer", "b")
    assert Path("words.txt").read_text("utf-8").split()[1] == "3"


def test_what_does_not_fit_is_refused():
    speech_model()
    assert "no embedding" in refusal("export", "model.h5", "words.vec")
    assert "language model" in refusal("export", "model.h5", "lm.onnx", "--format", "sherpa")
    assert "--layer" in refusal("export", "model.h5", "model.onnx", "--layer", "a")
    assert "--sherpa" in refusal("export", "model.h5", "words.vec", "--sherpa", "--format", "word2vec")


@pytest.mark.parametrize(("name", "logged"), [("m.vec", 0), ("m.safetensors", 0), ("m.onnx", 1)])
def test_python_writes_the_commands_bytes_and_the_command_logs_no_device(name, logged):
    saved()
    result = nnlm("export", "model.h5", name)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", logged)
    report = load("model.h5", device="cpu").export(f"python-{name}")
    assert (report.output, report.tokens) == (f"python-{name}", None)
    assert (report.difference is not None) == (report["format"] == "onnx") == name.endswith("onnx")
    # Safetensors' header lists its keys in any order.
    assert sorted(Path(report.output).read_bytes()) == sorted(Path(name).read_bytes())


def test_python_exports_the_current_parameters_from_any_device(device, monkeypatch):
    saved()
    monkeypatch.setattr("nnlm.api.model.open_device", lambda *_: device)
    model = load("model.h5", dtype="float64")
    model.parameters = np.random.default_rng(1).normal(0, 0.4, len(model.parameters))
    assert model.export("m.bin", format="onnx").difference < 1e-4
    session = onnxruntime.InferenceSession("m.bin")
    state = {each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in session.get_inputs()[1:]}
    tokens = ["</s>", "a", "b"]
    found = session.run(None, {"tokens": [[model.vocabulary.index(each) for each in tokens]]} | state)[0]
    np.testing.assert_allclose(found[0], model.step(tokens)[0], atol=1e-4)


def test_python_refuses_by_keyword_and_replaces_no_input():
    built = saved()
    built.save("own.safetensors")
    loaded, before = load("own.safetensors", device="cpu"), snapshot()
    for model, name, options, message in [
        (loaded, "own.safetensors", {}, "also an input"),
        (built, "train.txt", {}, "also an input"),
        (built, "m.vec", {"int8": True}, "`int8` is for ONNX"),
        (built, "m.onnx", {"chunk_size": 3}, "give `format='sherpa-ctc'`"),
        (built, "m.onnx", {"format": "tflite"}, "give one of: onnx"),
        (built, "m.bin", {}, "or give `format`"),
    ]:
        with pytest.raises(InputError, match=message):
            model.export(name, **options)
    assert snapshot() == before
