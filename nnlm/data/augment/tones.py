"""Sounds that are not speech, made up from nothing. Their level is arbitrary."""

from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.augment.channel import Waveform, filter_frequencies, filtered
from nnlm.data.augment.settings import ToneKind

# Each has its frequencies, and its seconds on and off in turn.
_CALL_TONES = (
    ((350, 440), (1, 0)),  # North America: dial, busy, congestion, ringing
    ((480, 620), (0.5, 0.5)),
    ((480, 620), (0.25, 0.25)),
    ((440, 480), (2, 4)),
    ((425,), (1, 0)),  # most of Europe, and many other countries
    ((425,), (0.5, 0.5)),
    ((425,), (0.25, 0.25)),
    ((425,), (1, 4)),
    ((425,), (0.2, 0.2, 0.6, 1)),  # Italy: dial
    ((440,), (0.5, 0.5)),  # France: busy, ringing
    ((440,), (1.5, 3.5)),
    ((350, 450), (1, 0)),  # Britain: dial, busy, ringing
    ((400,), (0.375, 0.375)),
    ((400, 450), (0.4, 0.2, 0.4, 2)),
    ((400, 425, 450), (0.4, 0.2, 0.4, 2)),  # Australia: ringing
    ((375, 400, 425), (1, 0)),  # India: dial, busy
    ((400,), (0.75, 0.75)),
    ((400,), (0.5, 0.5)),  # Japan: busy, ringing
    ((384, 400, 416), (1, 2)),
    ((450,), (0.35, 0.35)),  # China: busy, ringing
    ((450,), (1, 4)),
    ((1400, 2060, 2450, 2600), (0.1, 0.1)),  # a receiver left off the hook
    ((1100,), (0.5, 3)),  # a fax calls, and one answers
    ((2100,), (3, 1)),
)
_DTMF_ROWS, _DTMF_COLUMNS = (697, 770, 852, 941), (1209, 1336, 1477, 1633)
_SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 2, 4, 7, 9))  # major, minor, pentatonic
_TABLE_BITS = 14  # of the phase, which leaves the errors 80 dB down
_SINE = np.sin(2 * np.pi * np.arange(1 << _TABLE_BITS) / (1 << _TABLE_BITS)).astype(np.float32)
_MOST_HARMONICS = 16
_LONGEST = 6  # seconds, after which a sound repeats


@final
class Synthesizer:
    """Each kind of tone is a method, which makes about `samples` samples or one turn of a pattern."""

    def __init__(self, samples: int, rate: int, random: np.random.Generator) -> None:
        self._wanted, self._samples = samples, min(samples, _LONGEST * rate)
        self._rate, self._random = rate, random

    def make(self, kind: ToneKind) -> Waveform:
        method: Callable[[], Waveform] = getattr(self, f"_{kind}")
        sound = method()
        start = int(self._random.integers(len(sound)))
        return np.tile(sound, -(-(start + self._wanted) // len(sound)))[start : start + self._wanted]

    def _call(self) -> Waveform:
        pitches, cadence = self._one_of(_CALL_TONES)
        detuning, pace = self._random.uniform(0.97, 1.03), self._random.uniform(0.9, 1.1)
        return self._bursts([np.multiply(pitches, detuning)], np.multiply(cadence, pace), _SINE)

    def _dtmf(self) -> Waveform:
        keys = [(self._one_of(_DTMF_ROWS), self._one_of(_DTMF_COLUMNS)) for _ in range(10)]
        return self._bursts(keys, self._random.uniform(0.04, self._spread(0.06, 0.5), 2 * len(keys)), _SINE)

    def _beep(self) -> Waveform:
        pitches = [[self._spread(200, 4000)] for _ in range(self._random.integers(1, 4))]
        cadence = np.tile([self._spread(0.04, 1), self._spread(0.02, 0.5)], self._random.integers(1, 5))
        cadence[-1] += self._random.uniform(0, 1)
        return self._bursts(pitches, cadence, self._timbre(np.max(pitches)))

    def _sweep(self) -> Waveform:
        ends = self._spread(60, self._rate / 2), self._spread(60, self._rate / 2)
        hertz = np.geomspace(*ends, round(self._spread(0.1, 4) * self._rate), dtype=np.float32)
        return self._oscillator(hertz, self._timbre(max(ends)))

    def _siren(self) -> Waveform:
        """It wails, yelps, or jumps between two pitches."""
        low, ratio, period = self._spread(350, 1000), self._spread(1.2, 2.5), self._spread(0.15, 5)
        swing = np.sin(np.linspace(0, 2 * np.pi, round(period * self._rate), dtype=np.float32))
        swing = np.sign(swing) if self._random.random() < 0.3 else swing
        turns = max(1, self._samples // len(swing))
        hertz = np.tile(low * (1 + (ratio - 1) * (swing + 1) / 2), turns)
        return self._oscillator(hertz, self._timbre(low * ratio))

    def _hum(self) -> Waveform:
        """The mains, or a motor. Its pitch is whole, so one second repeats without a click."""
        pitch = self._one_of((50, 60, 100, 120, round(self._spread(30, 400))))
        return self._oscillator(np.full(self._rate, pitch), self._timbre(pitch, sine_share=0))

    def _melody(self) -> Waveform:
        """One to four voices in a scale. Their notes are held, or fade as if plucked."""
        random, scale = self._random, np.array(self._one_of(_SCALES))
        beat, tonic = round(self._spread(0.08, 0.6) * self._rate), self._spread(110, 700)
        lengths = beat * random.choice([1, 1, 2, 4], self._samples // beat + 1)
        lengths = lengths[np.cumsum(lengths) - lengths < self._samples]
        time = np.arange(lengths.max(), dtype=np.float32) / self._rate
        shape = np.minimum(time / self._spread(0.002, 0.1), 1) * np.exp(-time * self._spread(0.2, 15))
        envelope = np.concatenate([shape[:length] for length in lengths])
        wobble = np.sin(np.arange(len(envelope), dtype=np.float32) * (self._spread(25, 45) / self._rate))
        vibrato = 1 + wobble * self._one_of((0, 0, 0.005, 0.02))
        tune, sound = np.cumsum(random.integers(-2, 3, len(lengths))).clip(-7, 10), np.zeros_like(envelope)
        for interval in (0, -len(scale), 2, 4)[: random.integers(1, 5)]:
            octave, degree = np.divmod(tune + interval, len(scale))
            notes = (tonic * 2 ** (octave + scale[degree] / 12)).astype(np.float32)
            sound += self._oscillator(np.repeat(notes, lengths) * vibrato, self._timbre(notes.max()))
        return np.asarray(sound * envelope)

    def _noise(self) -> Waveform:
        """Its colour lies between brown and blue."""
        gains = filter_frequencies(self._rate).clip(50) ** self._random.uniform(-1, 0.5)
        return filtered(self._random.random(self._samples, np.float32) - 0.5, gains)

    def _bursts(self, chords: Sequence[Any], cadence: NDArray[np.float64], timbre: Waveform) -> Waveform:
        """Play the chords in turn. `cadence` has the seconds of each burst, and of the gap after it."""
        pieces = []
        for index, (on, off) in enumerate(np.rint(cadence * self._rate).astype(int).reshape(-1, 2)):
            length = on if off else max(on, self._samples)
            waves = [
                self._oscillator(np.full(length, pitch), timbre) for pitch in chords[index % len(chords)]
            ]
            pieces += [np.sum(waves, axis=0), np.zeros(off, np.float32)]
        return np.concatenate(pieces)

    def _oscillator(self, hertz: NDArray[Any], timbre: Waveform) -> Waveform:
        """`hertz` has the pitch at each sample. The phase is a 32-bit integer, which wraps by itself."""
        steps = (np.minimum(hertz, 0.49 * self._rate) * (2**32 / self._rate)).astype(np.uint32)
        return timbre.take(np.cumsum(steps, dtype=np.uint32) >> (32 - _TABLE_BITS))

    def _timbre(self, highest_pitch: float, sine_share: float = 0.3) -> Waveform:
        """One period of a wave, with no harmonic above half the sample rate."""
        count = min(int(self._rate / 2 / highest_pitch), _MOST_HARMONICS)
        if count < 2 or self._random.random() < sine_share:
            return _SINE
        spectrum = np.zeros(count + 1, np.complex64)
        spectrum[1:] = self._random.uniform(0.3, 1, count) * np.arange(1, count + 1) ** -self._spread(
            0.5, 2.5
        )
        spectrum[2::2] *= self._random.random() < 0.7  # a square wave has only odd harmonics
        return np.fft.irfft(spectrum, len(_SINE), norm="forward").astype(np.float32)

    def _spread(self, lowest: float, highest: float) -> float:
        """Draw a number whose logarithm is uniform."""
        return float(lowest * (highest / lowest) ** self._random.random())

    def _one_of(self, choices: Sequence[Any]) -> Any:
        return choices[int(self._random.integers(len(choices)))]
