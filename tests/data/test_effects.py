"""Augmentation's effects on samples, judged by spectra, by cross-correlation and by libsndfile."""

import io
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import soundfile
import soxr
from scipy.signal import correlate, find_peaks, lfilter, welch

from nnlm.data.augment import channel
from nnlm.data.augment.effects import Effects
from nnlm.data.augment.settings import Augment, CodecName, ToneKind
from nnlm.data.augment.tones import Synthesizer
from nnlm.errors import InputError

RATE = 16000
ALWAYS = {"probability": 1}
WHITE = np.random.default_rng(0).normal(0, 2000, RATE).astype(np.float32)
VOICE = lfilter([0.3], [1, -0.9], WHITE).astype(np.float32)  # most of its power is low


def recordings(*tracks):
    return SimpleNamespace(
        lengths=np.array(list(map(len, tracks))), read=lambda index, first, stop: tracks[index][first:stop]
    )


def applied(signal, times=1, rate=RATE, pauses=(), sounds=None, **settings):
    effects = Effects(Augment(**settings), sounds or {}, rate)
    return np.array([effects.apply(signal, np.random.default_rng(seed), pauses) for seed in range(times)])


def decibels(signal):
    return 10 * np.log10(np.mean(np.square(signal, dtype=float), axis=-1) + 1e-20)


def response(changed, *hertz):
    """Return the decibels by which `WHITE` has changed at these frequencies."""
    (frequencies, before), (_, after) = (welch(each, RATE, nperseg=640) for each in (WHITE, changed))
    return 10 * np.log10((after / before)[..., np.searchsorted(frequencies, hertz)])


def lag(changed, signal):
    return correlate(changed, signal).argmax() - len(signal) + 1


def through_file(samples, subtype):
    file = io.BytesIO()
    soundfile.write(file, np.int16(samples), 8000, subtype, format="WAV")
    file.seek(0)
    return soundfile.read(file, dtype="int16")[0]


@pytest.mark.parametrize(("law", "subtype"), [("mu", "ULAW"), ("a", "ALAW")])
def test_companding_is_g711_at_every_value(law, subtype):
    values = np.arange(-32767, 32768, dtype=np.float32)
    np.testing.assert_array_equal(channel.companded(values, law), through_file(values, subtype))


def test_a_quiet_call_is_a_quiet_g711_file():
    narrow = np.rint(soxr.resample(VOICE * 10 ** (-45 / 20), RATE, 8000))
    files = [soxr.resample(np.float32(through_file(narrow, each)), 8000, RATE) for each in ("ULAW", "ALAW")]
    calls = applied(VOICE, 8, gain=-45, telephone=ALWAYS | {"band": 0})
    matches = np.array([[np.allclose(call, file, atol=1e-3) for file in files] for call in calls])
    assert matches.any(axis=1).all() and matches.any(axis=0).all()


def test_a_telephone_keeps_its_band():
    for call in applied(WHITE, 5, telephone=ALWAYS | {"band": 1, "low": 300, "high": 3400}):
        np.testing.assert_allclose(response(call, 300, 1000, 2000, 3400), [-3, 0, 0, -3], atol=1.5)
        assert (response(call, 100, 4200, 7000) < [-15, -60, -60]).all()


def test_resampling_empties_the_band_above_the_lower_rate():
    (changed,) = applied(WHITE, resample=ALWAYS | {"rate": 11025})
    assert (np.abs(response(changed, 100, 4800)) < 0.1).all() and response(changed, 5700) < -60


def test_the_equalizer_draws_each_band_and_keeps_the_power():
    changed = applied(WHITE, 30, equalizer=ALWAYS | {"decibels": 6})
    tilts = np.diff(response(changed, 300, 4000))
    assert -12 < tilts.min() < -4 and 4 < tilts.max() < 12
    np.testing.assert_allclose(decibels(changed), decibels(WHITE), atol=1e-3)


def test_clipping_cuts_below_the_peak_at_any_level():
    limit = np.abs(VOICE).max() / 2
    (changed,) = applied(VOICE, gain=-20, clipping=ALWAYS | {"decibels": 20 * np.log10(2)})
    np.testing.assert_allclose(10 * changed, VOICE.clip(-limit, limit), rtol=1e-5)


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
@pytest.mark.parametrize("name", get_args(CodecName))
def test_a_codec_adds_no_delay_and_loses_more_at_a_lower_bit_rate(name, rate):
    errors = []
    for kbps in 8, 64:
        (changed,) = applied(VOICE, rate=rate, codec=ALWAYS | {"names": [name], "kbps": kbps})
        assert abs(lag(changed, VOICE)) < rate / 4000  # Opus shifts the phase of low pitches
        errors.append(decibels(changed - VOICE) - decibels(VOICE))
    assert errors[1] < min(-10, errors[0] - 3)


def test_a_codec_that_pyav_lacks_is_named(monkeypatch):
    monkeypatch.setitem(channel._CODECS, "mp3", channel._CODECS["mp3"]._replace(encoder="absent"))
    channel.codec_delay.cache_clear()
    with pytest.raises(InputError, match="lacks mp3"):
        applied(VOICE, codec={})


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_keeps_the_length_and_the_timing(seed):
    random = np.random.default_rng(seed)
    keys = "tones", "equalizer", "clipping", "resample", "telephone", "codec"
    chain = {key: {"probability": 0.6} for key in keys} | {"codec": {"kbps": [24, 128], "probability": 0.6}}
    effects = Effects(Augment(gain=[-40, 60], **chain), {}, int(random.choice([8000, 16000, 44100])))
    for signal in VOICE[: random.integers(1, 200)], 0 * VOICE, VOICE:
        changed = effects.apply(signal, random)
        assert changed.shape == signal.shape and changed.dtype == np.float32 and np.isfinite(changed).all()
    assert abs(lag(changed, VOICE)) <= 8


def test_each_second_of_music_is_as_likely_and_noise_sounds_with_it():
    ones = np.ones(RATE, np.float32)
    sounds = {
        "music": recordings(ones, -np.tile(ones, 3)),
        "noise": recordings(np.resize(np.float32([1, -1]), RATE)),
    }
    loud = ALWAYS | {"path": "given", "snr": 0}
    added = applied(VOICE[:800], 200, sounds=sounds, music=loud, noise=loud) - VOICE[:800]
    assert 0.15 < np.mean(added.mean(axis=1) > 0) < 0.35
    np.testing.assert_allclose(decibels(added), decibels(VOICE[:800]) + 3.01, atol=0.01)


def test_alone_a_sound_is_in_the_pauses_and_as_loud_as_the_speech():
    speech, pauses = np.pad(VOICE, (3 * RATE, RATE)), [slice(0, 3 * RATE), slice(4 * RATE, 5 * RATE)]
    added = applied(speech, 40, pauses=pauses, tones=ALWAYS | {"alone": 1, "kinds": ["hum"]}) - speech
    assert not added[:, 3 * RATE : 4 * RATE].any()
    levels = decibels(added[:, RATE : 2 * RATE]) - decibels(VOICE)
    assert -10.1 < levels.min() < -6 and 2 < levels.max() < 6.1
    assert 0.2 < np.mean(added[:, 3 * RATE - 1] == 0) < 0.8  # it may stop well before the speech


@pytest.mark.parametrize(("signal", "pauses"), [(0 * VOICE, []), (VOICE / 1000, [slice(0, RATE)])])
def test_without_speech_a_sound_is_as_loud_as_speech_usually_is(signal, pauses):
    changed = applied(signal, 5, pauses=pauses, tones=ALWAYS | {"alone": 0, "snr": 0, "kinds": ["noise"]})
    np.testing.assert_allclose(decibels(changed / 32768), -26, atol=0.1)


def made(kind, seed, seconds=6):
    return Synthesizer(seconds * RATE, RATE, np.random.default_rng(seed)).make(kind)


def pitches(sound):
    spectrum = np.abs(np.fft.rfft(sound * np.hanning(len(sound)), RATE))
    return find_peaks(spectrum, spectrum.max() / 2, distance=20)[0].tolist()


def bursts(sound):
    """Return where each whole burst starts and stops."""
    is_on = np.convolve(sound != 0, np.ones(3), "same") > 0
    edges = np.flatnonzero(np.diff(is_on))[int(is_on[0]) :]
    return edges[: len(edges) // 2 * 2].reshape(-1, 2)


def test_the_keys_have_the_pitches_of_dtmf():
    sound = made("dtmf", 0)
    for start, stop in bursts(sound):
        low, high = pitches(sound[start:stop])
        assert np.abs(np.subtract([697, 770, 852, 941], low)).min() <= 2
        assert np.abs(np.subtract([1209, 1336, 1477, 1633], high)).min() <= 2
    assert len(bursts(sound)) > 5


def test_the_american_busy_tone_is_among_the_calls():
    def is_busy(sound):
        found = bursts(sound)
        has_cadence = len(found) > 3 and np.allclose(np.diff(found.ravel()) / RATE, 0.5, rtol=0.11)
        return has_cadence and pitches(sound[slice(*found[0])]) == pytest.approx([480, 620], rel=0.035)

    assert any(is_busy(made("call", seed)) for seed in range(100))


@pytest.mark.parametrize("kind", get_args(ToneKind))
def test_only_noise_is_without_pitch_and_no_two_sounds_are_alike(kind):
    sounds = [made(kind, seed, 8) for seed in range(6)]
    assert len({sound.tobytes() for sound in sounds}) == len(sounds)
    for sound in sounds:
        loudest = max(sound.reshape(-1, 256), key=decibels)
        power = np.abs(np.fft.rfft(np.diff(loudest, prepend=0) * np.hanning(256))) ** 2
        flatness = np.exp(np.log(power + 1e-20).mean()) / power.mean()
        assert len(sound) == 8 * RATE and (flatness > 0.05) == (kind == "noise")
