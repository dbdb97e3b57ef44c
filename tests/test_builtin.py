"""The name `builtin:vad`, and fine-tuning from it. The tests hold for any good detector."""

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import soxr
from recorded import RATE, record, sweep
from runs import ONE_CORE, bits, nnlm, refusal, report, train

from nnlm import Detector, build, builtin, load
from nnlm.data.augment.sounds import original_audio
from nnlm.data.corpus.reader import Corpus
from nnlm.detection.events import EventFinder

pytestmark = pytest.mark.usefixtures("project")

VAD, CPU = "builtin:vad", {"device": "cpu", "threads": 1}
FILE = Path(builtin.__file__).with_name("vad.h5")
CALL = sweep(8000, 1) + np.random.default_rng(0).integers(-2000, 2000, 8000, np.int16)
TURNS = "SPEAKER call 1 0.2 0.4 <NA> <NA> anna <NA> <NA>\nSPEAKER call 1 0.5 0.3 <NA> <NA> <NA> <NA> <NA>"


@pytest.fixture(autouse=True)
def _files(project):
    record("call.wav", CALL, 8000)
    Path("config.yaml").write_text(f"init_from: {VAD}\ndata: {{train: train.h5}}\noutput: run\n")


def prepare(regions, *options):
    Path("regions").write_text(regions)
    nnlm("prepare", "audio", "call.wav", "--like", VAD, "--regions=regions", "-o", "train.h5", *options)


def test_the_file_is_small_and_holds_only_a_model():
    assert FILE.stat().st_size < 1_000_000
    with h5py.File(FILE) as file:
        assert not list(file["training"])
        assert not re.search(rb'"[^"]*/[^"]*"', file["config"][()])  # a path


def test_the_name_stands_for_the_file_and_no_other_name_does():
    assert report("info", VAD) == report("info", FILE)
    assert [run["parameters"] for run in report("info", VAD, FILE)["runs"]] == [
        len(load(VAD, **CPU).parameters)
    ] * 2
    nnlm("export", VAD, "vad.safetensors")
    assert np.array_equal(load("vad.safetensors", **CPU).parameters, load(FILE, **CPU).parameters)
    for command in (
        ["detect", "builtin:vda", "call.wav"],
        ["info", "builtin:vda"],
        ["export", "builtin:vda", "x.onnx"],
        ["prepare", "audio", "call.wav", "--like=builtin:vda", "-o", "x.h5"],
        ["train", "config.yaml", "--set=init_from=builtin:vda"],
    ):
        assert "no built-in model 'builtin:vda'; did you mean 'builtin:vad'" in refusal(*command)


def test_it_takes_any_sample_rate_and_finds_no_speech_in_silence():
    detector = Detector(load(VAD, **CPU))
    samples = np.random.default_rng(0).normal(0, 0.001, 2 * RATE)
    assert detector.labels == ["speech"]
    for rate in 8000, RATE, 44100:
        assert detector.detect(np.zeros(rate), rate) == []
        assert detector.detect(soxr.resample(samples, RATE, rate), rate) == []


@pytest.mark.parametrize(
    ("regions", "labels", "last"),
    [
        (TURNS, ["speech"], "speech"),
        ("call 1 0.2 0.3 music\ncall 1 0.5 0.3 speech\ncall 1 0.8 0.1 sil", ["speech"], "speech"),  # words
        ("call 0.2 0.8", ["speech"], "speech"),
        ("call 0.2 0.6 Voice\ncall 0.5 0.8 voice\ncall 0.8 1 NO_SPEECH", ["speech"], "speech"),
        ("call 0 0.2 silence\ncall 0.2 0.8 Speech", ["speech"], "speech"),
        ("call 0.2 0.5 speech\ncall 0.5 0.8 music\ncall 0.8 1 nonspeech", ["music", "speech"], "music"),
    ],
)
def test_speakers_and_words_become_speech_but_music_does_not(regions, labels, last):
    prepare(regions)
    with h5py.File("train.h5") as file:
        symbols = np.array(file["targets/vocabulary"].asstr()[()])
        found = symbols[file["targets/data"][()]]
    times = np.array([0.1, 0.3, 0.7, 0.87])
    assert symbols.tolist() == ["<none>", *labels]
    step = Detector(load(VAD, **CPU)).frame_seconds
    assert found[np.intp(times / step)].tolist() == ["<none>", "speech", last, "<none>"]


def test_a_table_of_several_unknown_labels_may_not_all_be_speech():
    Path("regions").write_text("call 0.2 0.5 voice\ncall 0.5 0.8 applause")
    command = "prepare", "audio", "call.wav", "--like", VAD, "--regions=regions", "-o", "train.h5"
    assert "could be speakers or kinds of sound" in refusal(*command)
    nnlm(*command, "--region-label=speech")


def test_a_mistyped_label_is_refused():
    Path("regions").write_text("call 0.2 0.5 speech\ncall 0.5 0.8 speach")
    command = "prepare", "audio", "call.wav", "--like", VAD, "--regions=regions", "-o", "train.h5"
    assert "'speach' is nearly the model's 'speech'" in refusal(*command)


def test_speakers_stay_speech_for_a_model_that_has_learned_music_too():
    prepare("call 0.2 0.5 speech\ncall 0.5 0.8 music")
    build("config.yaml", **CPU).save("music.h5")
    for regions, labels in (
        (TURNS, ["speech"]),
        (TURNS.replace("0.4 <NA> <NA> anna", "0.2 <NA> <NA> music"), ["music", "speech"]),
    ):
        prepare(regions, "--like=music.h5")
        with h5py.File("train.h5") as file:
            assert list(file["targets/vocabulary"].asstr()) == ["<none>", *labels]


def test_fine_tuning_starts_from_the_model_and_its_own_features():
    prepare(TURNS)
    expected = load(VAD, **CPU).predict("call.wav")
    np.testing.assert_allclose(build("config.yaml", **CPU).predict("train.h5"), expected, atol=1e-5)
    arguments = "prepare", "audio", "call.wav", "-o", "x.h5"
    assert f"{VAD} has 16000; leave it out" in refusal(*arguments, "--like", VAD, "--sample-rate=8000")


def test_a_long_recording_is_cut_into_sequences_that_lose_nothing():
    record("call.wav", np.tile(CALL, 70), 8000)
    prepare("call 1 0.2 0.4 a\ncall 1 22 30 b", "--keep-audio")
    nnlm("prepare", "audio", "call.wav", "--like", VAD, "--keep-audio", "-o", "whole.h5")
    step = Detector(load(VAD, **CPU)).frame_seconds
    with h5py.File("train.h5") as cut, h5py.File("whole.h5") as whole:
        features, offsets = cut["features/data"][()], cut["features/offsets"][()]
        assert np.diff(offsets) * step == pytest.approx([70 / 3] * 3, abs=0.1)
        assert np.array_equal(features, whole["features/data"][()])
        assert np.array_equal(cut["targets/offsets"], offsets) and len(set(cut["keys"])) == 3
        assert np.flatnonzero(np.diff(cut["targets/data"])) * step == pytest.approx(
            [0.2, 0.6, 22, 52], abs=0.07
        )
    with Corpus(Path("train.h5")) as parts:
        bank, (audio,) = original_audio([parts])
        again = [bank.features(audio.read(at, 0, length)) for at, length in enumerate(audio.lengths)]
    np.testing.assert_allclose(np.concatenate(again), features, atol=0.05)


def test_it_bridges_breaths_and_drops_clicks_also_when_fine_tuned_but_other_models_do_not():
    def count(model, **options):
        detector = Detector(model, **options)
        times = np.arange(0, 4, detector.frame_seconds)[:, None]
        heard = sum((start <= times) * (times < end) for start, end in [(0, 1), (1.2, 2), (3, 3.05)])
        return len(EventFinder(detector._rules, "key").feed(heard, 4, True).events)

    prepare(TURNS)
    assert count(load(VAD, **CPU)) == count(build("config.yaml", **CPU)) == 1
    assert count(load(VAD, **CPU), min_gap=0.1, min_duration=0) == 3
    assert count(load(shutil.copy(FILE, "copy.h5"), **CPU)) == 1
    nnlm("prepare", "audio", "call.wav", "--regions=regions", "--region-label=speech", "-o", "train.h5")
    own = {"model": {"layers": [{"type": "softmax"}]}, "data": {"train": "train.h5"}}
    assert count(build(own, **CPU)) == 3


def test_a_run_resumes_after_nnlm_has_moved_and_been_upgraded(monkeypatch):
    prepare(TURNS)
    monkeypatch.setitem(builtin._FILES, VAD, Path(shutil.copy(FILE, "old.h5")).absolute())
    options = {"schedule": "constant", "batch_size": 1}
    train("output=whole", epochs=2, **options)
    train(epochs=1, **options)
    assert f"init_from: {VAD}\n" in Path("run/config.yaml").read_text()

    monkeypatch.setitem(builtin._FILES, VAD, Path("old.h5").rename("new.h5").absolute())
    with h5py.File("new.h5", "r+") as file:
        file["parameters/output.bias"][0] += 1
    train(config="run/config.yaml", epochs=2)
    assert bits("run/last.h5") == bits("whole/last.h5")
    assert "also an input" in refusal("predict", VAD, "call.wav", "-o", "new.h5", *ONE_CORE)
