"""Split read speech by speaker and noise by fold, and mix noise into the held-out speech."""

import argparse
from pathlib import Path

import numpy as np
from mixing import RATE, read, split_noise, split_speakers, with_noise, write

SNR = -5  # decibels, in the held-out sets


def make_data(speech: Path, noise: Path, output: Path, utterances: int, pause: int) -> None:
    noises, random = split_noise(noise, output / "noise"), np.random.default_rng(0)
    for split, speakers in split_speakers(speech, valid=2, test=2).items():
        for speaker in speakers:
            for path in sorted(speaker.rglob("*.opus"))[:utterances]:
                samples, name = read(path), f"{path.stem}.wav"
                if pause:  # of faint noise, since digital silence would give it away
                    samples = np.pad(samples, random.integers(pause * RATE, size=2))
                    samples += random.normal(0, 1e-4, len(samples))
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
    parser.add_argument("--utterances", type=int, default=12, help="of each speaker")
    parser.add_argument("--pause", type=int, default=0, help="the most seconds to add at each end")
    make_data(**vars(parser.parse_args()))
