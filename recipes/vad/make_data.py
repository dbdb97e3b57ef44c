"""Put pauses around read speech, split it by speaker and noise by fold, and add noise to what is held out."""

import argparse
from pathlib import Path

import numpy as np
from mixing import (
    RATE,
    add_other_speeds,
    is_active,
    read,
    read_noise,
    split_noise,
    split_speakers,
    with_noise,
    write,
)

LONGEST_PAUSE = 4  # seconds; read speech has few of its own
SNRS = 10, 0  # decibels, in the held-out sets


def with_pauses(speech: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Faint noise, since digital silence would give the pauses away."""
    padded = np.pad(speech, random.integers(LONGEST_PAUSE * RATE, size=2))
    return padded + random.normal(0, 1e-4, len(padded))


def make_data(speech: Path, noise: Path, output: Path) -> None:
    noises, random = split_noise(noise, output / "noise"), np.random.default_rng(0)
    add_other_speeds(output / "noise")
    for split, speakers in split_speakers(speech, valid=2, test=2).items():
        clips = [] if split == "train" else list(map(read_noise, noises[split]))
        for path in sorted(path for speaker in speakers for path in speaker.rglob("*.opus")):
            samples, name = with_pauses(read(path), random), f"{path.stem}.wav"
            write(output / "clean" / split / name, samples)
            for snr in SNRS if clips else ():
                drawn = np.concatenate([clips[index] for index in random.integers(len(clips), size=5)])
                noisy = with_noise(samples, drawn, snr, during=is_active(samples))
                write(output / f"{snr}dB" / split / name, noisy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder for each speaker")
    parser.add_argument("noise", type=Path, help="clips whose names start with their fold")
    parser.add_argument("output", type=Path)
    make_data(**vars(parser.parse_args()))
