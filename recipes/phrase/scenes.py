"""Puts speech into clips of one length, with a room, other sounds and a microphone.

`data.augment` would do so anew in each epoch. Here each clip is encoded once, and an epoch takes seconds.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soxr
from mixing import RATE, is_active, read
from scipy.signal import lfilter

from nnlm.data.augment.effects import Effects, amplitude, at_rms
from nnlm.data.augment.settings import Augment

CLIP = 32 * 1280  # samples, in frames of the encoder
LONGEST = 2 * RATE  # of the speech in it
_TAIL = RATE * 3 // 10  # after the speech, in which the model may make up its mind
_ROOM = Effects(Augment(reverb={"rt60": (0.15, 0.8), "probability": 0.5}), {}, RATE)
_MICROPHONE = Effects(Augment(equalizer={"probability": 0.7}, clipping={"probability": 0.05}), {}, RATE)


def excerpt(recordings: Sequence[np.ndarray], length: int, random: np.random.Generator) -> np.ndarray:
    """From any place of any of them. One that is too short repeats."""
    recording = recordings[random.integers(len(recordings))]
    if len(recording) < length:
        return np.resize(np.roll(recording, random.integers(len(recording))), length)
    return recording[random.integers(len(recording) - length + 1) :][:length]


def faded(samples: np.ndarray) -> np.ndarray:
    """A click would give a cut away."""
    edge = np.minimum(np.arange(len(samples)), np.arange(len(samples))[::-1])
    return samples * np.minimum(1, edge / (RATE // 50), dtype=np.float32)


class Scenes:
    def __init__(self, folder: Path) -> None:
        """The folder has one for each kind of sound."""
        self.english, others, self.music, self.noise = (
            [read(path) for path in sorted((folder / kind).iterdir())]
            for kind in ("english", "speech", "music", "noise")
        )
        self.speech = self.english + others

    def around(self, words: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The words at any place, at times with other speech before or after them."""
        words = soxr.resample(words, RATE * random.uniform(0.9, 1.1), RATE)[: CLIP - _TAIL - 1]
        latest = CLIP - _TAIL - len(words)
        start = random.integers(min(latest - 1, max(0, RATE - len(words))), latest)
        clip, end = np.zeros(CLIP, np.float32), start + len(words)
        clip[start:end] = at_rms(words, 1)
        before, after = (random.uniform(0.05, 0.5, 2) * RATE).astype(int)
        for side in clip[: max(0, start - before)], clip[end + after :]:
            if len(side) and random.random() < 0.2:
                side[:] = at_rms(faded(excerpt(self.speech, len(side), random)), random.uniform(0.4, 1.2))
        return self._heard(clip, random)

    def running(self, recordings: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
        """A clip that is filled with a stretch of one of the recordings."""
        speed = random.uniform(0.82, 1.2)
        clip = soxr.resample(excerpt(recordings, int(CLIP * speed) + 8, random), RATE * speed, RATE)
        return self._heard(at_rms(clip[:CLIP], 0.8), random, quiet_share=0.5)

    def piece(self, recordings: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
        """As short as a phrase, so that the pauses around one are no sign of it."""
        return self.around(faded(excerpt(recordings, int(random.uniform(0.4, 1.3) * RATE), random)), random)

    def _heard(self, clip: np.ndarray, random: np.random.Generator, quiet_share: float = 0.15) -> np.ndarray:
        """The speech in the clip has an RMS of about 1."""
        clip = _ROOM.apply(clip, random)
        if random.random() > quiet_share:
            kind = random.choice(3, p=[0.7, 0.15, 0.15])
            sounds, least_snr = ((self.noise, 0), (self.music, 3), (self.speech, 10))[kind]
            speed = random.uniform(0.7, 1.4)
            sound = soxr.resample(excerpt(sounds, int(CLIP * speed) + 8, random), RATE * speed, RATE)[:CLIP]
            clip = clip + at_rms(sound, amplitude(-random.uniform(least_snr, 20)))
        if random.random() < 0.9:  # the rest may have digital silence, as a stream has at its start
            hiss = lfilter([1], [1, -random.uniform(0, 0.99)], random.standard_normal(CLIP)).astype(
                np.float32
            )
            clip = clip + at_rms(hiss, amplitude(-random.uniform(15, 55)))
        return _MICROPHONE.apply(clip, random) * amplitude(random.uniform(-45, -14))


def spoken_part(samples: np.ndarray) -> np.ndarray:
    """Of a recording of the phrase: its loudest two seconds, without the pauses at their ends."""
    energy = np.cumsum(np.square(samples, dtype=np.float64))
    start = np.argmax(energy[LONGEST:] - energy[:-LONGEST]) if len(samples) > LONGEST else 0
    samples = samples[start:][:LONGEST]
    active = np.flatnonzero(is_active(samples, 30))
    return samples[max(0, active[0] - RATE // 20) : active[-1] + RATE // 20]
