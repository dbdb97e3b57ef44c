"""`data.augment`, on bursts of a tone whose times are known."""

import shutil
import tracemalloc
from contextlib import ExitStack, chdir
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import soxr
from runs import bits, evaluate, nnlm, refusal, train, train_arguments
from two_ranks import MPIEXEC, SGD, assert_same_weights, on_two_ranks

from nnlm.backend.ranks import Ranks
from nnlm.config.load import load_config
from nnlm.data.augment.effects import Effects, made_up_room
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.training.datasets import Datasets
from nnlm.training.start import Start
from nnlm.training.step import training_source

pytestmark = pytest.mark.usefixtures("project")

RATE, TONE = 8000, 1000
SECONDS = {"a": 1.2, "b": 0.7, "c": 0.9, "d": 1.5}
CONFIG = """\
model: {layers: [{type: linear, size: 4, activation: relu}, {type: softmax}]}
data: {train: train.h5, augment: {}}
training: {batch_size: 2, chunk_size: null, epochs: 2, schedule: constant}
output: run
"""
ALL = (
    "data.augment={speed: [0.8, 1.2], gain: [-6, 6], noise: {path: noise}, reverb: {}, music: {path: noise}, "
    "placement: {}, tones: {}, equalizer: {}, clipping: {}, resample: {}, telephone: {}, codec: {}}"
)
MIXED = "data.train=[{path: train.h5, weight: 2}, {path: train.h5, weight: 0.5}]"


def prepare(*options, targets="--regions=marks", output="train.h5"):
    nnlm("prepare", "audio", "in", targets, "--threads=1", "-o", output, *options)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Each recording has a faint hiss, and the tone in its third quarter."""
    folder, random = tmp_path_factory.mktemp("speech"), np.random.default_rng(0)
    with chdir(folder):
        Path("in").mkdir(), Path("noise").mkdir()
        for key, seconds in SECONDS.items():
            time = np.arange(int(seconds * RATE)) / RATE
            tone = np.sin(2 * np.pi * TONE * time) * (time // (seconds / 4) == 2)
            soundfile.write(f"in/{key}.wav", 0.3 * tone + random.normal(0, 1e-3, len(time)), RATE)
        Path("marks").write_text("".join(f"{key} {s / 2} {s * 0.75} tone\n" for key, s in SECONDS.items()))
        soundfile.write("noise/short.flac", random.uniform(-0.5, 0.5, (3000, 2)), 2 * RATE)
        soundfile.write("noise/long.wav", random.uniform(-0.01, 0.01, 3 * RATE), RATE)
        Path("config.yaml").write_text(CONFIG)
        prepare("--keep-audio")
    return folder


@pytest.fixture(autouse=True)
def _speech_project(recorded, project):
    shutil.copytree(recorded, project, dirs_exist_ok=True)


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open_run(*settings):
            config = load_config(Path("config.yaml"), settings)
            return config, Datasets(Start(config), stack)

        yield open_run


@pytest.fixture
def source(opened):
    def make(*settings):
        config, datasets = opened(*settings)
        graph = Start(config).graph(datasets.training)
        parts = [graph.examples(part.corpus) for part in datasets.training]
        return training_source(graph, parts, datasets.sounds, config, Ranks())

    return make


def sequences(source, epoch=0, start=0):
    """Each one's features and targets, by its number in the epoch."""
    found = {}
    for chunk in (chunk for slab in source.slabs(epoch, start) for chunk in slab):
        assert len(chunk.sequence) <= source.frames
        for number in np.unique(chunk.sequence[chunk.mask]).tolist():
            own = chunk.sequence == number
            found.setdefault(number, []).append(
                [chunk.streams[name][own] for name in ("features", "targets")]
            )
    return [tuple(map(np.concatenate, zip(*found[number], strict=True))) for number in sorted(found)]


def mel_bin(hertz):
    edges = np.linspace(*np.log1p(np.array([20, RATE / 2]) / 700), 42)
    return np.abs(edges[1:-1] - np.log1p(hertz / 700)).argmin()


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ([], ["data.splice={left: 2, right: 1}", "data.subsample=3", "data.normalize=mean-variance"]),
        (["--no-snip-edges"], ["training.chunk_size=16"]),
        ([], [MIXED, "training.mode=streamed", "training.chunk_size=500", "training.batch_size=1"]),
    ],
)
def test_without_effects_the_chunks_are_the_corpuss_own(source, monkeypatch, options, settings):
    monkeypatch.setattr("nnlm.data.augment.epochs.SCENE_FRAMES", 40)
    monkeypatch.setattr("nnlm.data.batching.chunker.SLAB_BYTES", 1)
    prepare("--keep-audio", *options)
    found, expected = (sequences(source(*settings, f"data.augment={each}"), 1) for each in ("{}", "null"))
    for (features, targets), (own_features, own_targets) in zip(found, expected, strict=True):
        np.testing.assert_allclose(features, own_features, atol=5e-3)
        np.testing.assert_array_equal(targets, own_targets)


@pytest.mark.parametrize(("speed", "subsample"), [(0.63, 1), (1.4, 1), (1.4, 2)])
def test_speed_moves_length_pitch_and_labels_together(source, monkeypatch, speed, subsample):
    monkeypatch.setattr("nnlm.data.augment.epochs.SCENE_FRAMES", 40)
    found = sequences(source(f"data.augment.speed={speed}", f"data.subsample={subsample}"))
    for (features, targets), seconds in zip(found, SECONDS.values(), strict=True):
        assert len(features) == pytest.approx((100 * seconds / speed - 2) / subsample, abs=1)
        heard = np.flatnonzero(features[:, mel_bin(TONE * speed)] > features.max() - 1)
        np.testing.assert_allclose(np.flatnonzero(targets)[[0, -1]], heard[[0, -1]], atol=3 / subsample)
        assert (features[heard[1:-1]].argmax(axis=1) == mel_bin(TONE * speed)).all()


def test_a_transcript_stays_whole_and_in_reach(source):
    Path("text").write_text("a x y x\nb" + " x y" * 30 + "\nc y\nd x x\n")
    prepare("--keep-audio", targets="--transcripts=text")
    found = [targets for _, targets in sequences(source("data.augment.speed=2", "model.layers.1.type=ctc"))]
    assert list(map(len, found)) == [58, 68, 43, 73]  # the second would be too short at twice the speed
    assert [np.trim_zeros(each).tolist() for each in found] == [[1, 2, 1], [1, 2] * 30, [2], [1, 1]]


def test_gain_is_in_decibels(source):
    for (quiet, _), (loud, _) in zip(
        *map(sequences, (source(), source("data.augment.gain=10"))), strict=True
    ):
        np.testing.assert_allclose(loud - quiet, np.log(10), atol=0.05)  # each is rounded to 16 bits


def test_slow_speech_has_the_upper_band_of_a_16_bit_file(source):
    slowed = soxr.resample(soundfile.read("in/a.wav")[0], 0.7 * RATE, RATE)
    stored = np.float32(np.rint(32768 * slowed) / 32768)
    expected = np.concatenate(
        list(Filterbank(Frontend(sample_rate=RATE, round_samples=True)).extract([stored], RATE, 0))
    )
    found = sequences(source("data.augment.speed=0.7"))[0][0]
    np.testing.assert_allclose(np.median(found, axis=0), np.median(expected, axis=0), atol=0.3)


def applied(opened, setting, signal, times=1):
    config, datasets = opened(f"data.augment={setting}")
    effects = Effects(config.data.augment, datasets.sounds, RATE)
    return np.array([effects.apply(signal, np.random.default_rng(seed)) for seed in range(times)])


def test_noise_comes_at_its_ratios_and_as_often_as_asked(opened):
    signal = 100 * np.sin(np.arange(4000, dtype=np.float32))
    added = applied(opened, "{noise: {path: noise, snr: [5, 15], probability: 0.7}}", signal, 200) - signal
    powers = np.mean(added**2, axis=1)
    ratios = 10 * np.log10(np.mean(signal**2) / powers[powers > 0])
    assert 120 < len(ratios) < 160
    assert 4.99 < ratios.min() < 6 and 14 < ratios.max() < 15.01
    repeats = np.isclose(added[:, :1500], added[:, 1500:3000], atol=1e-3).all(axis=1)[powers > 0]
    assert 0.3 < repeats.mean() < 0.7  # the short recording, once it is resampled


def test_a_recorded_room_is_convolved_without_its_delay(opened):
    response, signal = np.zeros(300), np.random.default_rng(0).normal(size=1000).astype(np.float32)
    response[[20, 50, 299]] = 2**-12, -(2**-9), 2**-10
    Path("rooms").mkdir()
    soundfile.write("rooms/hall.wav", response, RATE)
    expected = np.convolve(signal, response)[50:1050]
    (found,) = applied(opened, "{reverb: {path: rooms, probability: 1}}", signal)
    np.testing.assert_allclose(found, expected * np.linalg.norm(signal) / np.linalg.norm(expected), atol=1e-4)


def test_a_made_up_room_has_its_reverberation_time():
    """By Schroeder's backward integration, from 5 to 35 dB down."""
    echoes = made_up_room(0.6, RATE, np.random.default_rng(0))[1:].astype(float)
    decay = 10 * np.log10(np.cumsum(echoes[::-1] ** 2)[::-1] / np.sum(echoes**2))
    assert 2 * np.sum((decay < -5) & (decay > -35)) / RATE == pytest.approx(0.6, rel=0.05)


def test_every_use_of_an_utterance_is_drawn_anew(source):
    mixed = source(ALL, MIXED)
    found = [*sequences(mixed, 0), *sequences(mixed, 1), *sequences(source(ALL, MIXED, "training.seed=1"))]
    assert len({features[0].tobytes() for features, _ in found}) == len(found) >= 27


def test_memory_follows_neither_the_corpus_nor_the_noise(source, monkeypatch):
    monkeypatch.setattr("nnlm.data.augment.epochs.SCENE_FRAMES", 100)
    monkeypatch.setattr("nnlm.data.batching.chunker.SLAB_BYTES", 1 << 16)
    monkeypatch.setattr("nnlm.training.step._MOST_AUGMENTING_THREADS", 1)

    def peak(seconds):
        for path in "in/a.wav", "noise/long.wav":
            soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, seconds * RATE), RATE)
        prepare("--keep-audio")
        tracemalloc.start()
        try:
            chunks = source(ALL, "training.chunk_size=32", f"output=run{seconds}")
            tracemalloc.reset_peak()
            assert sum(chunk.advance.sum() for slab in chunks.slabs(0) for chunk in slab) > 80 * seconds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, large = peak(4), peak(24)
    assert large - small < 150_000  # the added features take 320,000 bytes, as does the added noise


def test_a_run_resumes_to_the_bit():
    settings = MIXED, "training.chunk_size=100"
    train(ALL, *settings, "output=whole")
    train(ALL, *settings, max_steps=3)
    Path("noise").rename("moved")
    train(ALL.replace("path: noise", "path: moved"), *settings)
    assert bits("run/last.h5") == bits("whole/last.h5")


def test_a_run_refuses_other_audio_and_its_model_needs_none():
    train(ALL, max_steps=1)
    with h5py.File("run/best.h5") as model, h5py.File("train.h5") as corpus:
        assert (model.attrs["version"], corpus.attrs["version"]) == (4, 3)
    assert "augment.gain.1 was 6" in refusal(*train_arguments(ALL, "data.augment.gain=[-6, 7]"))
    Path("noise/long.wav").unlink()
    assert "data.augment.noise.path has other audio" in refusal(*train_arguments(ALL))
    shutil.rmtree("noise"), shutil.rmtree("run/data")
    assert evaluate("run", "in", "--references=marks") == evaluate("run", "train.h5") | {"data": "in"}


def test_another_hosts_copies_must_have_the_same_audio(opened):
    _, datasets = opened(ALL)
    datasets.keep()
    files = datasets.training_files(["train"], datasets.digests())
    for path in files.identities:
        Path(shutil.copy(path, "copy")).replace(path)
    assert files.flaw() is None
    for key, name in ("audio.train", "train.h5"), ("audio.augment.noise.path", "augment.noise.h5"):
        assert f"{name} has other content" in files._replace(digests=files.digests | {key: "other"}).flaw()


@pytest.mark.slow
@pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")
def test_two_ranks_augment_as_one_does():
    settings = ALL, "data.normalize=mean-variance", "training.epochs=1"
    train(*settings, "output=one", optimizer=SGD)
    on_two_ranks(*train_arguments(*settings, optimizer=SGD))
    assert_same_weights("one", "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.augment.noise.path=empty"], "empty has no recordings"),
        (["data.augment.reverb.path=gone"], "gone does not exist"),
        (["data.augment.noise.path=silent"], "only silent recordings"),
        (["data.augment.noise.path=broken"], "cut.wav: truncated"),
        (["data.augment.speed=[0.9, 1, 1.1]"], "speed: should be a range"),
        (["data.augment.speed=[1.1, 0.9]"], "lower end first"),
        (["data.augment.reverb={path: noise, rt60: 1}"], "leave one out"),
        (["data.augment.music.path=gone"], "gone does not exist"),
        (["data.augment.codec.names=[gsm]"], "choose from: aac, mp3, opus"),
        (["data.augment.tones.kinds=[]"], "should be a list of one or more names"),
        (["data.train=train.txt"], "prepare audio --keep-audio"),
        (["data.train=plain.h5"], "plain.h5; make it with `nnlm prepare audio --keep-audio`"),
        ([ALL, "training={mode: streamed, reset: never}"], "needs training.reset: epoch"),
    ],
)
def test_bad_input_is_named(settings, message):
    for folder in "empty", "silent", "broken":
        Path(folder).mkdir()
    soundfile.write("silent/zeros.wav", np.zeros(100), RATE)
    Path("broken/cut.wav").write_bytes(Path("noise/long.wav").read_bytes()[:999])
    shutil.copy("train.h5", "plain.h5")
    with h5py.File("plain.h5", "r+") as file:
        del file["audio_samples"]
    assert message in refusal(*train_arguments(*settings))
