"""Compare a detector with Silero VAD: frame AUC in several conditions, false alarms, and CPU time."""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soxr
from mixing import RATE, read
from numpy.lib.stride_tricks import sliding_window_view
from pretrained import one_thread_session
from scipy.stats import mannwhitneyu

import nnlm
from nnlm.data.augment.channel import TELEPHONE_RATE, companded
from nnlm.data.speech.frontend import INT16_SCALE
from nnlm.formats.labels import read_regions

BLOCK, CONTEXT = 512, 64  # samples at 16 kHz: Silero's frame, and what it reads before that
FRAMES_AT_ONCE = 512  # as in its own code for whole recordings
THRESHOLD = 0.5  # both detectors' default
TURNS = 7

Probabilities = Callable[[np.ndarray, int], np.ndarray]  # from whole blocks and their rate to each P(speech)


def silero_frames(samples: np.ndarray, rate: int) -> np.ndarray:
    block, context = BLOCK * rate // RATE, CONTEXT * rate // RATE
    return sliding_window_view(np.pad(samples, (context, 0)), context + block)[::block]


def block_by_block(path: Path) -> Probabilities:
    """Of a file with Silero's signature."""
    session = one_thread_session(path)

    def live(samples: np.ndarray, rate: int) -> np.ndarray:
        state, sr, found = np.zeros((2, 1, 128), np.float32), np.array(rate), []
        for frame in silero_frames(samples, rate):
            value, state = session.run(None, {"input": frame[None], "state": state, "sr": sr})
            found.append(value)
        return np.ravel(found)

    return live


def silero_ways() -> dict[str, Probabilities]:
    files = (
        Path(importlib.util.find_spec("silero_vad").origin).parent / "data"
    )  # an import would need PyTorch
    whole = one_thread_session(files / "silero_vad_16k_sequence.onnx")

    def at_once(samples: np.ndarray, rate: int) -> np.ndarray:
        frames, found = (
            silero_frames(samples if rate == RATE else soxr.resample(samples, rate, RATE), RATE),
            [],
        )
        h = c = np.zeros((1, 1, 128), np.float32)
        for first in range(0, len(frames), FRAMES_AT_ONCE):
            values, h, c = whole.run(None, {"input": frames[first : first + FRAMES_AT_ONCE], "h": h, "c": c})
            found.append(values.ravel())
        return np.concatenate(found)

    return {"at once": at_once, "live": block_by_block(files / "silero_vad.onnx")}


def nnlm_ways(checkpoint: str) -> dict[str, Probabilities]:
    detector = nnlm.Detector(nnlm.load(checkpoint, threads=1))
    if not np.isclose(detector.frame_seconds, BLOCK / RATE):
        raise SystemExit(f"{checkpoint} must have Silero's frames, which are 32 ms apart")

    def live(samples: np.ndarray, rate: int) -> np.ndarray:
        stream, found = detector.stream(rate), []
        for block in samples.reshape(-1, BLOCK):
            stream.feed(block)
            found.append(stream.probabilities)
        stream.finish()
        return np.concatenate([*found, stream.probabilities])[:, 0]

    return {"at once": lambda samples, rate: detector.probabilities(samples, rate)[:, 0], "live": live}


def quieter(samples: np.ndarray) -> tuple[np.ndarray, int]:
    return np.float32(np.rint(samples * INT16_SCALE / 10**1.5) / INT16_SCALE), RATE


def by_telephone(samples: np.ndarray) -> tuple[np.ndarray, int]:
    narrow = soxr.resample(samples, RATE, TELEPHONE_RATE)
    return companded(narrow * INT16_SCALE, "mu") / INT16_SCALE, TELEPHONE_RATE


CONDITIONS = {
    "as it is": lambda samples: (samples, RATE),
    "30 dB quieter": quieter,
    "by telephone": by_telephone,
}


def read_folder(folder: Path) -> dict[str, np.ndarray]:
    recordings = {path.stem: read(path) for path in sorted(folder.glob("*.wav"))}
    return {key: samples[: len(samples) // BLOCK * BLOCK] for key, samples in recordings.items()}


def labels_from_regions(path: Path, recordings: dict[str, np.ndarray]) -> np.ndarray:
    regions, labels = read_regions(path), []
    for key, samples in recordings.items():
        middles = (np.arange(len(samples) // BLOCK) + 0.5) * BLOCK / RATE
        labels += [any(each.start <= time < each.end for each in regions.get(key, ())) for time in middles]
    return np.array(labels)


def area_under_curve(probabilities: np.ndarray, labels: np.ndarray) -> float:
    pairs_in_order = mannwhitneyu(np.float64(probabilities[labels]), np.float64(probabilities[~labels]))[0]
    return pairs_in_order / labels.sum() / (~labels).sum()


def probabilities(run: Probabilities, recordings: dict[str, np.ndarray], condition: str) -> np.ndarray:
    return np.concatenate([run(*CONDITIONS[condition](samples)) for samples in recordings.values()])


def compare_areas(ours: Probabilities, silero: dict[str, Probabilities], data: Path) -> None:
    speech = read_folder(data / "speech")
    references = {path.stem: labels_from_regions(path, speech) for path in sorted(data.glob("*.regions"))}
    references["silero"] = probabilities(silero["at once"], speech, "as it is") >= THRESHOLD
    sources = np.repeat(
        [key.split("-")[0] for key in speech], [len(each) // BLOCK for each in speech.values()]
    )
    for labeller, labels in references.items():
        print(f"{len(labels):,} frames, {labels.mean():.0%} speech as model-labelled by {labeller}")
    print("Frame AUC of nnlm / Silero, on the labels of", ", ".join(references))
    for folder, recordings in {"speech": speech, "noisy": read_folder(data / "noisy")}.items():
        for condition in CONDITIONS:
            # Silero takes 8 kHz as it is, or resampled. The better of the two counts.
            ways = silero.values() if condition == "by telephone" else [silero["at once"]]
            found = [probabilities(run, recordings, condition) for run in (ours, *ways)]
            rows = {f"{folder}, {condition}": slice(None)}
            if condition == "as it is":
                rows |= {f"  {source}": sources == source for source in np.unique(sources)}
            for name, frames in rows.items():
                cells = []
                for labels in references.values():
                    ours_area, *areas = (area_under_curve(each[frames], labels[frames]) for each in found)
                    cells.append(f"{ours_area:.4f} / {max(areas):.4f}")
                print(f"  {name:22}", "   ".join(cells))


def compare_false_alarms(ours: Probabilities, silero: Probabilities, data: Path) -> None:
    print("Frames called speech by nnlm / Silero:", ", ".join(CONDITIONS))
    for folder in "music", "tones", "noise":
        recordings, cells = read_folder(data / folder), []
        for condition in CONDITIONS:
            shares = [
                np.mean(probabilities(run, recordings, condition) >= THRESHOLD) for run in (ours, silero)
            ]
            cells.append("{:.2%} / {:.2%}".format(*shares))
        minutes = sum(map(len, recordings.values())) / RATE / 60
        print(f"  {f'{folder}, {minutes:.0f} minutes':22}", "   ".join(cells))


def compare_export(ours: Probabilities, exported: Probabilities, delay: int, data: Path) -> None:
    """`delay` is in frames. The AUC is as a caller gets it, which knows nothing of that."""
    recordings = read_folder(data / "noisy")
    labels = labels_from_regions(data / "fireredvad.regions", recordings)
    print("The exported file in noise, against nnlm and on the labels of fireredvad")
    for name, condition in CONDITIONS.items():
        pairs = [(ours(*each), exported(*each)) for each in map(condition, recordings.values())]
        own, theirs = np.hstack([(own[: len(own) - delay], theirs[delay:]) for own, theirs in pairs])
        flipped = np.mean((own >= THRESHOLD) != (theirs >= THRESHOLD))
        area = area_under_curve(np.concatenate([theirs for _, theirs in pairs]), labels)
        print(
            f"  {name}: mean difference {np.abs(own - theirs).mean():.1e}, {flipped:.2%} flip, AUC {area:.4f}"
        )


def cpu_seconds(run: Probabilities, samples: np.ndarray) -> float:
    start = time.process_time()
    run(samples, RATE)
    return time.process_time() - start


def compare_times(runs: dict[str, Probabilities], data: Path) -> None:
    """On one thread, features included."""
    samples = np.concatenate(list(read_folder(data / "noisy").values()))[: 120 * RATE]
    turns = [[cpu_seconds(run, samples) for run in runs.values()] for _ in range(TURNS)]
    for name, seconds in zip(runs, np.median(turns, 0), strict=True):
        print(f"{name}: {1000 * seconds * RATE / len(samples):.2f} ms for a second of audio")


def compare(checkpoint: str, data: Path) -> None:
    ours, silero = nnlm_ways(checkpoint), silero_ways()
    with tempfile.TemporaryDirectory() as scratch:
        report = nnlm.load(checkpoint).export(Path(scratch, "vad.onnx"), format="silero")
        exported = block_by_block(Path(scratch, "vad.onnx"))
    compare_areas(ours["at once"], silero, data)
    compare_false_alarms(ours["at once"], silero["at once"], data)
    compare_export(ours["at once"], exported, round(report.delay * RATE / BLOCK), data)
    runs = {
        f"{name}, {way}": ways[way] for way in ours for name, ways in (("nnlm", ours), ("Silero", silero))
    }
    compare_times(runs | {"exported, live": exported}, data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument(
        "data", type=Path, help="a held-out split of make_data.py, with LABELLER.regions files"
    )
    compare(**vars(parser.parse_args()))
