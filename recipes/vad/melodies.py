"""Random tunes on General MIDI's instruments. Solo lines pass for speech, and games' music has few."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soxr
from mixing import RATE

SCALES = (0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 2, 4, 7, 9)
INSTRUMENTS = np.arange(120)  # the last eight are sound effects
# Organs, overdriven guitars, strings, choirs, brass, reeds, pipes and synthesizers.
LEADS = np.r_[16:24, 29:31, 40:45, 52:55, 56:96, 109:112]
DRUMS, DRUM_CHANNEL, BEND_MIDDLE, MODULATION_STEPS = np.arange(35, 82), 9, 8192, 8


class Part:
    """One instrument. It walks up and down a scale, perhaps with slides and vibrato."""

    def __init__(self, synth, channel: int, notes: np.ndarray, random: np.random.Generator) -> None:
        self.synth, self.channel, self.notes, self.random = synth, channel, notes, random
        self.place, self.age = random.integers(len(notes)), 0
        self.activity, self.voices = random.uniform(0.15, 0.9), random.choice([1, 1, 1, 3])
        self.vibrato, self.slide = random.uniform(-1, 1, 2).clip(0) * (0.6, 2)  # semitones
        self.hertz = random.uniform(4, 7)

    def beat(self) -> None:
        if self.random.random() < self.activity:
            self.synth.notes_off(self.channel)
            self.place = np.clip(self.place + self.random.integers(-3, 4), 0, len(self.notes) - 1)
            self.age = 0  # seconds
            for note in self.notes[self.place :: 2][: self.voices] if self.random.random() < 0.8 else ():
                self.synth.noteon(self.channel, int(note), int(self.random.integers(60, 128)))

    def modulate(self, seconds: float) -> None:
        semitones = self.vibrato * np.sin(2 * np.pi * self.hertz * self.age)
        semitones -= self.slide * np.exp(-self.age / 0.1)
        self.synth.pitchbend(self.channel, int(BEND_MIDDLE * (1 + semitones / 3)))
        self.age += seconds


def tunes(soundfont: Path, count: int, length: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    try:
        from tinysoundfont import Synth
    except ImportError:
        raise SystemExit("This recipe needs a synthesizer: pip install --no-deps tinysoundfont") from None
    synth = Synth(gain=-10, samplerate=2 * RATE)  # it does not filter, so high notes would alias at RATE
    font = synth.sfload(str(soundfont))
    synth.program_select(DRUM_CHANNEL, font, 128, 0, is_drums=True)
    for _ in range(count):
        scale, key = SCALES[random.integers(len(SCALES))], random.integers(12)
        notes, parts = (np.arange(24, 96, 12)[:, None] + scale).ravel() + key, []
        for channel in range(random.integers(1, 5)):
            synth.program_select(channel, font, 0, int(random.choice(INSTRUMENTS if channel else LEADS)))
            synth.pitchbend_range(channel, 3)
            lowest = random.integers(30 if channel else 40, 66)
            parts.append(Part(synth, channel, notes[(notes >= lowest) & (notes < lowest + 20)], random))
        if random.random() < 0.4:
            parts.append(Part(synth, DRUM_CHANNEL, random.choice(DRUMS, 6), random))
        step, blocks = int(random.uniform(0.09, 0.3) * RATE / MODULATION_STEPS), []
        for number in range(-(-length // step)):
            for part in parts:
                if number % MODULATION_STEPS == 0:
                    part.beat()
                part.modulate(step / RATE)
            blocks.append(np.frombuffer(synth.generate_simple(2 * step), np.float32)[::2])  # the left channel
        for part in parts:
            synth.sounds_off(part.channel)
        yield soxr.resample(np.concatenate(blocks), 2 * RATE, RATE)[:length]
