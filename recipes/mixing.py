"""What the speech recipes share: reading and writing samples, holding data out, and adding noise."""

import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import soxr

from nnlm.data.speech.sound import open_sound

RATE = 16000
_FRAME = RATE // 50


def read(path: Path, seconds: float = np.inf, mixed: bool = False) -> np.ndarray:
    """The first channel, or all of them `mixed`, up to so many seconds."""
    blocks, length = [np.empty(0, np.float32)], 0
    with open_sound(str(path), False, path.parent) as sound:
        for block in sound.blocks():
            blocks.append(block.mean(1) if mixed else block[:, 0])
            if (length := length + len(block)) >= seconds * sound.rate:
                break
        samples = np.concatenate(blocks)[: int(min(length, seconds * sound.rate))]
        return soxr.resample(samples, sound.rate, RATE)


def write(path: Path, samples: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((32767 * samples / max(1, np.abs(samples).max())).astype("<i2").tobytes())


def split_speakers(folder: Path, valid: int, test: int) -> dict[str, list[Path]]:
    """The speakers' folders in each split. The last by name are held out."""
    speakers, held_out = sorted(filter(Path.is_dir, folder.iterdir())), valid + test
    if len(speakers) <= held_out:
        sys.exit(f"{folder} needs a folder for each of at least {held_out + 1} speakers")
    return {"train": speakers[:-held_out], "valid": speakers[-held_out:-test], "test": speakers[-test:]}


def split_noise(folder: Path, training_folder: Path) -> dict[str, list[Path]]:
    """The clips in each split, which copies those for training. A name starts with its fold."""
    clips = sorted(folder.rglob("*.opus"))
    folds = sorted({path.name[0] for path in clips})
    if len(folds) < 3:
        sys.exit(f"{folder} needs clips of at least three folds")
    own = {"train": folds[:-2], "valid": folds[-2:-1], "test": folds[-1:]}
    splits = {split: [path for path in clips if path.name[0] in own[split]] for split in own}
    training_folder.mkdir(parents=True, exist_ok=True)
    for path in splits["train"]:
        shutil.copyfile(path, training_folder / f"{path.parent.name}-{path.name}")
    return splits


def is_active(samples: np.ndarray, decibels: float = 25) -> np.ndarray:
    """For each sample, whether its frame is within so many decibels of the loudest."""
    powers = np.square(np.pad(samples, (0, -len(samples) % _FRAME))).reshape(-1, _FRAME).mean(1)
    return np.repeat(powers >= powers.max() / 10 ** (decibels / 10), _FRAME)[: len(samples)]


def read_noise(path: Path) -> np.ndarray:
    """Without the silence that fills up a short sound's clip."""
    samples = read(path)
    return samples[is_active(samples, 40)]


def add_other_speeds(folder: Path) -> None:
    """Makes more of a few clips of noise. Every other copy runs backwards."""
    for path in sorted(folder.glob("*.opus")):
        for number, speed in enumerate((0.6, 0.8, 1.3, 1.7)):
            samples = soxr.resample(read_noise(path), speed * RATE, RATE)
            write(folder / f"{path.stem}-{speed}.wav", samples[::-1] if number % 2 else samples)


def with_noise(speech: np.ndarray, noise: np.ndarray, snr: float, during: np.ndarray | slice) -> np.ndarray:
    """The noise is repeated or cut to the speech's length. The ratio holds over the samples `during`."""
    noise = np.resize(noise, len(speech))
    return speech + noise * (speech[during].std() / noise[during].std() / 10 ** (snr / 20))
