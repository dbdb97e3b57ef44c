"""`export --int8`."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from runs import nnlm, refusal
from test_export_command import saved, speech_model

from nnlm.export.onnx.int8 import packed_exactly

pytestmark = pytest.mark.usefixtures("project")

# A projected LSTM reads its weights inside a loop.
LAYERS = (
    "{type: embedding, size: 64}, {type: lstm, size: 64}, {type: gru, size: 64},"
    "{type: lstm, size: 64, projection: 64}, {type: memory, order: 20}, {type: nce, noise: 4, tie: true}"
)
SPEECH_FRAMES = np.float32(np.random.default_rng(1).normal(5, 3, (30, 2)))


def flushed(path, features):
    """All frames and the flush in one chunk, where one NaN could reach them all."""
    session = onnxruntime.InferenceSession(path)
    state = {each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in session.get_inputs()[1:]}
    delay = int(session.get_modelmeta().custom_metadata_map["delay"])
    padded = np.pad(features, [(0, 3 * delay), (0, 0)], constant_values=np.nan)
    return session.run(None, {"features": padded[None]} | state)[0][0, delay:]


def test_the_last_frames_come_out_of_an_int8_file():
    (expected,) = speech_model().predict({"features": SPEECH_FRAMES})
    nnlm("export", "model.h5", "small.onnx", "--int8")
    assert 1e-4 < np.abs(flushed("small.onnx", SPEECH_FRAMES) - expected).max() < 0.1


def test_onnxruntimes_own_quantizer_keeps_the_last_frames():
    (expected,) = speech_model().predict({"features": SPEECH_FRAMES})
    nnlm("export", "model.h5", "model.onnx")
    quantize_dynamic("model.onnx", "small.onnx", op_types_to_quantize=["MatMul"])
    assert 1e-4 < np.abs(flushed("small.onnx", SPEECH_FRAMES) - expected).max() < 0.3


@pytest.mark.parametrize("kind", ["onnx", "sherpa", "sherpa-online"])
def test_every_matrix_shrinks(kind):
    Path("tokens.txt").write_text("\n".join("abcdefghijklmnop"))
    model = saved(f"model.layers=[{LAYERS}]", "data.vocabulary.file=tokens.txt")
    model.parameters = model.parameters / 4
    model.save("model.h5")
    nnlm("export", "model.h5", "small.onnx", "--format", kind, "--int8")
    assert Path("small.onnx").stat().st_size < 0.35 * 4 * len(model.parameters)
    floats = [each for each in onnx.load("small.onnx").graph.initializer if each.data_type == each.FLOAT]
    assert max(np.prod(each.dims) for each in floats) <= 8 * 64  # an LSTM's biases


def test_only_what_eight_bits_hold_is_packed():
    rng = np.random.default_rng(0)
    steps = rng.integers(-126, 127, (9, 20))
    steps[:, 0], steps[4] = -127, 0
    weights = np.float32(steps * rng.uniform(1e-6, 10, (9, 1)))
    assert np.array_equal(packed_exactly(weights).steps, steps)
    assert np.array_equal(packed_exactly(weights.T[None]).steps, steps.T[None])
    weights[2, 3] *= 1.001
    assert packed_exactly(weights) is None


def fragile(*layers):
    """Its linear layer has a tiny input with huge weights, beside which the others round to nothing."""
    Path("tokens.txt").write_text("\n".join("abcdefghijklmnop"))
    model = saved(f"model.layers=[{', '.join(layers)}]", "data.vocabulary.file=tokens.txt")
    values, table = model.parameters, 8 * len(model.vocabulary)
    values[:table:8] *= 1e-3
    values[table : table + 8] *= 1e3
    model.parameters = values
    model.save("model.h5")
    return model


FRAGILE = "{type: embedding, size: 8}", "{type: linear, size: 8}"


def test_matrices_that_rounding_would_harm_stay_float32():
    model = fragile(*FRAGILE, "{type: softmax}")
    assert "linear1.weight" in nnlm("export", "model.h5", "small.onnx", "--int8").stderr
    tokens = np.arange(len(model.vocabulary))
    found = onnxruntime.InferenceSession("small.onnx").run(None, {"tokens": tokens[None]})[0][0]
    expected, _ = model.step(tokens)
    assert 0 < np.sqrt(np.square(found - expected).mean() / expected.var(0).mean()) < 0.05


def test_int8_is_refused_if_it_harms_every_matrix():
    fragile(*FRAGILE, "{type: linear, size: 4}", "{type: softmax}")
    assert "leave out --int8" in refusal("export", "model.h5", "small.onnx", "--int8")
