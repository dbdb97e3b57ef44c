"""Make the detector's audio: speech with pauses, noise and music, and held-out sets in harder conditions.

It writes SPLIT/speech, SPLIT/noise and SPLIT/music. A held-out split also has SPLIT/noisy and SPLIT/tones.
"""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import soxr
from melodies import tunes
from mixing import RATE, is_active, read, with_noise, write
from recordings import Recordings, gather
from scipy.signal import istft, stft
from sources import reporting_input_errors

from nnlm.formats.problems import BadUtterance

SCENE = 16 * RATE  # samples
PAUSES = 0.1, 3  # seconds, drawn on a log scale
LEVEL = 0.1  # of training audio, before augmentation's gain: 20 dB below full scale
SECONDS_A_VOICE = {"train": 700, "valid": 150, "test": 240}  # at most
SECONDS_A_TRACK = {"train": 300, "valid": 30, "test": 60}
TUNES = 450  # scenes of made-up music, for training
SNRS = 0, 15  # decibels, in the held-out sets
FORMANTS = 0.85, 1.25  # the factors by which they move
_FRAME = 512
_ENVELOPE = 30  # the cepstral coefficients that lie below any voice's period

# Frequencies, and the seconds on and off, of the signals of several telephone networks.
CALL_TONES = {
    "dial-america": ((350, 440), (1, 0)),
    "busy-america": ((480, 620), (0.5, 0.5)),
    "ring-america": ((440, 480), (2, 4)),
    "busy-europe": ((425,), (0.48, 0.48)),
    "congestion-europe": ((425,), (0.2, 0.2)),
    "busy-britain": ((400,), (0.375, 0.375)),
    "ring-britain": ((400, 450), (0.4, 0.2, 0.4, 2)),
    "busy-china": ((450,), (0.35, 0.35)),
    "fax": ((1100,), (0.5, 3)),
    "key-5": ((770, 1336), (0.1, 0.15)),
}


def at_level(samples: np.ndarray, level: float) -> np.ndarray:
    return samples * (level / max(samples[is_active(samples)].std(), 1e-9))


def phrases(speech: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Read speech has few long pauses, so a long recording is cut where it is quietest."""
    while len(speech) > 8 * RATE:
        first = random.integers(RATE, 5 * RATE)
        powers = np.square(speech[first : first + 2 * RATE]).reshape(20, -1).mean(1)
        phrase, speech = np.split(speech, [first + int((powers.argmin() + 0.5) * RATE / 10)])
        yield phrase
    yield speech


def in_another_voice(speech: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Move the formants but not the pitch, as no change of speed can. Sometimes imitate a denoiser."""
    *_, spectra = stft(np.pad(speech, (0, _FRAME)), nperseg=_FRAME)
    cepstra = np.fft.irfft(np.log(np.abs(spectra) + 1e-6), axis=0)
    cepstra[_ENVELOPE : 1 - _ENVELOPE] = 0
    envelopes, bins = np.fft.rfft(cepstra, axis=0).real, np.arange(len(spectra))
    moved = np.minimum(np.rint(bins / random.uniform(*FORMANTS)), bins[-1]).astype(int)
    spectra *= np.exp(envelopes[moved] - envelopes)
    if random.random() < 0.25:
        hiss = random.exponential(
            np.mean(np.abs(spectra) ** 2) / 10 ** random.uniform(0.5, 2.5), spectra.shape
        )
        spectra *= np.where(np.abs(spectra) ** 2 > hiss, 1, 0.03)
    return istft(spectra)[1][: len(speech)]


def room_tone(speech: np.ndarray, length: int, random: np.random.Generator) -> np.ndarray:
    """Noise like the recording's quietest frames, so that no change of background gives speech away."""
    frames = np.resize(speech, (max(1, len(speech) // _FRAME), _FRAME))
    quietest = frames[np.argsort(frames.std(1))[: 1 + len(frames) // 20]]
    spectrum = np.sqrt(np.mean(np.abs(np.fft.rfft(quietest * np.hanning(_FRAME))) ** 2, 0))
    size = 1 << length.bit_length()
    colour = np.interp(np.linspace(0, 1, size // 2 + 1), np.linspace(0, 1, len(spectrum)), spectrum + 1e-12)
    noise = np.fft.irfft(np.fft.rfft(random.standard_normal(size)) * colour)[:length]
    return noise * min(quietest.std(), speech.std() / 10) / noise.std()  # a tight cut has no quiet frame


def recordings_of(paths: list[Path], seconds: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """In random order, until they last so long."""
    left = seconds * RATE
    for index in random.permutation(len(paths)):
        with suppress(BadUtterance):  # some of the games' files are empty
            if left > 0 and (recording := read(paths[index])).any():
                left -= len(recording)
                yield recording


def with_pauses(recordings: Iterable[np.ndarray], varied: bool, random: np.random.Generator) -> np.ndarray:
    """One voice's phrases in a row. If they are `varied`, they differ in timbre and level."""
    parts = []
    for recording in recordings:
        for phrase in phrases(at_level(recording, LEVEL) if varied else recording, random):
            if varied and random.random() < 0.5:
                phrase = in_another_voice(phrase, random)
            if varied and random.random() < 0.3:
                phrase = phrase * 10 ** (random.uniform(-10, 2) / 20)
            half = int(np.exp(random.uniform(*np.log(PAUSES))) * RATE / 2)
            before, after = np.split(room_tone(phrase, 2 * half, random), 2)
            parts += [before, phrase, after]
    return np.concatenate(parts)


def scenes(samples: np.ndarray) -> list[np.ndarray]:
    return np.array_split(samples, max(1, round(len(samples) / SCENE)))


def sounding(path: Path) -> np.ndarray:
    """Without the silence that fills up a short sound's clip."""
    samples = read(path)
    active = np.flatnonzero(is_active(samples, 50))
    return samples[active[0] : active[-1] + 1]


def soundscape(sounds: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """A scene of sounds in a row. A short one comes several times, as steps or barks do."""
    parts = []
    while sum(map(len, parts)) < SCENE:
        sound = sounds[random.integers(len(sounds))]
        first = random.integers(max(1, len(sound) - 5 * RATE))
        sound = at_level(sound[first : first + 5 * RATE], LEVEL)
        for _ in range(random.integers(1, 4) if len(sound) < RATE else 1):
            parts += [sound, np.zeros(random.integers(RATE // 2))]
    return np.concatenate(parts)[:SCENE]


def crowd(speech: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """So many voices at once that none stands out."""
    voices = (speech[index] for index in random.integers(len(speech), size=random.integers(15, 40)))
    return at_level(sum(np.roll(np.resize(voice, SCENE), random.integers(SCENE)) for voice in voices), LEVEL)


def call_tone(frequencies: tuple[int, ...], cadence: tuple[float, ...]) -> np.ndarray:
    gate = np.repeat([1, 0] * (len(cadence) // 2), [round(seconds * RATE) for seconds in cadence])
    waves = np.sin(2 * np.pi * np.outer(frequencies, np.arange(SCENE) / RATE))
    return LEVEL * waves.sum(0) * np.resize(gate, SCENE)


def make_split(split: str, recordings: Recordings, output: Path, random: np.random.Generator) -> None:
    training, speech = split == "train", {}
    for voice, paths in recordings.speech.items():
        joined = with_pauses(recordings_of(paths, SECONDS_A_VOICE[split], random), training, random)
        speech |= {f"{voice}-{number:03}": np.float32(scene) for number, scene in enumerate(scenes(joined))}
    music = {}
    for track, path in enumerate(recordings.music):
        samples = read(path, SECONDS_A_TRACK[split])
        pieces = scenes(at_level(samples, LEVEL) if training else samples)
        music |= {f"music-{track:03}-{number:02}": piece for number, piece in enumerate(pieces)}
    if recordings.soundfont:
        made_up = filter(np.any, tunes(recordings.soundfont, TUNES, SCENE, random))
        music |= {f"tune-{number:03}": at_level(tune, LEVEL) for number, tune in enumerate(made_up)}
    sounds = [sound for sound in map(sounding, recordings.noise) if sound.any()]
    if training:  # there are few, so they also come at other speeds
        sounds += [soxr.resample(sound, RATE * 2 ** random.uniform(-1, 1), RATE) for sound in sounds * 2]
    noise = [soundscape(sounds, random) for _ in range(len(speech) // 3)]
    if training:
        steady = [sound for sound in sounds if len(sound) > 4 * RATE]
        noise += [np.resize(at_level(sound, LEVEL), SCENE) for sound in steady[::2]]
        noise += [crowd(list(speech.values()), random) for _ in range(len(noise) // 20)]
    folders = {"speech": speech, "music": music, "noise": {f"noise-{n:04}": s for n, s in enumerate(noise)}}
    if not training:
        tones = {name: call_tone(*signal) for name, signal in CALL_TONES.items()}
        folders["tones"] = tones | {path.stem: np.pad(read(path), RATE // 2) for path in recordings.tones}
        folders["noisy"], backgrounds = {}, [noise, noise, list(music.values())]
        for number, (key, scene) in enumerate(speech.items()):
            own = backgrounds[number % 3]
            background = own[random.integers(len(own))]
            folders["noisy"][key] = with_noise(scene, background, random.uniform(*SNRS), is_active(scene))
    for folder, files in folders.items():
        for key, samples in files.items():
            write(output / folder / f"{key}.wav", samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as run.sh describes it")
    parser.add_argument("unpacked", type=Path, help="a folder for the archives' files")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with reporting_input_errors():
        for seed, (name, own) in enumerate(gather(arguments.data, arguments.unpacked).items()):
            make_split(name, own, arguments.output / name, np.random.default_rng(seed))
