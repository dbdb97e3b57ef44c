"""Split read speech by speaker and noise by fold, and mix noise into the held-out speech."""

import argparse
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import soxr

from nnlm.data.speech.sound import open_sound

RATE = 16000
UTTERANCES_A_SPEAKER = 12
SNR = -5  # decibels, in the held-out sets


def read(path: Path) -> np.ndarray:
    with open_sound(str(path), False, path.parent) as sound:
        return soxr.resample(np.concatenate(list(sound.blocks()))[:, 0], sound.rate, RATE)


def write(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((32767 * samples / max(1, np.abs(samples).max())).astype("<i2").tobytes())


def with_noise(speech: np.ndarray, noise: np.ndarray) -> np.ndarray:
    noise = np.resize(noise, len(speech))
    return speech + noise * (speech.std() / noise.std() / 10 ** (SNR / 20))


def make_data(speech: Path, noise: Path, output: Path) -> None:
    speakers, noises = sorted(filter(Path.is_dir, speech.iterdir())), sorted(noise.rglob("*.opus"))
    folds, random = sorted({path.name[0] for path in noises}), np.random.default_rng(0)
    if len(speakers) < 5 or len(folds) < 3:
        sys.exit(f"this needs five speakers in {speech}, and three folds in {noise}")
    held_out = {"valid": folds[-2], "test": folds[-1]}
    for folder in "noise", "clean/train", "clean/valid", "clean/test", "noisy/valid", "noisy/test":
        (output / folder).mkdir(parents=True, exist_ok=True)
    for path in noises:
        if path.name[0] not in held_out.values():
            shutil.copyfile(path, output / "noise" / f"{path.parent.name}-{path.name}")
    for split, own in {"train": speakers[:-4], "valid": speakers[-4:-2], "test": speakers[-2:]}.items():
        fold = [path for path in noises if path.name[0] == held_out.get(split)]
        for speaker in own:
            for path in sorted(speaker.rglob("*.opus"))[:UTTERANCES_A_SPEAKER]:
                samples, name = read(path), f"{path.stem}.wav"
                write(output / "clean" / split / name, samples)
                if fold:
                    noisy = with_noise(samples, read(fold[random.integers(len(fold))]))
                    write(output / "noisy" / split / name, noisy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder for each speaker")
    parser.add_argument("noise", type=Path, help="clips whose names start with their fold")
    parser.add_argument("output", type=Path)
    make_data(**vars(parser.parse_args()))
