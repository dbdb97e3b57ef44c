"""Make the corpora for a phrase, those of a first model's false alarms, and choose a threshold."""

import argparse
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zlib import crc32

import numpy as np
from background import Sources, minutes
from mixing import RATE, read, read_noise, write
from phonemes import accent, check_phrase, near_miss, plain_words, pronounce, vary
from scenes import LONGEST, Scenes, faded, spoken_part
from scipy.special import expit, logit
from sources import completing, reporting_input_errors
from voices import Kokoro, Piper, say_by_rule

import nnlm
from nnlm.data.speech.sources import audio_files
from nnlm.errors import InputError
from nnlm.formats.labels import NO_LABEL
from nnlm.formats.problems import BadUtterance
from nnlm.machine import usable_cores

Random = np.random.Generator
Maker = Callable[[Random], np.ndarray]

VERSION = 1  # of what the cache holds for all phrases
# For each synthesizer: how many utterances, and in how many scenes each is heard.
PHRASES = {"kokoro": (130, 9), "piper": (400, 3), "rule": (200, 3)}
NEAR_MISSES = {"kokoro": (30, 8), "piper": (400, 2)}
OTHER_WORDS = {"kokoro": (120, 5), "piper": (800, 1), "rule": (300, 1)}
REAL_SCENES = {"english": 3000, "speech": 1500, "pieces": 1500, "music": 400, "noise": 400}
OWN_SCENES = 1000  # at least, of a user's recordings of the phrase
FALSE_ALARMS = (200, 5)
LOWEST_THRESHOLD = 0.05


def each(job: Callable[[int, Random], object], count: int, name: str) -> list:
    """On all cores. The draws depend on the name and the number alone."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(
            pool.map(lambda n: job(n, np.random.default_rng([crc32(name.encode()), n])), range(count))
        )


class Clips:
    """Collects labelled clips in a folder, and turns them into a corpus of the encoder's features."""

    def __init__(self, folder: Path, scenes: Scenes) -> None:
        self.folder, self.scenes = folder, scenes
        shutil.rmtree(folder, ignore_errors=True)

    def add(self, label: str, name: str, count: int, make: Maker) -> None:
        each(lambda n, random: write(self.folder / label / f"{name}-{n}.wav", make(random)), count, name)

    def place(self, label: str, name: str, utterances: Sequence[np.ndarray], copies: int) -> None:
        def job(n: int, random: Random) -> None:
            write(
                self.folder / label / f"{name}-{n}.wav", self.scenes.around(utterances[n // copies], random)
            )

        each(job, len(utterances) * copies, name)

    def say(self, label: str, name: str, plan: dict[str, tuple[int, int]], makers: dict[str, Maker]) -> None:
        for voice, (count, copies) in plan.items():
            print(f"Synthesizing {count} of {name} by {voice}", file=sys.stderr)
            utterances = each(lambda _, random, make=makers[voice]: make(random), count, f"{name} by {voice}")
            self.place(label, f"{name}-{voice}", utterances, copies)

    def add_real(self, name: str, recordings: Sequence[np.ndarray], count: int) -> None:
        self.add(NO_LABEL, name, count, lambda random: self.scenes.running(recordings, random))

    def encode(self) -> None:
        encode(self.folder, folder_labels=True)


def encode(folder: Path, **options: object) -> None:
    nnlm.prepare_audio(folder, output=folder.with_suffix(".h5"), encoder="openwakeword", **options)


def encode_negatives(folder: Path) -> None:
    labels = folder.with_suffix(".labels")
    labels.write_text("".join(f"{path.stem} {NO_LABEL}\n" for path in folder.rglob("*.wav")), "utf-8")
    encode(folder, labels=labels)


def write_minutes(folder: Path, recordings: dict[str, list[Path]]) -> None:
    def job(number: int, _: Random) -> None:
        kind = list(recordings)[number]
        for count, samples in enumerate(minutes(recordings[kind])):
            write(folder / kind / f"{kind}-{count:03}.wav", samples)

    each(job, len(recordings), "")


def name_for(paths: Iterable[Path]) -> str:
    """Other recordings, or another version of the recipe, get another folder in the cache."""
    listing = [VERSION, *((path.name, path.stat().st_size) for path in paths)]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:12]


def make_shared(sources: Sources, kokoro: Kokoro, piper: Piper) -> Path:
    """What does not depend on the phrase is made once."""
    splits = {split: sources.recordings(split) for split in ("train", "threshold")}
    noise, words = sources.noise("train"), sources.words()
    paths = [path for split in splits.values() for kind in split.values() for path in kind]
    shared = sources.cache / f"shared-{name_for(paths + noise)}"
    if shared.exists():
        return shared
    long_words = sorted({word for word in words if len(word) > 5}) or words

    def text(random: Random) -> str:
        if random.random() < 0.4:
            return long_words[random.integers(len(long_words))]
        return " ".join(words[random.integers(len(words)) :][: random.integers(2, 4)])

    print("Preparing audio without the phrase. Later phrases reuse it", file=sys.stderr)
    with completing(shared) as folder:
        for number, path in enumerate(noise):
            write(folder / "train/noise" / f"noise-{number:03}.wav", read_noise(path))
        for split, recordings in splits.items():
            write_minutes(folder / split, recordings)
            encode_negatives(folder / split)
        scenes = Scenes(folder / "train")
        clips = Clips(folder / "negatives", scenes)
        for kind in "english", "speech", "music", "noise":
            clips.add_real(kind, getattr(scenes, kind), REAL_SCENES[kind])
        clips.add(
            NO_LABEL, "piece", REAL_SCENES["pieces"], lambda random: scenes.piece(scenes.speech, random)
        )
        clips.add_real("silence", [np.zeros(RATE, np.float32)], 50)
        makers = {
            "kokoro": lambda random: kokoro.say(pronounce(text(random), accent("en", random)), random),
            "piper": lambda random: piper.say(pronounce(text(random), accent("en", random)), random),
            "rule": lambda random: say_by_rule(text(random), accent("en", random), random),
        }
        clips.say(NO_LABEL, "other-words", OTHER_WORDS, makers)
        clips.encode()
        shutil.rmtree(clips.folder)
    return shared


def read_own(folder: Path | None) -> dict[Path, np.ndarray]:
    if folder is None:
        return {}
    if not folder.is_dir() or not (paths := list(audio_files(folder))):
        raise InputError(f"{folder} is not a folder with recordings")
    recordings = {}
    for path in paths:
        try:
            recordings[path] = read(path, mixed=True)
        except BadUtterance as error:
            raise InputError(f"{path}: {error}") from error
        if len(recordings[path]) < RATE // 5 or not recordings[path].any():
            raise InputError(f"{path} is silent, or shorter than 0.2 s")
    return recordings


def label_for(phrase: str) -> str:
    return plain_words(phrase).lower().replace("'", "").replace(" ", "_")


def make_clips(
    phrase: str,
    language: str,
    data: Path,
    cache: Path,
    output: Path,
    recordings: Path | None,
    negatives: Path | None,
) -> None:
    phonemes, label = check_phrase(phrase, language), label_for(phrase)
    print(
        f"The phrase is said as /{''.join(phonemes)}/. If that is wrong, spell it otherwise", file=sys.stderr
    )
    for folder in recordings, negatives:
        if folder and folder.resolve().is_relative_to(output.resolve()):
            raise InputError(f"{folder} lies in {output}, which is made anew. Move it elsewhere")
    own_phrases, own_negatives = read_own(recordings), list(read_own(negatives).values())
    for path, samples in own_phrases.items():
        if len(samples) > 5 * LONGEST:
            raise InputError(f"{path} is over 10 s long. Each recording should hold the phrase once")
    kokoro = Kokoro(data, cache)
    kokoro.symbols(phonemes)
    piper = Piper(data)
    shared = make_shared(Sources(data, cache), kokoro, piper)

    def said(random: Random) -> tuple[str, ...]:
        return pronounce(phrase, accent(language, random))

    shutil.rmtree(output, ignore_errors=True)
    clips = Clips(output / "phrase", Scenes(shared / "train"))
    makers = {
        "kokoro": lambda random: kokoro.say(vary(said(random), random), random),
        "piper": lambda random: piper.say(vary(said(random), random), random),
        "rule": lambda random: say_by_rule(phrase, accent(language, random), random),
    }
    clips.say(label, "phrase", PHRASES, makers)
    if own_phrases:
        utterances = list(map(spoken_part, own_phrases.values()))
        clips.place(label, "own-phrase", utterances, min(50, -(-OWN_SCENES // len(utterances))))
    for number, samples in enumerate(own_negatives):
        write(output / "own-negatives" / f"own-{number}.wav", samples)
        clips.add_real(f"own-negative-{number}", [samples], min(4 + len(samples) // LONGEST, 500))
    if own_negatives:
        encode_negatives(output / "own-negatives")
    clips.encode()

    clips = Clips(output / "near-misses", clips.scenes)
    makers = {
        "kokoro": lambda random: kokoro.say(vary(near_miss(said(random), random), random), random),
        "piper": lambda random: piper.say(vary(near_miss(said(random), random), random), random),
    }
    clips.say(NO_LABEL, "near-miss", NEAR_MISSES, makers)
    clips.encode()
    (output / "shared").symlink_to(shared.resolve())


def make_false_alarms(output: Path, reports: list[Path]) -> None:
    """The events that the first model was surest of, each in several new scenes."""
    events = [event for report in reports for event in json.loads(report.read_bytes())["detections"]]
    events = sorted(events, key=lambda event: -event["score"])[: FALSE_ALARMS[0]]
    folders = output / "shared/train", output / "own-negatives"
    paths = {path.stem: path for folder in folders for path in folder.rglob("*.wav")}
    stretches = []
    for event in events:
        end = int(RATE * min(event["end"] + 0.1, event["start"] + 0.6))
        stretches.append(faded(read(paths[event["key"]])[max(0, end - RATE * 8 // 5) : end]))
    clips = Clips(output / "false-alarms", Scenes(folders[0]))
    clips.place(NO_LABEL, "false-alarm", stretches, FALSE_ALARMS[1])
    clips.add_real("music", clips.scenes.music, 1)  # there may be no false alarms, but a corpus needs a clip
    clips.encode()


def choose_threshold(scores: Iterable[float], hours: float, per_hour: float = 1) -> float:
    """Halfway, in log-odds, between the last false alarm that the rate allows and the next."""
    allowed = int(hours * per_hour)
    ranked = [1.0, *sorted(scores, reverse=True), *[0.0] * (allowed + 1)]
    return float(expit(logit(np.clip(ranked[allowed : allowed + 2], 1e-7, 1 - 1e-7)).mean()))


def print_threshold(report: Path) -> None:
    found = json.loads(report.read_bytes())
    scores, hours = [event["score"] for event in found["detections"]], found["seconds"] / 3600
    threshold = max(LOWEST_THRESHOLD, choose_threshold(scores, hours))
    alarms = sum(score >= threshold for score in scores)
    print(
        f"Threshold {threshold:.4f}: {alarms} false alarms in {hours:.1f} hours of held-out audio",
        file=sys.stderr,
    )
    print(f"{threshold:.7f}")


def print_label(phrase: str, language: str) -> None:
    check_phrase(phrase, language)
    print(label_for(phrase))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)

    def job(name: str, function: Callable[..., None], *options: str) -> argparse.ArgumentParser:
        own = jobs.add_parser(name)
        own.set_defaults(function=function)
        for option in options:
            own.add_argument(f"--{option}", type=str if option in ("phrase", "language") else Path)
        return own

    job("label", print_label, "phrase", "language")
    job("clips", make_clips, "phrase", "language", "data", "cache", "output", "recordings", "negatives")
    job("false-alarms", make_false_alarms, "output").add_argument("reports", type=Path, nargs="+")
    job("threshold", print_threshold, "report")
    arguments = vars(parser.parse_args())
    with reporting_input_errors():
        arguments.pop("function")(**arguments)
