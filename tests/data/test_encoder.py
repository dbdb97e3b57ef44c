"""openWakeWord's embedding against pyopen-wakeword's own, and through preparing, training and detecting."""

import json
import shutil
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import h5py
import numpy as np
import pyopen_wakeword
import pytest
from recorded import RATE, record
from runs import ONE_CORE, nnlm, refusal, train
from tones import LIVE, SAMPLES, TONES, audio

from nnlm import Detector, build, load
from nnlm.backend.ranks import Ranks
from nnlm.config.load import load_config
from nnlm.data.speech import encoder
from nnlm.data.speech.frontend import Frontend
from nnlm.training.datasets import Datasets
from nnlm.training.start import Start
from nnlm.training.step import training_source

pytestmark = pytest.mark.usefixtures("project")

PREPARE = "prepare", "audio", "--threads=1"
ENCODER = "--encoder=openwakeword"
CONFIG = """\
model: {layers: [{type: dfsmn, size: 16, projection: 8, order: 2, lookahead: 2}, {type: softmax}]}
data: {train: train.h5, normalize: mean-variance, splice: {left: 1}}
training: {batch_size: 1, chunk_size: null, epochs: 30, schedule: constant, optimizer: {learning_rate: 0.01}}
output: run
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("encoder")):
        record("in/tones.wav", audio(16_000), 16_000)
        record("in/short.wav", audio(16_000)[:3000], 16_000)
        Path("marks").write_text("".join(f"tones {start} {end} {label}\n" for start, end, label in TONES))
        Path("config.yaml").write_text(CONFIG)
        nnlm(*PREPARE, "in", ENCODER, "--regions=marks", "--allow-unmarked", "--keep-audio", "-o", "train.h5")
        train("data.augment={gain: [-3, 3]}")
    return folder


@pytest.fixture(autouse=True)
def _files(folder, project):
    shutil.copytree(folder, project, dirs_exist_ok=True)


def features_of(samples, cuts=()):
    bank = encoder.Encoder(Frontend(encoder="openwakeword"))
    return np.concatenate(list(bank.extract(np.split(np.float32(samples / 32768), cuts), 16_000, 0)))


def bursts(random, length):
    """Noises, tones and digital silence at any level, so that the floors of the mel energies matter."""
    pieces = []
    for size in random.integers(200, 5000, length // 200):
        kinds = random.normal(0, 0.3, size), np.sin(random.uniform(0, 1.5) * np.arange(size)), np.zeros(size)
        pieces.append(kinds[random.integers(3)] * 10 ** random.uniform(0, 4.3))
    return np.int16(np.concatenate(pieces)[:length])


@pytest.mark.parametrize(("seed", "length"), [(0, 40_000), (1, 25_000), (2, 4400), (3, 1760)])
def test_the_frames_are_those_of_pyopen_wakeword_however_the_samples_are_cut(seed, length):
    random = np.random.default_rng(seed)
    samples, real = bursts(random, length), pyopen_wakeword.OpenWakeWordFeatures.from_builtin()
    list(real.process_streaming(samples[:480].tobytes()))  # its frames of the silence that it starts with
    blocks = (samples[at : at + 1280].tobytes() for at in range(480, length - 1279, 1280))
    expected = [frame.ravel() for block in blocks for frame in real.process_streaming(block)]
    found = features_of(samples)
    assert len(found) == round(length / 1280)
    assert len(expected) == (length - 480) // 1280
    np.testing.assert_allclose(found[: len(expected)], expected, atol=2e-3)
    for count in (1, 9, 90):
        assert np.array_equal(features_of(samples, np.sort(random.integers(0, length, count))), found)


def test_a_clip_needs_half_a_frame():
    samples = audio(16_000)
    assert [len(features_of(samples[:length])) for length in (0, 639, 640, 1919, 1920)] == [0, 0, 1, 1, 2]
    record("blip.wav", samples[:639], 16_000)
    assert "shorter than a frame" in refusal(*PREPARE, "blip.wav", ENCODER, "-o", "out.h5")


def test_augmentation_without_effects_makes_the_prepared_features(monkeypatch):
    monkeypatch.setattr("nnlm.data.augment.epochs.SCENE_FRAMES", 7)  # so most start within the recording
    found = []
    for setting in "data.augment={}", "data.augment=null":
        with ExitStack() as stack:
            config = load_config(Path("config.yaml"), [setting])
            datasets = Datasets(Start(config), stack)
            graph = Start(config).graph(datasets.training)
            parts = [graph.examples(part.corpus) for part in datasets.training]
            slabs = training_source(graph, parts, datasets.sounds, config, Ranks()).slabs(0, 0)
            found.append(
                np.concatenate([each.streams["features"][each.mask] for slab in slabs for each in slab])
            )
    assert len(found[0]) == 25 + 2
    np.testing.assert_allclose(*found, atol=1e-5)


def test_events_are_where_the_regions_are_in_a_file_and_live():
    record("a.wav", SAMPLES)  # at another rate
    printed = nnlm("detect", "run", "a.wav", *ONE_CORE).stdout
    assert [
        (float(start), float(end), label) for _, start, end, label, _ in map(str.split, printed.splitlines())
    ] == [
        (pytest.approx(start, abs=0.05), pytest.approx(end, abs=0.05), label) for start, end, label in TONES
    ]
    live = nnlm("detect", "run", *LIVE, *ONE_CORE, stdin=SAMPLES.tobytes())
    assert live.stdout == printed.replace("a ", "stdin ")


def test_streams_that_take_turns_give_the_probabilities_of_predict():
    record("a.wav", SAMPLES)
    nnlm("predict", "run", "a.wav", "-o", "out.h5", *ONE_CORE)
    with h5py.File("out.h5") as file:
        expected = np.exp(file["output/data"][:, 1:])
    detector = Detector(load("run", device="cpu", threads=1))
    stream, other, found = detector.stream(RATE), detector.stream(RATE), []
    for block in np.array_split(SAMPLES, 37):
        stream.feed(block), other.feed(block[::-1] // 3)
        found.append(stream.probabilities)
    stream.finish()
    np.testing.assert_allclose(np.concatenate([*found, stream.probabilities]), expected, atol=1e-4)


def test_only_a_corpus_with_an_encoder_names_one():
    nnlm(*PREPARE, "in", "--like=run", "-o", "like.h5")
    nnlm(*PREPARE, "in", "-o", "plain.h5")
    saved = {}
    for name in "train", "like", "plain":
        with h5py.File(f"{name}.h5") as file:
            saved[name] = json.loads(file["features"].attrs["frontend"])
    assert saved["like"] == saved["train"]
    assert (
        saved["train"].items()
        >= {"encoder": "openwakeword", "encoder_fingerprint": encoder.FINGERPRINT}.items()
    )
    assert "mel_bins" not in saved["train"]
    assert not any("encoder" in key for key in saved["plain"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*PREPARE, "in", ENCODER, "--mel-bins=80"], "--encoder and --mel-bins cannot be combined"),
        ([*PREPARE, "in", ENCODER, "--no-snip-edges"], "--encoder and --snip-edges cannot be combined"),
        ([*PREPARE, "in", ENCODER, "--sample-rate=8000"], "leave out --sample-rate 8000"),
        ([*PREPARE, "in", "--like=run", "--window=hamming"], "run has the encoder openwakeword"),
        (["export", "run", "--format=silero", "--label=low"], "reads the encoder openwakeword"),
    ],
)
def test_refusals(arguments, cause):
    assert cause in refusal(*arguments, "out" if arguments[0] == "export" else "--output=out")


def test_filterbanks_of_the_same_width_are_refused():
    nnlm(*PREPARE, "in", "--mel-bins=96", "-o", "plain.h5")
    assert "made with --encoder openwakeword" in refusal("detect", "run", "plain.h5", *ONE_CORE)


def test_a_model_of_another_encoder_is_refused(monkeypatch):
    monkeypatch.setattr(encoder, "FINGERPRINT", "0123")
    assert "the weights of openwakeword have 0123" in refusal("detect", "run", "in", *ONE_CORE)


def test_missing_and_different_weights_are_named(monkeypatch):
    monkeypatch.setattr(encoder, "_embedding", encoder._embedding.__wrapped__)
    models, arguments = (
        Path(pyopen_wakeword.__file__).parent / "models",
        (*PREPARE, "in", ENCODER, "-o", "out.h5"),
    )
    monkeypatch.setattr(pyopen_wakeword, "__file__", "copy/__init__.py")
    assert "melspectrogram.tflite: No such file" in refusal(*arguments)
    shutil.copytree(models, "copy/models")
    shutil.copyfile(models / "alexa.tflite", "copy/models/embedding_model.tflite")
    assert f"but the weights of openwakeword have {encoder.FINGERPRINT}" in refusal(*arguments)
    monkeypatch.setitem(sys.modules, "pyopen_wakeword", None)
    assert "nnlm[openwakeword]" in refusal("detect", "run", "in", *ONE_CORE)


def test_a_recognizer_on_an_encoder_is_refused_for_sherpa():
    Path("text").write_text("tones a b\n")
    nnlm(*PREPARE, "in/tones.wav", ENCODER, "--transcripts=text", "-o", "ctc.h5")
    build({"model": {"layers": [{"type": "ctc"}]}, "data": {"train": "ctc.h5"}}, device="cpu").save(
        "model.h5"
    )
    assert "reads the encoder openwakeword" in refusal(
        "export", "model.h5", "out.onnx", "--format=sherpa-ctc"
    )


def test_a_tightly_cut_clip_is_heard_to_its_end_as_in_a_stream():
    word, quiet = np.int16(8000 * np.sin(np.linspace(20, 80, 9600) ** 2)), np.zeros(8000, np.int16)
    clips = {"long": np.tile(word, 3), "spaced": np.append(word, quiet), "tight": word}
    for key, samples in clips.items():
        record(f"clips/word/{key}.wav", samples, 16_000)
    nnlm(*PREPARE, "clips", ENCODER, "--folder-labels", "--keep-audio", "-o", "labelled.h5")
    nnlm(*PREPARE, "clips", ENCODER, "-o", "unlabelled.h5")
    found = {}
    for name in "labelled", "unlabelled":
        with h5py.File(f"{name}.h5") as file:
            found[name] = np.split(file["features/data"][:], file["features/offsets"][1:-1])
    as_recorded = list(map(features_of, clips.values()))
    assert all(map(np.array_equal, found["unlabelled"], as_recorded))
    assert all(map(np.array_equal, found["labelled"][:2], as_recorded))
    # Its frames are as near to those of a stream as two streams are to each other.
    hisses = np.random.default_rng(0).uniform(-25, 25, (2, 8000))
    one, other = (features_of(np.append(word, hiss)) for hiss in hisses)
    assert found["labelled"][2].shape == one.shape == (14, 96)
    assert np.linalg.norm(found["labelled"][2] - one) < 2 * np.linalg.norm(other - one)


def test_a_classifier_hears_a_short_clip_alike_with_its_label_and_without():
    Path("labels").write_text("tones a\nshort b\n")
    nnlm(*PREPARE, "in", ENCODER, "--labels=labels", "-o", "clips.h5")
    layers = [{"type": "softmax", "init_std": 0.01}]
    model = build({"model": {"layers": layers}, "data": {"train": "clips.h5"}}, device="cpu", threads=1)
    assert all(map(np.array_equal, model.predict("in"), model.predict("clips.h5")))
