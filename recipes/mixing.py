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


def read(path: Path) -> np.ndarray:
    with open_sound(str(path), False, path.parent) as sound:
        return soxr.resample(np.concatenate(list(sound.blocks()))[:, 0], sound.rate, RATE)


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


def active_power(speech: np.ndarray) -> float:
    """The mean over the frames within 25 dB of the loudest, so that pauses do not make the noise quieter."""
    powers = np.square(speech[: len(speech) // _FRAME * _FRAME]).reshape(-1, _FRAME).mean(1)
    return float(powers[powers >= powers.max() / 10**2.5].mean())


def with_noise(speech: np.ndarray, noise: np.ndarray, power: float) -> np.ndarray:
    """The noise is repeated or cut to the speech's length, and scaled to that mean power."""
    noise = np.resize(noise, len(speech))
    return speech + noise * np.sqrt(power / max(noise.var(), 1e-12))
