"""Measure wake words on real clips in noise, and on speech and music that no part of the recipe has heard.

A model is WORD=FILE.tflite, WORD=openwakeword:NAME or WORD=microwakeword:NAME, where WORD is a folder of
wakewords.tar and NAME one of those projects' published models. A file is taken at 0.5, as a device takes it.
A published model gets its threshold as the recipe's models do. microWakeWord needs pymicro-wakeword.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path

import h5py
import numpy as np
from background import Sources
from make_data import choose_threshold, encode, name_for, write_minutes
from mixing import RATE, is_active, read, read_noise, with_noise, write
from pyopen_wakeword import Model, OpenWakeWord
from sources import completing, find, reporting_input_errors

from nnlm.detection.scoring import Counts
from nnlm.errors import InputError

SNR = 10  # decibels, during the words
PAUSE = 2  # seconds after an alarm in which no other counts, as in Home Assistant
COLUMNS = (
    "Word",
    "Model",
    "Missed",
    "Missed, %",
    "False alarms an hour",
    "Fired on other words",
    "Missed at the test's own one an hour, %",
)
Listener = Callable[[Path], list[np.ndarray]]  # a folder's probabilities, for each of its recordings


def make_audio(sources: Sources) -> Path:
    if not (sources.data / "wakewords.tar").exists():
        raise InputError(f"{sources.data} lacks wakewords.tar, which has a folder of clips for each word")
    splits = {split: sources.recordings(split) for split in ("threshold", "test")}
    clips, noise = find(sources.archive("wakewords.tar")), sources.noise("test")
    paths = [path for split in splits.values() for kind in split.values() for path in kind]
    audio = sources.cache / f"test-{name_for(paths + clips + noise)}"
    if audio.exists():
        return audio
    with completing(audio) as folder:
        sounds, random = list(map(read_noise, noise)), np.random.default_rng(0)
        for path in clips:
            # The noise starts early, since a model needs time to fill its window.
            samples = np.pad(read(path), (3 * RATE // 2, RATE // 2))
            noisy = with_noise(samples, sounds[random.integers(len(sounds))], SNR, is_active(samples))
            write(folder / "words" / path.parent.name.replace(" ", "-") / f"{path.stem}.wav", noisy)
        for split, recordings in splits.items():
            write_minutes(folder / split, recordings)
        for part in [*(folder / "words").iterdir(), *(folder / split for split in splits)]:
            encode(part)
    return audio


def open_wake_word(model: OpenWakeWord) -> Listener:
    """The model runs in Home Assistant's library. nnlm's features are that library's, and faster to make."""

    def listen(folder: Path) -> list[np.ndarray]:
        with h5py.File(folder.with_suffix(".h5")) as corpus:
            recordings = np.split(corpus["features/data"][:], corpus["features/offsets"][1:-1])
        tracks = []
        for frames in recordings:
            model.reset()
            heard = [p for frame in frames for p in model.process_streaming(frame[None, None, None])]
            tracks.append(np.pad(heard, (len(frames) - len(heard), 0)))
        return tracks

    return listen


def micro_wake_word(name: str) -> Listener:
    import pymicro_wakeword as micro

    model = micro.MicroWakeWord.from_builtin(micro.Model(name))

    def track(path: Path) -> np.ndarray:
        model.reset()
        samples = np.rint(read(path) * 32768).clip(-32768, 32767).astype("<i2")
        frames = micro.MicroWakeWordFeatures().process_streaming(samples.tobytes())
        heard = np.array([model.process_streaming_prob(frame) for frame in frames])
        return np.pad(heard, (0, -len(heard) % 8)).reshape(-1, 8).max(axis=1)  # 80 ms, like the others

    return lambda folder: list(map(track, sorted(folder.rglob("*.wav"))))


def alarms(tracks: list[np.ndarray]) -> np.ndarray:
    """The peaks of the probabilities, highest first. Those at or above a threshold are its alarms."""
    peaks, reach = [], round(PAUSE / 0.08)
    for track in tracks:
        free = np.ones(len(track), bool)
        for frame in np.argsort(-track, kind="stable"):
            if free[frame]:
                peaks.append(track[frame])
                free[max(0, frame - reach + 1) : frame + reach] = False
    return np.sort(peaks)[::-1]


@cache
def hours(folder: Path) -> float:
    return sum(path.stat().st_size - 44 for path in folder.rglob("*.wav")) / 2 / RATE / 3600


def measure(word: str, model: str, audio: Path, words: list[str]) -> str:
    project, _, name = model.partition(":")
    if project == "microwakeword":
        listen = micro_wake_word(name)
    elif project == "openwakeword":
        listen = open_wake_word(OpenWakeWord.from_builtin(Model(name)))
    else:
        listen, project = open_wake_word(OpenWakeWord.from_model(model)), ""
    threshold = 0.5
    if project:
        threshold = choose_threshold(alarms(listen(audio / "threshold")), hours(audio / "threshold"))
    best = {
        each: np.array([track.max() for track in listen(audio / "words" / each)]) for each in {word, *words}
    }
    own, others = best.pop(word), np.concatenate([[], *best.values()])
    false, length = alarms(listen(audio / "test")), hours(audio / "test")
    rates = Counts(len(own), int(sum(own > threshold)), int(sum(false > threshold))).rates(3600 * length)

    def with_interval(name: str) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(
            *(getattr(rates, name + end) for end in ("", "_low", "_high"))
        )

    cells = [
        word,
        model if project else Path(model).name,
        f"{rates.misses} of {len(own)}",
        with_interval("miss_rate"),
        with_interval("false_alarms_per_hour"),
        f"{sum(others > threshold)} of {len(others)}",
        f"{100 * np.mean(own <= false[int(length)]):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(data: Path, cache: Path, models: list[str], words: list[str] | None) -> None:
    pairs = [model.partition("=")[::2] for model in models]
    for _, model in pairs:
        if not model.startswith(("openwakeword:", "microwakeword:")) and not Path(model).is_file():
            raise InputError(f"{model!r} is not a file. Give WORD=FILE.tflite")
    audio = make_audio(Sources(data, cache))
    known = sorted(path.stem for path in audio.glob("words/*.h5"))
    if unknown := {*(word for word, _ in pairs), *(words or ())} - {*known}:
        raise InputError(f"There are no clips of {min(unknown)}, only of {', '.join(known)}")
    for split in "threshold", "test":
        print(
            f"Hours of {split} audio:",
            *(f"{kind.name} {hours(kind):.2f}" for kind in sorted((audio / split).iterdir())),
        )
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for word, model in pairs:
        print(measure(word, model, audio, words or known), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for run.sh, and with wakewords.tar")
    parser.add_argument("models", nargs="+", metavar="WORD=MODEL")
    parser.add_argument("--cache", type=Path, required=True, help="where to keep the test audio")
    parser.add_argument("--words", nargs="+", help="listen only to these other words, as during development")
    with reporting_input_errors():
        main(**vars(parser.parse_args()))
