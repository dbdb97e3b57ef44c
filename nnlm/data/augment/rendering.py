"""From a corpus's samples to augmented features, a scene at a time: speed, then room, noise and gain."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from nnlm.data.augment.settings import Augment, Noise, Reverb
from nnlm.data.corpus.waveforms import Waveforms
from nnlm.data.speech.frontend import Filterbank
from nnlm.errors import import_extra

Signal: TypeAlias = NDArray[np.float32]

DIRECT_DECIBELS = (-5.0, 10.0)  # by which the direct sound exceeds the echoes, in a made-up room
LONGEST_RESPONSE = 4  # seconds
_NOISE_TRIES = 8  # noise clips are often padded with silence

OWN_SPEED = 100  # speeds are in hundredths, so a hundred new samples take a whole number of old ones
_MARGIN = 4 * OWN_SPEED  # samples beyond a scene, in which the resampler settles


def _amplitude(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def _rms(signal: Signal) -> float:
    return float(np.sqrt(np.einsum("i,i", signal, signal) / len(signal)))  # `@` would start BLAS's threads


def _at_rms(signal: Signal, wanted: float) -> Signal:
    """Silence stays silent."""
    rms = _rms(signal)
    return signal * (wanted / rms) if rms else signal


def made_up_room(rt60: float, rate: int, random: np.random.Generator) -> Signal:
    """The direct sound, and then noise that falls by 60 dB in `rt60` seconds."""
    length = max(2, round(rt60 * rate))
    decay = np.exp(np.arange(length, dtype=np.float32) * np.float32(np.log(1e-3) / length))
    echoes = random.standard_normal(length, np.float32) * decay
    response = _at_rms(echoes, _amplitude(-random.uniform(*DIRECT_DECIBELS)) / length**0.5)
    response[0] = 1
    return response


def _convolved(signal: Signal, response: Signal) -> Signal:
    """By overlap-add in three pieces, since SciPy transforms four rows in about the time of one."""
    step = -(-len(signal) // 3)
    size = fft.next_fast_len(step + len(response) - 1, real=True)
    rows = np.zeros((4, size), np.float32)
    for row, piece in zip(rows, [response, *np.split(signal, [step, 2 * step])], strict=True):
        row[: len(piece)] = piece
    spectra = fft.rfft(rows)
    spectra[1:] *= spectra[0]
    whole = np.zeros(2 * step + size, np.float32)
    for index, piece in enumerate(fft.irfft(spectra, size)[1:]):
        whole[index * step : index * step + size] += piece
    return whole


def reverberated(signal: Signal, response: Signal) -> Signal:
    """As long and as loud as the signal. The response's peak has no delay, so labels stay where they are."""
    peak = int(np.abs(response).argmax())
    heard = _convolved(signal, response[: peak + len(signal)])
    return _at_rms(heard[peak : peak + len(signal)], _rms(signal))


@final
class Effects:
    def __init__(self, settings: Augment, sounds: Mapping[str, Waveforms], rate: int) -> None:
        """`sounds` are the recordings of `settings.folders`."""
        self._settings, self._sounds, self._rate = settings, sounds, rate

    def apply(self, signal: Signal, random: np.random.Generator) -> Signal:
        reverb, noise = self._settings.reverb, self._settings.noise
        if reverb and random.random() < reverb.probability:
            signal = reverberated(signal, self._response(reverb, random))
        if noise and random.random() < noise.probability:
            signal = signal + self._noise(noise, signal, random)
        return signal * _amplitude(random.uniform(*self._settings.gain))

    def _response(self, reverb: Reverb, random: np.random.Generator) -> Signal:
        if not reverb.path:
            return made_up_room(random.uniform(*reverb.rt60), self._rate, random)
        rooms = self._sounds["reverb"]
        return rooms.read(int(random.integers(len(rooms.lengths))), 0, LONGEST_RESPONSE * self._rate)

    def _noise(self, noise: Noise, signal: Signal, random: np.random.Generator) -> Signal:
        for _ in range(_NOISE_TRIES):
            if (stretch := self._stretch(len(signal), random)).any():
                break
        return _at_rms(stretch, _rms(signal) * _amplitude(-random.uniform(*noise.snr)))

    def _stretch(self, samples: int, random: np.random.Generator) -> Signal:
        """From any place in any recording. One that is too short repeats."""
        noises = self._sounds["noise"]
        chosen = int(random.integers(len(noises.lengths)))
        length = int(noises.lengths[chosen])
        if length >= samples:
            first = int(random.integers(length - samples + 1))
            return noises.read(chosen, first, first + samples)
        return np.resize(np.roll(noises.read(chosen, 0, length), random.integers(length)), samples)


class Playback(NamedTuple):
    """A recording, and the speed at which it is played."""

    waveforms: Waveforms
    recording: int
    speed: int


def at_speed(count: Any, speed: Any) -> Any:
    """How many samples or frames so many become. Of numbers or arrays."""
    return count * OWN_SPEED // speed


@final
class Renderer:
    """A scene is a run of a clip's frames with one room, one noise and one gain."""

    def __init__(self, settings: Augment, sounds: Mapping[str, Waveforms], filterbank: Filterbank) -> None:
        self.filterbank = filterbank
        self._effects = Effects(settings, sounds, filterbank.rate)
        self._soxr = import_extra("soxr", "speech")

    def render(self, clip: Playback, frames: range, random: np.random.Generator) -> NDArray[np.float32]:
        bank = self.filterbank
        first, stop = bank.first_sample(frames.start), bank.first_sample(frames.stop - 1) + bank.length
        total = at_speed(int(clip.waveforms.lengths[clip.recording]), clip.speed)
        begin, end = max(0, first - _MARGIN) // OWN_SPEED * OWN_SPEED, min(stop + _MARGIN, total)
        signal = bank.frontend.in_steps(self._effects.apply(self._played(clip, begin, end), random))
        if dither := bank.frontend.dither:
            signal = signal + dither * random.standard_normal(len(signal), np.float32)
        if first < 0 or stop > total:  # without snip_edges
            before = max(0, -first)
            signal, begin = np.pad(signal, (before, max(0, stop - total)), "symmetric"), begin - before
        return bank.features(signal[first - begin : stop - begin])

    def _played(self, clip: Playback, begin: int, end: int) -> Signal:
        """`begin` and `end` count the samples at the clip's speed."""
        first, stop = begin * clip.speed // OWN_SPEED, -(-end * clip.speed // OWN_SPEED)
        signal = clip.waveforms.read(clip.recording, first, stop)
        if clip.speed != OWN_SPEED:
            signal = self._soxr.resample(signal, clip.speed, OWN_SPEED)
        return signal[: end - begin]
