"""The voice activity recipe's audio and its measurements, on made-up recordings."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter

pytestmark = pytest.mark.usefixtures("project")

RATE = 16000


def tone(name, hertz, seconds):
    soundfile.write(name, 0.02 * np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE), RATE)
    return Path(name)


def test_held_out_speech_keeps_its_level_and_its_place_in_noise(script):
    made = script("vad/make_data.py")
    voices = {"anna": [tone("a.wav", 200, 5), Path("empty.wav")]}
    Path("empty.wav").touch()
    recordings = made["Recordings"](voices | dict.fromkeys("bc", voices["anna"]), [], [])
    recordings = recordings._replace(noise=[tone("n.wav", 3000, 5)], music=[tone("m.wav", 1000, 5)])
    made["make_split"]("test", recordings, Path("out"), np.random.default_rng(0))
    for key, hertz in ("anna-000", 3000), ("c-000", 1000):
        clean, noisy = (soundfile.read(f"out/{folder}/{key}.wav")[0] for folder in ("speech", "noisy"))
        added, during = noisy - clean, made["is_active"](clean)
        assert clean.max() == pytest.approx(0.02, rel=0.02) and len(clean) > 5.09 * RATE
        assert np.abs(np.fft.rfft(added)).argmax() * RATE / len(added) == pytest.approx(hertz, abs=2)
        assert 0 <= 20 * np.log10(clean[during].std() / added[during].std()) <= 15


def test_another_voice_has_the_same_pitch_and_length_but_other_formants(script):
    pulses = np.float32(np.arange(RATE) % 128 == 0)  # 125 Hz
    vowel = lfilter([0.01], [1, -2 * 0.95 * np.cos(2 * np.pi * 2000 / RATE), 0.95**2], pulses)
    convert, peaks = script("vad/make_data.py")["in_another_voice"], set()
    for seed in range(8):
        spectrum = np.abs(np.fft.rfft(convert(vowel, np.random.default_rng(seed))))
        assert len(spectrum) == RATE // 2 + 1
        peaks.add(int(spectrum.argmax()))
    assert len(peaks) > 2 and all(peak % 125 == 0 and 1625 <= peak <= 2500 for peak in peaks)


def test_the_comparison_counts_pairs_in_order(script):
    random = np.random.default_rng(0)
    scores, labels = random.integers(5, size=60), random.random(60) < 0.4
    pairs = np.sign(scores[labels, None] - scores[~labels]) / 2 + 0.5
    assert script("vad/compare.py")["area_under_curve"](scores, labels) == pytest.approx(pairs.mean())
