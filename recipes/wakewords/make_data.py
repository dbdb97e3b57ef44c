"""Make labelled clips of wake words and other speech, and held-out sets to measure a spotter on."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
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

from nnlm.formats.labels import NO_LABEL

SNR = 10  # decibels, during the held-out words

Example = tuple[str, str, np.ndarray, str]  # its folder, key, samples and label


def split_clips(folder: Path) -> dict[str, list[Path]]:
    """The speakers are unknown. Runs of numbers stay together, in case one speaker's clips are neighbours."""
    splits: dict[str, list[Path]] = {"train": [], "valid": [], "test": []}
    for word in sorted(filter(Path.is_dir, folder.iterdir())):
        clips = sorted(word.glob("*.opus"))
        valid, test = len(clips) * 7 // 10, len(clips) * 8 // 10
        for split, own in zip(splits, (clips[:valid], clips[valid:test], clips[test:]), strict=True):
            splits[split] += own
    return splits


def with_halves_swapped(clip: np.ndarray) -> np.ndarray:
    """The same voice and sounds, but no wake word. It teaches the spotter to wait for the whole word."""
    start, middle, end = np.quantile(np.flatnonzero(is_active(clip)), [0, 0.5, 1]).astype(int)
    return np.concatenate([clip[:start], clip[middle:end], clip[start:middle], clip[end:]])


def babble(voices: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Syllables of one voice in a new order, which makes more near misses than the speech itself has."""
    voice, pieces = voices[random.integers(len(voices))], []
    for length in random.integers(RATE // 8, RATE // 3, 130):
        start = random.integers(max(1, len(voice) - length))
        piece = voice[start : start + length]
        edge = np.minimum(np.arange(len(piece)), np.arange(len(piece))[::-1])
        pieces.append(piece * np.minimum(1, edge / (RATE // 200)))  # a click would give the joins away
    return np.concatenate(pieces)


def trimmed(clip: np.ndarray) -> np.ndarray:
    """Most of a clip is a pause, which would take most of the encoder's time."""
    start, end = np.flatnonzero(is_active(clip))[[0, -1]]
    return clip[max(0, start - RATE // 5) : end + RATE // 5]


def word_examples(
    split: str, clips: list[Path], noises: list[np.ndarray], random: np.random.Generator
) -> Iterator[Example]:
    for number, path in enumerate(clips):
        samples = read(path)
        if split != "train":
            drawn = noises[random.integers(len(noises))]
            samples = with_noise(samples, drawn, SNR, during=is_active(samples))
        else:
            samples = trimmed(samples)
            if number % 2 == 0:
                yield "words", f"swapped-{number}", with_halves_swapped(samples), NO_LABEL
        yield "words", f"{path.parent.name}-{path.stem}", samples, path.parent.name


def speech_examples(split: str, recordings: list[Path], random: np.random.Generator) -> Iterator[Example]:
    voices = []
    for path in sorted(recordings):
        samples = read(path)
        voices += [samples] if len(samples) > 6 * RATE else []
        yield "speech", path.stem, samples, NO_LABEL
    for number in range(len(voices) // 2 if split == "train" else 0):
        yield "speech", f"babble-{number}", babble(voices, random), NO_LABEL


def make_data(wakewords: Path, speech: Path, more_speech: Path, noise: Path, output: Path) -> None:
    noises, random = split_noise(noise, output / "noise"), np.random.default_rng(0)
    add_other_speeds(output / "noise")
    speakers = split_speakers(speech, valid=2, test=7)
    for split, clips in split_clips(wakewords).items():
        recordings = [path for speaker in speakers[split] for path in speaker.rglob("*.opus")]
        recordings += more_speech.rglob("*.flac") if split == "train" else ()
        words, lines = (
            word_examples(split, clips, list(map(read_noise, noises[split])), random),
            defaultdict(list),
        )
        for folder, key, samples, label in chain(
            words, speech_examples(split, recordings, np.random.default_rng(1))
        ):
            write(output / split / folder / f"{key}.wav", samples)
            lines[folder].append(f"{key} {label}\n")
        for folder in lines if split == "train" else ():
            (output / f"train-{folder}.labels").write_text("".join(lines[folder]), "utf-8")
        (output / f"{split}.labels").write_text("".join(chain(*lines.values())), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wakewords", type=Path, help="a folder for each word")
    parser.add_argument("speech", type=Path, help="a folder for each speaker")
    parser.add_argument("more_speech", type=Path, help="FLAC files of other speakers, for training only")
    parser.add_argument("noise", type=Path, help="clips whose names start with their fold")
    parser.add_argument("output", type=Path)
    make_data(**vars(parser.parse_args()))
