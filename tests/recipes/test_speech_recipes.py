"""The helpers of the AN4 and wake word recipes, on made-up recordings."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnlm.config.load import load_config

pytestmark = pytest.mark.usefixtures("project")

RECIPES = Path(__file__).parents[2] / "recipes"
RATE = 16000


def write_tone(path, hertz, seconds, pause=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tone = 0.1 * np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE)
    soundfile.write(path, np.pad(tone, pause * RATE), RATE, format="WAV")


def power_at(path, hertz):
    """Of the tone at that frequency, over the whole file."""
    samples = soundfile.read(path)[0]
    return 2 * abs(np.mean(samples * np.exp(2j * np.pi * hertz * np.arange(len(samples)) / RATE))) ** 2


@pytest.fixture
def sources():
    """A fold's noise is a tone of 1,000 Hz times its number."""
    for speaker in range(10):
        write_tone(f"speech/{speaker}/{speaker}-0.opus", 200, 6)
    for fold in 1, 2, 3:
        write_tone(f"noise/hum/{fold}-0.opus", 1000 * fold, 5)
    for clip in range(10):
        write_tone(f"words/hello/{clip}.opus", 300, 1, pause=1)
    return Path("words"), Path("speech"), Path("noise")


def test_wake_words_are_held_out_in_their_own_noise_at_10_decibels_below_the_word(script, sources):
    words, speech, noise = sources
    script("wakewords/make_data.py")["make_data"](words, speech, Path("no more speech"), noise, Path("out"))
    speakers, clips = [], []
    for split in "train", "valid", "test":
        labels = dict(line.split() for line in Path(f"out/{split}.labels").read_text().splitlines())
        assert set(labels) == {path.stem for path in Path("out", split).rglob("*.wav")}
        speakers += {path.name[0] for path in Path("out", split, "speech").iterdir()}
        clips += [key for key in labels if labels[key] == "hello"]
    assert sorted(speakers) == list("0123456789") and sorted(clips) == [f"hello-{n}" for n in range(10)]
    assert {path.name[:7] for path in Path("out/noise").iterdir()} == {"hum-1-0"}
    assert power_at("out/noise/hum-1-0-1.7.wav", 1700) == pytest.approx(0.1**2 / 2, rel=0.1)
    noises = [power_at("out/test/words/hello-9.wav", hertz) for hertz in (1000, 2000, 3000)]
    assert noises == pytest.approx([0, 0, 0.1**2 / 2 / 10], rel=0.01, abs=1e-8)


def test_a_wake_word_with_its_halves_swapped_keeps_its_pauses(script):
    swapped = script("wakewords/make_data.py")["with_halves_swapped"](np.repeat([0, 1, 2, 0], 3200))
    assert swapped[1600::3200].tolist() == [0, 2, 1, 0] and len(swapped) == 4 * 3200


def test_babble_is_one_voice_in_a_new_order_with_quiet_joins(script):
    rising = np.linspace(1, 2, 10 * RATE)
    made = script("wakewords/make_data.py")["babble"]([rising, -rising], np.random.default_rng(0))
    pieces = [piece for piece in np.split(made, np.flatnonzero(made == 0)) if len(piece) > 1]
    places = [abs(piece[len(piece) // 2]) for piece in pieces]
    assert len(pieces) == 13 and places != sorted(places)
    assert made.min() * made.max() == 0 and abs(np.diff(made)).max() < 0.03


def test_an4_holds_out_whole_speakers(script):
    Path("an4/etc").mkdir(parents=True)
    for speaker in "abc":
        for take in "12":
            write_tone(f"an4/wav/part/{speaker}/{speaker}{take}.wav", 200, 1)
    lines = [f"<s> GO  ON </s> ({key})\r\n" for key in ("a1", "a2", "b1", "b2")]
    Path("an4/etc/an4_train.transcription").write_text("".join(lines))
    Path("an4/etc/an4_test.transcription").write_text("YES (c1)\n")
    script("an4/make_lists.py")["make_lists"](Path("an4"), Path("out"))
    texts = [Path("out", split, "text").read_text() for split in ("train", "valid", "test")]
    assert texts == ["b1 GO ON\nb2 GO ON\n", "a1 GO ON\na2 GO ON\n", "c1 YES\n"]


@pytest.mark.parametrize("name", ["an4/dfsmn", "vad/dfsmn", "wakewords/dfsmn"])
def test_their_configs_train_on_augmented_audio(name):
    assert load_config(RECIPES / f"{name}.yaml").data.augment
