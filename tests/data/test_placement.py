"""Short clips in surroundings and long negatives in clips. Each kind of recording has a pitch of its own."""

import shutil
import tracemalloc
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from runs import bits, evaluate, nnlm, refusal, train, train_arguments

from nnlm.backend.ranks import Ranks
from nnlm.config.load import load_config
from nnlm.data.augment.placement import Placer
from nnlm.metrics.evaluate import as_evaluated, with_clips_cut
from nnlm.training.datasets import Datasets
from nnlm.training.start import Start
from nnlm.training.step import training_source

pytestmark = pytest.mark.usefixtures("project")

RATE, WORD, TALK = 8000, 1000, 2500
WORDS = {f"word{number}": 0.5 + number / 20 for number in range(8)}  # their seconds
CONFIG = """\
model: {layers: [{type: linear, size: 4, activation: relu}, {type: maxpool, earliest: 0}]}
data: {train: clips.h5}
training: {batch_size: 4, chunk_size: null, epochs: 2, schedule: constant, check_learning: false}
output: run
"""
BY_FRAME = "data.train=frames.h5", "model.layers.1={type: softmax}"
PLACED = "data.augment={placement: {}}"
MIXED = "data.train=[{path: clips.h5, weight: 0.7}]"


def write_tone(key, hertz, seconds):
    """Its hiss makes every frame unlike every other."""
    hiss = np.random.default_rng(len(key) + round(100 * seconds)).normal(0, 1e-3, round(seconds * RATE))
    soundfile.write(
        f"in/{key}.wav", 0.1 * np.sin(2 * np.pi * hertz * np.arange(len(hiss)) / RATE) + hiss, RATE
    )


def prepare(*options, words=WORDS):
    Path("labels").write_text("".join(f"{key} word\n" for key in words) + "talk <none>\n")
    Path("marks").write_text("".join(f"{key} 0 {s} word\n" for key, s in words.items()) + "talk 0 0 <none>\n")
    for targets, output in ("--labels=labels", "clips.h5"), ("--regions=marks", "frames.h5"):
        nnlm("prepare", "audio", "in", targets, "--keep-audio", "--threads=1", "-o", output, *options)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    with chdir(folder):
        Path("in").mkdir(), Path("config.yaml").write_text(CONFIG)
        for key, seconds in WORDS.items():
            write_tone(key, WORD, seconds)
        write_tone("talk", TALK, 30)
        prepare()
    return folder


@pytest.fixture(autouse=True)
def _clips_project(recorded, project):
    shutil.copytree(recorded, project, dirs_exist_ok=True)


class Run:
    def __init__(self, stack, settings):
        config = load_config(Path("config.yaml"), settings)
        datasets = Datasets(Start(config), stack)
        self.graph = Start(config).graph(datasets.training)
        self.parts = [self.graph.examples(part.corpus) for part in datasets.training]
        self.source = training_source(self.graph, self.parts, datasets.sounds, config, Ranks())
        self.none = self.graph.schema["targets"].symbols.index("<none>")

    def epoch(self, number=0):
        """Return the features and targets of the marked sequences, and the features of the others."""
        found = {}
        for chunk in (chunk for slab in self.source.slabs(number) for chunk in slab):
            assert len(chunk.sequence) <= self.source.frames
            for sequence in np.unique(chunk.sequence[chunk.mask]).tolist():
                found[sequence] = [
                    chunk.streams[name][chunk.sequence == sequence] for name in ("features", "targets")
                ]
        ordered = [found[sequence] for sequence in sorted(found)]
        marked = [each for each in ordered if (each[1] != self.none).any()]
        return marked, [features for features, targets in ordered if (targets == self.none).all()]


@pytest.fixture
def run():
    with ExitStack() as stack:
        yield lambda *settings: Run(stack, settings)


def sounds(features, hertz):
    """Say for each frame whether this pitch is loud in it."""
    edges = np.linspace(*np.log1p(np.array([20, RATE / 2]) / 700), 42)
    return features[:, np.abs(edges[1:-1] - np.log1p(hertz / 700)).argmin()] > 20.5


def whole(examples, sequence):
    frames = np.arange(np.diff(examples.offsets)[sequence])
    return examples.fetch(np.full_like(frames, sequence), frames)["features"]


@pytest.mark.parametrize("settings", [[], ["data.subsample=3", "data.augment.speed=[0.95, 1.05]"]])
@pytest.mark.parametrize("by_frame", [False, True])
def test_a_clips_label_moves_with_it_to_a_new_place_in_each_epoch(run, by_frame, settings):
    opened, every = run(*(BY_FRAME if by_frame else ()), PLACED, *settings), 3 if settings else 1
    starts, beside_speech = [], []
    for epoch in range(3):
        marked, _ = opened.epoch(epoch)
        for (features, targets), seconds in zip(marked, WORDS.values(), strict=True):
            heard = np.flatnonzero(sounds(features, WORD))[[0, -1]] * every
            labelled = np.flatnonzero(targets == 1 - opened.none)[[0, -1]] * every
            assert heard[1] - heard[0] == pytest.approx(100 * seconds, abs=2 + 7 * bool(settings))
            np.testing.assert_allclose(labelled, np.add(heard, [0, 0 if by_frame else 30]), atol=2 + every)
            assert set(targets) <= {1 - opened.none, opened.none if by_frame else -1}
            assert features.mean(axis=1).min() > 0  # digital silence is at -16
            starts.append(heard[0]), beside_speech.append(sounds(features, TALK).any())
    assert len(set(starts)) > 15 and min(starts) < 30 and 120 < max(starts) <= 151
    assert 0.4 < np.mean(beside_speech) < 0.95


def test_bits_of_long_negatives_are_placed_as_the_keywords_are(run):
    marked, others = run("data.augment={placement: {speech: 0}}").epoch()
    with_pauses = [each for each in others if not sounds(each, TALK).all()]
    assert len(with_pauses) == len(marked) and all(48 < sounds(each, TALK).sum() < 90 for each in with_pauses)
    assert not any(sounds(each, WORD).any() for each in others)


def test_noise_is_as_loud_against_a_clip_however_long_its_surroundings_are(run):
    Path("noise").mkdir(), write_tone("../noise/hum", 300, 5)
    noisy = *BY_FRAME, "data.augment.noise={path: noise, snr: 0, probability: 1}"
    bare = run(*noisy).epoch()[0][0][0]
    placed = run(*noisy, "data.augment.placement={speech: 0, before: 5, after: 5}").epoch()[0][0][0]
    assert len(placed) == len(bare) + 1000
    assert np.median(placed[:, :12].max(axis=1)) == pytest.approx(
        np.median(bare[:, :12].max(axis=1)), abs=0.1
    )


@pytest.mark.parametrize("settings", [BY_FRAME, (*BY_FRAME, "data.augment={}"), (PLACED,), ()])
def test_a_long_negative_is_cut_in_other_places_each_epoch_and_nothing_is_lost(run, settings):
    opened = run(*settings)
    talk, cuts = whole(opened.parts[0], 0), []
    for epoch in range(2):
        clips, frames = [], 0
        for each in opened.epoch(epoch)[1]:  # besides the clips, there may be added bits
            if sounds(each, TALK).all() and frames < len(talk) and len(each) > 100:
                clips.append(each)
                frames += len(each)
        if PLACED in settings:  # which adds faint noise
            assert frames == len(talk)
        else:
            np.testing.assert_allclose(np.concatenate(clips), talk, atol=5e-3)
        cuts.append(list(map(len, clips)))
    assert cuts[0] != cuts[1] and opened.source.frames < 700


def test_a_mixture_takes_its_share_of_a_long_negative(run):
    opened = run("data.train=[{path: frames.h5, weight: 0.5}]", BY_FRAME[1])
    first, second = (np.concatenate(opened.epoch(epoch)[1]) for epoch in range(2))
    assert 0 < len(first) < 2500
    assert sorted(map(bytes, [*first, *second])) == sorted(map(bytes, whole(opened.parts[0], 0)))


def test_a_long_positive_stays_whole(run):
    write_tone("long", WORD, 25), prepare(words=WORDS | {"long": 25})
    for settings in (), (PLACED,), BY_FRAME:
        opened = run(*settings)
        assert max(len(targets) for _, targets in opened.epoch()[0]) == 2498
        assert np.diff(with_clips_cut(opened.graph, opened.parts[0]).offsets)[0] == 2498


def test_evaluation_hears_every_stretch_of_a_phrases_length_whole(run):
    opened = run()
    clips, talk = with_clips_cut(opened.graph, opened.parts[0]), whole(opened.parts[0], 0)
    pieces = [whole(clips, number) for number in range(len(clips.offsets) - 1 - len(WORDS))]
    assert max(map(len, pieces)) <= 1000
    np.testing.assert_array_equal(np.concatenate([talk[:150], *(each[150:] for each in pieces)]), talk)
    assert all(np.array_equal(one[-150:], other[:150]) for one, other in pairwise(pieces))


def test_a_long_negative_counts_once_in_the_rates():
    """Its clean clips would hide the near miss, and flatter the accuracy."""
    write_tone("near", WORD, 2), write_tone("quiet", TALK, 40)
    talk = soundfile.read("in/talk.wav")[0]
    soundfile.write("in/talk.wav", np.append(talk, soundfile.read("in/near.wav")[0]), RATE)
    Path("test").write_text(Path("labels").read_text() + "near <none>\nquiet <none>\n")
    train(
        "data.normalize=mean-variance",
        "model.layers.0.activation=tanh",
        epochs=15,
        optimizer="{learning_rate: 0.05}",
    )
    found = evaluate("run", "in", "--references=test")
    assert (found["sequences"], found["targets"], found["miss_rate"]) == (11, 11, 0)
    assert (found["false_alarm_rate"], found["error_rate"]) == pytest.approx((200 / 3, 200 / 11))


def test_memory_does_not_follow_a_negatives_length(run, monkeypatch):
    monkeypatch.setattr("nnlm.data.batching.chunker.SLAB_BYTES", 1 << 16)
    monkeypatch.setattr("nnlm.training.step._MOST_AUGMENTING_THREADS", 1)

    def peak(seconds):
        write_tone("talk", TALK, seconds), prepare()
        chunks = run(PLACED, f"output=run{seconds}").source
        tracemalloc.start()
        try:
            assert sum(chunk.advance.sum() for slab in chunks.slabs(0) for chunk in slab) > 100 * seconds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, large = peak(20), peak(70)
    assert large - small < 400_000  # the added features take 800,000 bytes


def test_a_run_resumes_to_the_bit():
    settings = PLACED, MIXED, "data.augment.speed=[0.5, 2]"
    train(*settings, "output=whole")
    train(*settings, max_steps=3)
    train(*settings)
    assert bits("run/last.h5") == bits("whole/last.h5")


def test_clips_of_an_encoders_features_are_placed_unasked(run):
    write_tone("talk", TALK, 4), prepare("--encoder=openwakeword")
    unasked, asked = (run(each).epoch()[0] for each in ("data.augment={}", PLACED))
    assert all(np.array_equal(one[0], other[0]) for one, other in zip(unasked, asked, strict=True))
    assert "with --keep-audio, and set data.augment" in refusal(*train_arguments())
    # In `eval`, a clip's outer frames are held.
    opened = run(PLACED)
    examples = as_evaluated(opened.graph, opened.parts[0])[0]
    for number in range(1, len(WORDS) + 1):
        held, own = whole(examples, number), whole(opened.parts[0], number)
        assert len(held) > len(own) and set(map(bytes, held)) == set(map(bytes, own))


def test_placement_takes_the_place_of_the_pause_that_an_encoders_clip_was_given(run, monkeypatch):
    write_tone("talk", TALK, 4), prepare("--encoder=openwakeword")
    placed, surrounded = [], Placer.surrounded
    monkeypatch.setattr(Placer, "surrounded", lambda *given: placed.append(given[1]) or surrounded(*given))
    run(PLACED).epoch()
    words = [clip for clip in placed if abs(np.fft.rfft(clip, 16_000)).argmax() == WORD]
    assert sorted(len(clip) / 16_000 for clip in words) == pytest.approx(list(WORDS.values()), abs=0.01)


def test_speech_that_a_mask_holds_out_surrounds_no_clip(run):
    with h5py.File("clips.h5", "r+") as file:
        file.copy("targets", "valid")
        file["valid/data"][:] = np.arange(1 + len(WORDS)) == 0
        del file["valid/vocabulary"]
    marked, _ = run("data.augment={placement: {speech: 1}}").epoch()
    assert not any(sounds(features, TALK).any() for features, _ in marked)


def test_placement_needs_a_label_for_the_surroundings():
    Path("text").write_text("".join(f"{key} a b\n" for key in [*WORDS, "talk"]))
    nnlm("prepare", "audio", "in", "--transcripts=text", "--keep-audio", "--threads=1", "-o", "clips.h5")
    assert "placement needs one stream" in refusal(*train_arguments(PLACED, "model.layers.1={type: ctc}"))
