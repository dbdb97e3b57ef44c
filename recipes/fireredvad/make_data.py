"""Split read speech by speaker and noise by fold, and mix noise into the held-out speech."""

import argparse
from pathlib import Path

import numpy as np
from mixing import read, split_noise, split_speakers, with_noise, write

UTTERANCES_A_SPEAKER = 12
SNR = -5  # decibels, in the held-out sets


def make_data(speech: Path, noise: Path, output: Path) -> None:
    noises, random = split_noise(noise, output / "noise"), np.random.default_rng(0)
    for split, speakers in split_speakers(speech, valid=2, test=2).items():
        for speaker in speakers:
            for path in sorted(speaker.rglob("*.opus"))[:UTTERANCES_A_SPEAKER]:
                samples, name = read(path), f"{path.stem}.wav"
                write(output / "clean" / split / name, samples)
                if split != "train":
                    drawn = read(noises[split][random.integers(len(noises[split]))])
                    noisy = with_noise(samples, drawn, SNR, during=slice(None))
                    write(output / "noisy" / split / name, noisy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder for each speaker")
    parser.add_argument("noise", type=Path, help="clips whose names start with their fold")
    parser.add_argument("output", type=Path)
    make_data(**vars(parser.parse_args()))
