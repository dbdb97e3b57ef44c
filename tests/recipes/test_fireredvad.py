"""The recipe's converter, on an ONNX file with FireRedVAD's layout and random weights."""

import importlib
from pathlib import Path

import kaldi_native_io
import numpy as np
import onnx
import pytest
import soundfile
import soxr
from onnx import helper, numpy_helper
from series import noise, write_corpus

from nnlm import load
from nnlm.api.predicting import open_for

pytestmark = pytest.mark.usefixtures("project")

RECIPE = Path(__file__).parents[2] / "recipes/fireredvad"


def write_network(path, looks_ahead):
    random, nodes, constants = np.random.default_rng(0), [], []

    def op(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(name, deviation, *shape):
        constants.append(numpy_helper.from_array(np.float32(random.normal(0, deviation, shape)), name))
        return name

    def linear(x, name, inputs, size):
        y = op("MatMul", x, weight(f"onnx::MatMul_{len(nodes)}", inputs**-0.5, inputs, size))
        return op("Add", weight(f"model.{name}.bias", 0.1, size), y) if name else y

    def memory(x, name):
        x = total = op("Transpose", x, perm=[0, 2, 1])
        sides = {"lookback": [19, 0]} | ({"lookahead": [-1, 20]} if looks_ahead else {})
        for side, (before, after) in sides.items():
            pads = op("Constant", value_ints=[0, 0, before, 0, 0, after])
            taps = weight(f"model.dfsmn.{name}.{side}_filter.weight", 0.05, 128, 1, 20)
            total = op("Add", total, op("Conv", op("Pad", x, pads), taps, group=128))
        return op("Transpose", total, perm=[0, 2, 1])

    x = op("Relu", linear("feat", "dfsmn.fc1.0", 80, 256))
    x = memory(op("Relu", linear(x, "dfsmn.fc2.0", 256, 128)), "fsmn1")
    for block in range(7):
        hidden = op("Relu", linear(x, f"dfsmn.fsmns.{block}.fc1.0", 128, 256))
        x = op("Add", x, memory(linear(hidden, None, 256, 128), f"fsmns.{block}.fsmn"))
    x = linear(op("Relu", linear(x, "dfsmn.dnns.0", 128, 256)), "out", 256, 1)
    nodes.append(helper.make_node("Sigmoid", [x], ["probs"]))
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in ("feat", "probs"))
    graph = helper.make_graph(nodes, "vad", *ends, constants)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def test_converted_models_equal_their_onnx_files_and_no_other(monkeypatch):
    monkeypatch.syspath_prepend(RECIPE.parent)
    monkeypatch.syspath_prepend(RECIPE)
    convert, compare = map(importlib.import_module, ("convert", "compare"))
    features, cmvn = [np.float32(9 + 4 * x) for x in noise(0, 80, (70, 3))], Path("cmvn.ark")
    write_corpus("speech.h5", features=features)
    frames = np.vstack(features).astype(float)
    statistics = np.array([[*frames.sum(0), len(frames)], [*np.square(frames).sum(0), 0]])
    kaldi_native_io.DoubleMatrix(statistics).write(str(cmvn), binary=True)
    np.testing.assert_allclose(convert.read_cmvn(cmvn), [frames.mean(0), frames.std(0)])
    for name in "offline", "streaming":
        network, checkpoint = Path(f"{name}.onnx"), Path(f"{name}.h5")
        write_network(network, looks_ahead=name == "offline")
        convert.convert(network, cmvn, RECIPE / f"{name}.yaml", checkpoint)
        compare.compare(network, cmvn, checkpoint, Path("speech.h5"), turns=1)
        # Resampled audio must have the features of its 16-bit copy, or the upper band is far too faint.
        narrow = np.random.default_rng(0).integers(-3000, 3000, 4000, np.int16)
        soundfile.write("narrow.wav", narrow, 8000)
        soundfile.write(
            "wide.wav", np.rint(soxr.resample(np.float32(narrow), 8000, 16000)).astype(np.int16), 16000
        )
        with open_for(load(checkpoint, device="cpu", threads=1), ["narrow.wav", "wide.wav"]) as corpus:
            heard = np.concatenate(list(corpus.streams["features"].blocks())).reshape(2, -1, 80).mean(axis=1)
        np.testing.assert_allclose(heard[0], heard[1], atol=0.1)
    with pytest.raises(SystemExit, match="differs"):
        compare.compare(Path("offline.onnx"), cmvn, checkpoint, Path("speech.h5"), turns=1)
