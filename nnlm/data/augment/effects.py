"""The way from a mouth to a file: a room, other sounds, a microphone and a channel, each drawn at random."""

from collections.abc import Callable, Mapping, Sequence
from typing import final

import numpy as np

from nnlm.data.augment import channel
from nnlm.data.augment.channel import TELEPHONE_RATE, Waveform, resampled
from nnlm.data.augment.settings import Augment, Background, Effect, Reverb, Telephone
from nnlm.data.augment.tones import Synthesizer
from nnlm.data.corpus.reader import Waveforms
from nnlm.data.speech.frontend import INT16_SCALE

DIRECT_DECIBELS = (-5.0, 10.0)  # by which the direct sound exceeds the echoes, in a made-up room
LONGEST_RESPONSE = 4  # seconds
USUAL_SPEECH = INT16_SCALE / 20  # its RMS, 26 dB below full scale
_ALONE_DECIBELS = (-10.0, 6.0)  # of a sound in a pause, against the speech
_FLOOR_DECIBELS = (-55.0, -25.0)  # of the noise that keeps a placed clip out of digital silence
_SHORTEST_PAUSE = 0.3  # seconds
_TRIES = 8  # noise clips are often padded with silence
_EQUALIZER_BANDS = 8


def amplitude(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def rms(signal: Waveform) -> float:
    return float(np.sqrt(np.einsum("i,i", signal, signal) / len(signal)))  # `@` would start BLAS's threads


def at_rms(signal: Waveform, wanted: float) -> Waveform:
    """Silence stays silent."""
    own = rms(signal)
    return signal * (wanted / own) if own else signal


def made_up_room(rt60: float, rate: int, random: np.random.Generator) -> Waveform:
    """Make an impulse response: the direct sound, then noise that falls by 60 dB in `rt60` seconds."""
    length = max(2, round(rt60 * rate))
    decay = np.exp(np.arange(length, dtype=np.float32) * np.float32(np.log(1e-3) / length))
    echoes = random.standard_normal(length, np.float32) * decay
    response = at_rms(echoes, amplitude(-random.uniform(*DIRECT_DECIBELS)) / length**0.5)
    response[0] = 1
    return response


def reverberated(signal: Waveform, response: Waveform) -> Waveform:
    """The result is as long and as loud as the signal. Its peak is not delayed, so labels stay in place."""
    peak = int(np.abs(response).argmax())
    heard = channel.convolved(signal, response[: peak + len(signal)])
    return at_rms(heard[peak : peak + len(signal)], rms(signal))


def _audible(draw: Callable[[int], Waveform], samples: int) -> Waveform:
    for _ in range(_TRIES):
        if (sound := draw(samples)).any():
            break
    return sound


def stretch_of(recordings: Waveforms, chosen: int, samples: int, random: np.random.Generator) -> Waveform:
    """Start at any place. A recording that is too short repeats."""
    length = int(recordings.lengths[chosen])
    if length >= samples:
        first = int(random.integers(length - samples + 1))
        return recordings.read(chosen, first, first + samples)
    return np.resize(np.roll(recordings.read(chosen, 0, length), random.integers(length)), samples)


@final
class Effects:
    """An effect that is off draws nothing, so a new kind of effect leaves old configs' draws as they were."""

    def __init__(self, settings: Augment, sounds: Mapping[str, Waveforms], rate: int) -> None:
        """`sounds` are the recordings of `settings.folders`."""
        self._settings, self._sounds, self._rate = settings, sounds, rate
        self._music_ends = np.cumsum(sounds["music"].lengths if settings.music else [])
        for name in settings.codec.names if settings.codec else ():
            channel.codec_delay(name, channel.codec_rate(rate))  # a missing codec is named before training

    def apply(
        self,
        signal: Waveform,
        random: np.random.Generator,
        pauses: Sequence[slice] = (),
        clip: slice = slice(None),
    ) -> Waveform:
        """`pauses` are the samples that the labels leave unmarked. Levels are relative to those of `clip`."""
        settings = self._settings
        if (reverb := settings.reverb) and _happens(reverb, random):
            signal = reverberated(signal, self._response(reverb, random))
        signal = self._with_sounds(signal, rms(signal[clip]), pauses, random)
        if (equalizer := settings.equalizer) and _happens(equalizer, random):
            signal = self._equalized(signal, equalizer.decibels, random)
        signal = signal * amplitude(random.uniform(*settings.gain))
        if (clipping := settings.clipping) and _happens(clipping, random):
            limit = float(np.abs(signal).max()) * amplitude(-random.uniform(*clipping.decibels))
            signal = signal.clip(-limit, limit)
        return self._transmitted(signal, random)

    def _response(self, reverb: Reverb, random: np.random.Generator) -> Waveform:
        if not reverb.path:
            return made_up_room(random.uniform(*reverb.rt60), self._rate, random)
        rooms = self._sounds["reverb"]
        return rooms.read(int(random.integers(len(rooms.lengths))), 0, LONGEST_RESPONSE * self._rate)

    def _with_sounds(
        self, speech: Waveform, level: float, pauses: Sequence[slice], random: np.random.Generator
    ) -> Waveform:
        def any_noise(samples: int) -> Waveform:
            noises = self._sounds["noise"]
            return stretch_of(noises, int(random.integers(len(noises.lengths))), samples, random)

        def any_music(samples: int) -> Waveform:
            track = np.searchsorted(self._music_ends, random.integers(self._music_ends[-1]), side="right")
            return stretch_of(self._sounds["music"], int(track), samples, random)

        def any_tone(samples: int) -> Waveform:
            assert tones
            return Synthesizer(samples, self._rate, random).make(
                tones.kinds[random.integers(len(tones.kinds))]
            )

        noise, music, tones = self._settings.noise, self._settings.music, self._settings.tones
        mixed = speech.copy()
        if noise and _happens(noise, random):
            sound = _audible(any_noise, len(speech))
            mixed += at_rms(sound, level * amplitude(-random.uniform(*noise.snr)))
        for background, draw in (music, any_music), (tones, any_tone):
            if background and _happens(background, random):
                for where, wanted in self._places(background, speech, level, pauses, random):
                    sound = _audible(draw, where.stop - where.start)
                    sounding = np.count_nonzero(sound) / len(sound)  # a beep's level is that while it is on
                    mixed[where] += at_rms(sound, wanted * sounding**0.5)
        if self._settings.placement:  # in every scene, so that it tells nothing
            floor = (level or USUAL_SPEECH) * amplitude(random.uniform(*_FLOOR_DECIBELS))
            mixed += at_rms(Synthesizer(len(speech), self._rate, random).make("noise"), max(1, floor))
        return mixed

    def _places(
        self,
        background: Background,
        speech: Waveform,
        level: float,
        pauses: Sequence[slice],
        random: np.random.Generator,
    ) -> list[tuple[slice, float]]:
        """Where a sound plays, and its RMS there."""
        whole, spoken = slice(0, len(speech)), np.ones(len(speech), bool)
        for pause in pauses:
            spoken[pause] = False
        has_speech = level > 0 and spoken.any()
        if not has_speech:
            level, pauses = max(level, USUAL_SPEECH), [whole]
        pauses = [pause for pause in pauses if pause.stop - pause.start >= _SHORTEST_PAUSE * self._rate]
        if not pauses or random.random() >= background.alone:
            return [(whole, level * amplitude(-random.uniform(*background.snr)))]
        level, places = rms(speech[spoken]) if has_speech else level, []
        for pause in pauses:
            # It does not just fill the pause, or its end would tell of speech.
            late, early = (random.uniform(-0.2, 0.3, 2).clip(0) * (pause.stop - pause.start)).astype(int)
            where = slice(pause.start + late, pause.stop - early)
            places.append((where, level * amplitude(random.uniform(*_ALONE_DECIBELS))))
        return places

    def _equalized(self, signal: Waveform, most: float, random: np.random.Generator) -> Waveform:
        """The gains are drawn at frequencies that are evenly spaced in pitch. The power stays."""
        pitch = np.log(channel.filter_frequencies(self._rate) + 200)
        bands = np.linspace(pitch[0], pitch[-1], _EQUALIZER_BANDS)
        decibels = np.interp(pitch, bands, random.uniform(-most, most, _EQUALIZER_BANDS))
        return at_rms(channel.filtered(signal, 10 ** (decibels / 20)), rms(signal))

    def _transmitted(self, signal: Waveform, random: np.random.Generator) -> Waveform:
        """Each stage passes on 16-bit samples at its own rate. Only the end returns to the model's."""
        settings, rate, length = self._settings, self._rate, len(signal)
        if (resample := settings.resample) and _happens(resample, random):
            lower = min(rate, round(random.uniform(*resample.rate) / 25) * 25)
            signal, rate = channel.stored(resampled(signal, rate, lower)), lower
        if (telephone := settings.telephone) and _happens(telephone, random):
            signal, rate = _by_telephone(signal, rate, telephone, random), TELEPHONE_RATE
        if (codec := settings.codec) and _happens(codec, random):
            name, own = codec.names[random.integers(len(codec.names))], channel.codec_rate(rate)
            signal, rate = channel.stored(resampled(signal, rate, own)), own
            signal = channel.coded(signal, rate, name, round(1000 * random.uniform(*codec.kbps)))
        return channel.fitted(resampled(signal, rate, self._rate), length)


def _by_telephone(signal: Waveform, rate: int, telephone: Telephone, random: np.random.Generator) -> Waveform:
    signal = resampled(signal, rate, TELEPHONE_RATE)
    if random.random() < telephone.band and len(signal):
        low, high = random.uniform(*telephone.low), random.uniform(*telephone.high)
        signal = channel.band_passed(signal, TELEPHONE_RATE, low, high, int(random.integers(2, 9)))
    return channel.companded(signal, "mu" if random.random() < 0.5 else "a")


def _happens(effect: Effect, random: np.random.Generator) -> bool:
    return random.random() < effect.probability
