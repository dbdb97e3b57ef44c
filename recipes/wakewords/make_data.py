"""Make labelled clips of wake words, other speech and noise, and held-out sets to measure a spotter on."""

import argparse
from collections.abc import Iterator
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

CLIP = 3 * RATE  # samples; about as long as the wake words' clips
SNR = 10  # decibels, during the held-out words


def split_clips(folder: Path) -> dict[str, list[Path]]:
    """The speakers are unknown. Runs of numbers stay together, in case one speaker's clips are neighbours."""
    splits: dict[str, list[Path]] = {"train": [], "valid": [], "test": []}
    for word in sorted(filter(Path.is_dir, folder.iterdir())):
        clips = sorted(word.glob("*.opus"))
        valid, test = len(clips) * 7 // 10, len(clips) * 8 // 10
        for split, own in zip(splits, (clips[:valid], clips[valid:test], clips[test:]), strict=True):
            splits[split] += own
    return splits


def other_speech(speech: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """All of it in clips, and a second of it between pauses, so that pauses are no sign of a wake word."""
    yield from np.array_split(speech, max(1, round(len(speech) / CLIP)))
    if len(speech) > 2 * CLIP:
        start, before = random.integers(len(speech) - RATE), random.integers(CLIP - RATE)
        alone = np.pad(speech[start : start + RATE], (before, CLIP - RATE - before))
        yield alone + random.normal(0, 3e-4, CLIP)


def with_halves_swapped(clip: np.ndarray) -> np.ndarray:
    """The same voice and sounds, but no wake word. It teaches the spotter to wait for the whole word."""
    start, middle, end = np.quantile(np.flatnonzero(is_active(clip)), [0, 0.5, 1]).astype(int)
    return np.concatenate([clip[:start], clip[middle:end], clip[start:middle], clip[end:]])


def babble(voices: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Syllables of one voice in a new order, which makes more near misses than the speech itself has."""
    voice, pieces = voices[random.integers(len(voices))], []
    for length in random.integers(RATE // 8, RATE // 3, 13):
        start = random.integers(max(1, len(voice) - length))
        piece = voice[start : start + length]
        edge = np.minimum(np.arange(len(piece)), np.arange(len(piece))[::-1])
        pieces.append(piece * np.minimum(1, edge / (RATE // 200)))  # a click would give the joins away
    return np.concatenate(pieces)


def make_data(wakewords: Path, speech: Path, more_speech: Path, noise: Path, output: Path) -> None:
    noises, random = split_noise(noise, output / "noise"), np.random.default_rng(0)
    add_other_speeds(output / "noise")
    speakers = split_speakers(speech, valid=2, test=7)
    for split, clips in split_clips(wakewords).items():
        labels, sounds = {}, list(map(read_noise, noises[split]))
        for path in clips:
            samples, key = read(path), f"{path.parent.name}-{path.stem}"
            if split != "train":
                drawn = sounds[random.integers(len(sounds))]
                samples = with_noise(samples, drawn, SNR, during=is_active(samples))
            write(output / split / "words" / f"{key}.wav", samples)
            labels[key] = path.parent.name
        recordings = [path for speaker in speakers[split] for path in speaker.rglob("*.opus")]
        recordings += more_speech.rglob("*.flac") if split == "train" else ()
        voices = []
        for path in sorted(recordings):
            samples = read(path)
            voices += [samples] if len(samples) > 2 * CLIP else []
            for number, part in enumerate(other_speech(samples, random) if split == "train" else [samples]):
                write(output / split / "speech" / f"{path.stem}-{number}.wav", part)
                labels[f"{path.stem}-{number}"] = NO_LABEL
        for number, path in enumerate(clips[::2] if split == "train" else ()):
            write(output / split / "swapped" / f"swapped-{number}.wav", with_halves_swapped(read(path)))
            labels[f"swapped-{number}"] = NO_LABEL
        for number in range(len(clips) if split == "train" and voices else 0):
            write(
                output / split / "babble" / f"babble-{number}.wav",
                babble(voices, np.random.default_rng(number)),
            )
            labels[f"babble-{number}"] = NO_LABEL
        for number, sound in enumerate(sounds if split == "train" else ()):
            write(output / split / "noise" / f"noise-{number}.wav", np.resize(sound, CLIP))
            labels[f"noise-{number}"] = NO_LABEL
        (output / f"{split}.labels").write_text("".join(f"{key} {labels[key]}\n" for key in labels), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wakewords", type=Path, help="a folder for each word")
    parser.add_argument("speech", type=Path, help="a folder for each speaker")
    parser.add_argument("more_speech", type=Path, help="FLAC files of other speakers, for training only")
    parser.add_argument("noise", type=Path, help="clips whose names start with their fold")
    parser.add_argument("output", type=Path)
    make_data(**vars(parser.parse_args()))
