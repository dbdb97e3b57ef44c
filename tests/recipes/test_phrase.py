"""The recipe for a typed phrase, with made-up recordings and a stand-in for its synthesizers."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from rapidfuzz.distance import Levenshtein

from nnlm.errors import InputError

RECIPES = Path(__file__).parents[2] / "recipes"
RATE = 16000
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.syspath_prepend(RECIPES / "phrase")
    names = "phonemes", "background", "scenes", "make_data", "measure"
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def tone(hertz, seconds):
    return (0.1 * np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE)).astype(np.float32)


def save(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE, format="WAV")


def share_at(samples, hertz):
    power, frequencies = np.abs(np.fft.rfft(samples)) ** 2, np.fft.rfftfreq(len(samples), 1 / RATE)
    return power[np.abs(frequencies / hertz - 1) < 0.15].sum() / power.sum()


@pytest.mark.parametrize("phrase", ["h_ˈeɪ_ _n_ˈoʊ_v_ə", "ˈɛ_k_oʊ", "s_t_ˈɑː_p", "ˈaɪ_ _ˈoʊ_ _j_ˈuː"])
def test_a_near_miss_is_near_but_never_the_phrase(recipe, phrase):
    phonemes, random = tuple(phrase.split("_")), np.random.default_rng(0)
    misses = [recipe.phonemes.near_miss(phonemes, random) for _ in range(200)]
    sounds = [phoneme for phoneme in phonemes if phoneme != " "]
    distances = [Levenshtein.distance(sounds, [p for p in miss if p != " "]) for miss in misses]
    assert min(distances) >= 2 and max(distances) < len(sounds)
    assert any(len(miss) < len(phonemes) for miss in misses) and len(set(misses)) > 50


@needs_espeak
@pytest.mark.parametrize(
    ("phrase", "language", "cause"),
    [
        ("", "en-us", "0 phonemes"),
        ("?!", "en-us", "0 phonemes"),
        ("hey 🙂", "en-us", "Cannot say '🙂'"),
        ("привет", "en-us", "Cannot say 'привет'"),
        ("你好", "de", "Cannot say '你好'"),
        ("please switch on the light in the kitchen", "en-us", "It needs 3 to"),
        ("hey nova", "zz", "no language 'zz'"),
        ("hey nova", "../en", "not a language code"),
    ],
)
def test_a_phrase_that_cannot_be_said_is_refused(recipe, phrase, language, cause):
    with pytest.raises(InputError, match=cause):
        recipe.phonemes.check_phrase(phrase, language)


@needs_espeak
def test_a_phrase_stays_text(recipe, tmp_path):
    check = recipe.phonemes.check_phrase
    assert check("[[Hey]],\r\n--nova!", "en-us") == check("hey nova", "en-us")
    assert "".join(check("привет дом", "ru")).endswith("om")
    assert recipe.make_data.label_for("../Hey, Nova's") == "hey_novas"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [RECIPES / "phrase/run.sh", "--cache", "cache", "hey $(touch x)"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 2 and "Cannot say '$'" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_splits_share_no_speaker_track_or_fold(recipe, tmp_path):
    background, data = recipe.background, tmp_path / "data"
    archives = {
        "read-speech": [f"{speaker}/1/{speaker}-1-{take}.opus" for speaker in range(14) for take in range(2)],
        "noise": [f"{kind}/{fold}-7-A.opus" for kind in ("rain", "dog") for fold in range(1, 5)],
    }
    data.mkdir()
    for name, members in archives.items():
        with tarfile.open(data / f"{name}.tar", "w") as tar:
            for member in members:
                tar.addfile(tarfile.TarInfo(f"{name}/{member}"))
    sources = background.Sources(data, tmp_path / "cache")
    speakers = [{path.parts[-3] for path in sources.read_speech(split)} for split in background.SPEECH]
    assert list(map(len, speakers)) == [5, 3, 6] and len(set.union(*speakers)) == 14
    assert [{path.name[0] for path in sources.noise(split)} for split in ("train", "test")] == [
        set("123"),
        {"4"},
    ]
    packages = [
        name for kind in (background.SPEECH, background.MUSIC) for own in kind.values() for name in own
    ]
    assert len(packages) == len(set(packages))


@pytest.fixture
def output(tmp_path):
    """As stage 0 leaves it. The English speech has 3 kHz from 10 to 11 s."""
    for kind in "english", "speech", "music", "noise":
        samples = tone(300, 12)
        if kind == "english":
            samples[10 * RATE : 11 * RATE] = tone(3000, 1)
        save(tmp_path / f"shared/train/{kind}/{kind}-000.wav", samples)
    return tmp_path


def test_scenes_have_one_length_and_hold_the_words(recipe, output):
    scenes, random = recipe.scenes.Scenes(output / "shared/train"), np.random.default_rng(0)
    clips = [scenes.around(tone(1000, seconds), random) for seconds in np.linspace(0.2, 3, 40)]
    assert {len(clip) for clip in clips} == {recipe.scenes.CLIP} and np.isfinite(clips).all()
    assert np.median([share_at(clip, 1000) for clip in clips]) > 0.5
    recording = np.concatenate([tone(300, 0.05), np.zeros(3 * RATE), tone(1000, 1), np.zeros(RATE)])
    spoken = recipe.scenes.spoken_part(recording)
    assert len(spoken) == pytest.approx(RATE, rel=0.15) and share_at(spoken, 1000) > 0.99


def test_the_surest_false_alarms_become_negatives(recipe, output, monkeypatch):
    monkeypatch.setattr(recipe.make_data, "FALSE_ALARMS", (1, 9))
    monkeypatch.setattr(recipe.make_data, "encode", lambda *_, **__: None)
    events = [("music-000", 0.0, 0.1, 0.5), ("english-000", 10.9, 11.0, 0.9)]
    detections = [dict(zip(("key", "start", "end", "score"), event, strict=True)) for event in events]
    (output / "report.json").write_text(json.dumps({"detections": detections}))
    recipe.make_data.make_false_alarms(output, [output / "report.json"])
    shares = [share_at(soundfile.read(path)[0], 3000) for path in output.glob("false-alarms/<none>/false-*")]
    assert len(shares) == 9 and np.median(shares) > 0.2


@pytest.mark.parametrize("fault", ["not a folder", "silent", "a.wav: damaged"])
def test_unusable_recordings_are_named(recipe, tmp_path, fault):
    if fault == "silent":
        save(tmp_path / "a.wav", np.zeros(RATE))
    elif "damaged" in fault:
        (tmp_path / "a.wav").write_text("no audio")
    with pytest.raises(InputError, match=fault):
        recipe.make_data.read_own(tmp_path)


def test_the_threshold_allows_one_false_alarm_an_hour(recipe):
    random = np.random.default_rng(0)
    for hours in random.uniform(0.1, 12, 50):
        scores = random.random(random.integers(12))
        threshold = recipe.make_data.choose_threshold(scores, hours)
        assert 0 < threshold < 1 and sum(scores >= threshold) == min(int(hours), len(scores))


def test_alarms_are_two_seconds_apart(recipe):
    track = np.zeros(200)
    track[[10, 20, 40]] = 0.6, 0.9, 0.7
    track[100:] = 0.8  # eight seconds without end
    peaks = recipe.measure.alarms([track, track[:15]])
    assert peaks[peaks > 0.5].tolist() == [0.9, 0.8, 0.8, 0.8, 0.8, 0.6]
