"""The recipe for FunASR's FSMN-VAD, on folders of its layouts with random weights."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
import yaml
from torch.nn import functional

import nnlm
from nnlm.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

RECIPE = Path(__file__).parents[2] / "recipes/funasr-vad"
AUDIO, HUB, OUT = Path("audio"), Path("hub"), Path("out")


def random_tensors():
    random, tensors = np.random.default_rng(0), {}
    sizes = {"in_linear1": (140, 400), "in_linear2": (250, 140)}
    sizes |= {"out_linear1": (140, 250), "out_linear2": (248, 140)}
    for block in range(4):
        sizes[f"fsmn.{block}.affine"] = 250, 128
        tensors[f"fsmn.{block}.linear.linear.weight"] = random.normal(0, 0.07, (128, 250))
        tensors[f"fsmn.{block}.fsmn_block.conv_left.weight"] = random.normal(0, 0.1, (128, 1, 20, 1))
    for name, (outputs, inputs) in sizes.items():
        tensors[f"{name}.linear.weight"] = random.normal(0, inputs**-0.5, (outputs, inputs))
        tensors[f"{name}.linear.bias"] = random.normal(0, 0.1, outputs)
    tensors["out_linear2.linear.bias"][0] = 6  # silence is about as likely as all the rest
    return {f"encoder.{name}": torch.tensor(np.float32(values)) for name, values in tensors.items()}


def by_torch(tensors, speech):
    def linear(name, x):
        return functional.linear(x, *(tensors.get(f"encoder.{name}.linear.{n}") for n in ("weight", "bias")))

    x = linear("in_linear2", linear("in_linear1", torch.tensor(speech))).relu()
    for block in range(4):
        x = linear(f"fsmn.{block}.linear", x)
        taps = tensors[f"encoder.fsmn.{block}.fsmn_block.conv_left.weight"][..., 0]
        x = x + functional.conv1d(functional.pad(x.T, (19, 0)), taps, groups=128).T
        x = linear(f"fsmn.{block}.affine", x).relu()
    return linear("out_linear2", linear("out_linear1", x)).softmax(1).numpy()


def in_pieces(path, speech):
    """As funasr-onnx runs it: inputs and outputs are taken by position."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names, caches, scores = (
        [each.name for each in session.get_inputs()],
        np.zeros((4, 1, 128, 19, 1), "f"),
        [],
    )
    for piece in np.split(speech, [1, 8, 40]):
        score, *caches = session.run(None, dict(zip(names, [piece[None], *caches], strict=True)))
        scores.append(score[0])
    return np.vstack(scores)


@pytest.fixture
def recipe(monkeypatch):
    """Also makes a folder like that of funasr/fsmn-vad, and a recording that is loud in its middle."""
    monkeypatch.syspath_prepend(RECIPE.parent)
    monkeypatch.syspath_prepend(RECIPE)
    for folder in AUDIO, HUB:
        folder.mkdir()
    random = np.random.default_rng(1)
    soundfile.write(AUDIO / "a.wav", random.normal(0, np.repeat([1e-3, 0.1, 1e-3], 16000)), 16000)
    torch.save(random_tensors(), HUB / "model.pt")
    shift, scale = (" ".join(map(str, np.tile(x * random.uniform(0.9, 1.1, 80), 5))) for x in (-14, 0.15))
    (HUB / "am.mvn").write_text(
        f"<Nnet> \n<Splice> 400 400\n[ 0 ]\n<AddShift> 400 400 \n<LearnRateCoef> 0 [ {shift} ]\n"
        f"<Rescale> 400 400\n<LearnRateCoef> 0 [ {scale} ]\n</Nnet> \n"
    )
    (HUB / "config.yaml").write_text("model_conf:\n    speech_noise_thres: 0.7\n")
    scripts = {**runpy.run_path(str(RECIPE / "convert.py")), **runpy.run_path(str(RECIPE / "compare.py"))}
    return SimpleNamespace(**scripts)


def as_onnx_folder(recipe):
    """Give it the file names of funasr/fsmn-vad-onnx."""
    onnx.save(recipe.read_folder(HUB).network, HUB / "model.onnx")
    (HUB / "model.pt").rename(HUB / "model_quant.onnx")
    (HUB / "am.mvn").rename(HUB / "vad.mvn")
    (HUB / "config.yaml").unlink()
    (HUB / "vad.yaml").write_text(
        "model: e2evad\r\nvad_post_conf:\r\n  speech_noise_thres: 0.7\r\n", "utf-8-sig"
    )


def test_both_layouts_give_the_network_that_pytorch_computes(recipe):
    first, speech = recipe.read_folder(HUB), np.float32(np.random.default_rng(2).normal(size=(70, 400)))
    as_onnx_folder(recipe)
    expected = by_torch(random_tensors(), speech)
    np.testing.assert_allclose(in_pieces(HUB / "model.onnx", speech), expected, atol=1e-5)
    second = recipe.read_folder(HUB)
    np.testing.assert_equal(second.tensors, first.tensors)
    assert second.config == first.config


def test_a_fine_tuned_model_is_written_back_as_it_is(recipe):
    as_onnx_folder(recipe)
    recipe.to_nnlm(HUB, AUDIO, OUT)
    original, start = (
        nnlm.load(OUT / name).predict(AUDIO)[0][:, 0] for name in ("original.h5", "two-classes.h5")
    )
    assert np.std(np.exp(start) - np.exp(original)) < 0.1 * np.std(np.exp(original))

    regions = [Path("a.regions")]
    regions[0].write_text("a 1 2 Ann\n")
    nnlm.prepare_audio(
        [AUDIO], like=OUT / "two-classes.h5", regions=regions, output="train.h5", keep_audio=True
    )
    recipe.check_labels(Path("train.h5"))
    settings = {"init_from": "out/two-classes.h5", "data.train": "train.h5", "data.valid": "train.h5"}
    settings |= {"data.augment": None, "training.batch_size": 1, "training.chunk_size": 32, "output": "tuned"}
    nnlm.run_training(RECIPE / "finetune.yaml", settings=settings, threads=1)
    recipe.compare(OUT / "original.h5", Path("tuned"), AUDIO, regions)
    with pytest.raises(SystemExit, match="worse"):
        recipe.compare(Path("tuned"), OUT / "original.h5", AUDIO, regions)

    recipe.to_funasr(Path("tuned"), HUB, AUDIO, OUT / "funasr")
    written, source = recipe.read_folder(OUT / "funasr"), recipe.read_folder(HUB)
    silence = written.probabilities(soundfile.read(AUDIO / "a.wav", dtype="int16")[0])[:, 0]
    np.testing.assert_allclose(silence, np.exp(nnlm.load("tuned").predict(AUDIO)[0][:, 0]), atol=1e-4)
    np.testing.assert_equal([written.shift, written.scale], [source.shift, source.scale])
    speech, tensors = np.ones((50, 400), "f"), torch.load(OUT / "funasr/model.pt", weights_only=True)
    np.testing.assert_allclose(
        in_pieces(OUT / "funasr/model.onnx", speech), by_torch(tensors, speech), atol=1e-5
    )
    config = yaml.safe_load((OUT / "funasr/config.yaml").read_text())
    assert config["model_conf"]["speech_noise_thres"] == 0.7 and config["model"] == "FsmnVADStreaming"

    with pytest.raises(InputError, match="would be replaced"):
        recipe.to_funasr(Path("tuned"), HUB, AUDIO, HUB)
    with pytest.raises(InputError, match="needs the labels"):
        recipe.to_funasr(OUT / "original.h5", HUB, AUDIO, OUT / "funasr")
    (HUB / "vad.mvn").write_text((HUB / "vad.mvn").read_text().replace("-1", "-2"))
    with pytest.raises(SystemExit, match="differs"):
        recipe.to_funasr(Path("tuned"), HUB, AUDIO, OUT / "other")
    assert not (OUT / "other").exists()


def test_certain_silence_leaves_speech_a_probability_whose_log_funasr_can_take(recipe):
    two = {"output.weight": np.zeros((2, 140)), "output.bias": np.array([[30.0], [-30.0]])}
    silence = torch.tensor(np.float32(recipe.as_all_classes(two)["output.bias"])).softmax(0)[0].item()
    assert 1 - 1e-5 < silence < 1


def test_regions_of_other_sounds_are_not_learned_as_speech(recipe):
    recipe.to_nnlm(HUB, AUDIO, OUT)
    Path("a.regions").write_text("a 0 1 music\na 1 2 speech\n")
    nnlm.prepare_audio([AUDIO], like=OUT / "two-classes.h5", regions=["a.regions"], output="train.h5")
    with pytest.raises(InputError, match="music, speech"):
        recipe.check_labels(Path("train.h5"))


def test_no_code_in_a_pickle_is_run(recipe, monkeypatch):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"PyTorch 2\.6 or later"):
        patch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
        recipe.read_folder(HUB)
    torch.save(random_tensors() | {"more": Marker()}, HUB / "model.pt")
    with pytest.raises(InputError, match="not a file of PyTorch's tensors"):
        recipe.read_folder(HUB)
    assert not Path("ran").exists()


def test_segments_are_scored_by_their_time():
    error_rates, regions = runpy.run_path(str(RECIPE / "score_segments.py"))["error_rates"], Path("regions")
    for name in "a", "b":
        soundfile.write(f"{name}.wav", np.zeros(24000), 8000)
    regions.write_text("a 1 2 speech\r\n\r\n", "utf-8-sig")
    segments = {"a": [[1250, 2500]], "b": [[0, 100], [2600, 3100]]}
    assert error_rates(lambda path: segments[path.stem], Path(), regions) == pytest.approx((1 / 4, 1 / 5))
    regions.write_text("c 1 2 speech\n")
    with pytest.raises(ValueError, match="both speech and pauses"):
        error_rates(lambda path: [], Path(), regions)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.pt", None, "has no model.pt or model.onnx"),
        ("model.pt", "version https://git-lfs.github.com/spec/v1\n", "downloaded in full"),
        ("model.onnx", "version https://git-lfs.github.com/spec/v1\n", "downloaded in full"),
        ("am.mvn", None, "has no am.mvn"),
        ("am.mvn", "<AddShift> 2 2\n<LearnRateCoef> 0 [ 1 2 ]\n", "400 numbers"),
        ("config.yaml", "frontend_conf: {fs: 8000}", "frontend_conf.fs is 8000"),
        ("config.yaml", "- a list", "sections"),
    ],
)
def test_a_wrong_folder_is_named(recipe, name, content, message):
    (HUB / name).write_text(content) if content else (HUB / name).unlink()
    with pytest.raises(InputError, match=message):
        recipe.read_folder(HUB)
