"""Compare a detector with Silero VAD: frame AUC, and CPU time on one thread, features included."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from mixing import RATE, read
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import mannwhitneyu

import nnlm
from nnlm.formats.labels import read_regions

BLOCK, CONTEXT = 512, 64  # samples: Silero's frame, and what it reads before that
FRAMES_AT_ONCE = 512  # as in its own code for whole recordings
TURNS = 7

Probabilities = Callable[[np.ndarray], np.ndarray]  # from whole blocks of samples to each one's P(speech)


def silero_session(name: str) -> onnxruntime.InferenceSession:
    package = importlib.util.find_spec("silero_vad")  # importing it would need PyTorch
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(package.origin).parent / "data" / name, options)


def silero_frames(samples: np.ndarray) -> np.ndarray:
    return sliding_window_view(np.pad(samples, (CONTEXT, 0)), CONTEXT + BLOCK)[::BLOCK]


def silero_ways() -> dict[str, Probabilities]:
    whole, stepping = silero_session("silero_vad_16k_sequence.onnx"), silero_session("silero_vad.onnx")

    def at_once(samples: np.ndarray) -> np.ndarray:
        frames, found = silero_frames(samples), []
        h = c = np.zeros((1, 1, 128), np.float32)
        for first in range(0, len(frames), FRAMES_AT_ONCE):
            values, h, c = whole.run(None, {"input": frames[first : first + FRAMES_AT_ONCE], "h": h, "c": c})
            found.append(values.ravel())
        return np.concatenate(found)

    def live(samples: np.ndarray) -> np.ndarray:
        state, rate, found = np.zeros((2, 1, 128), np.float32), np.array(RATE), []
        for frame in silero_frames(samples):
            value, state = stepping.run(None, {"input": frame[None], "state": state, "sr": rate})
            found.append(value)
        return np.ravel(found)

    return {"at once": at_once, "live": live}


def nnlm_ways(checkpoint: Path) -> dict[str, Probabilities]:
    detector = nnlm.Detector(nnlm.load(checkpoint, threads=1))
    if not np.isclose(detector.frame_seconds, BLOCK / RATE):
        raise SystemExit(f"{checkpoint} must have Silero's frames, which are 32 ms apart")

    def live(samples: np.ndarray) -> np.ndarray:
        stream, found = detector.stream(RATE), []
        for block in samples.reshape(-1, BLOCK):
            stream.feed(block)
            found.append(stream.probabilities)
        stream.finish()
        return np.concatenate([*found, stream.probabilities])[:, 0]

    return {"at once": lambda samples: detector.probabilities(samples, RATE)[:, 0], "live": live}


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


def cpu_seconds(run: Probabilities, samples: np.ndarray) -> float:
    start = time.process_time()
    run(samples)
    return time.process_time() - start


def compare(checkpoint: Path, data: Path, split: str) -> None:
    detectors = {"nnlm": nnlm_ways(checkpoint), "Silero": silero_ways()}
    found = {}
    for condition in "clean", "10dB", "0dB":
        recordings = read_folder(data / condition / split)
        for name, ways in detectors.items():
            found[name, condition] = np.concatenate(list(map(ways["at once"], recordings.values())))

    # nnlm learned FireRedVAD's idea of a pause, so Silero's own is the harder reference.
    references = {
        "FireRedVAD": labels_from_regions(data / f"{split}.regions", recordings),
        "Silero": found["Silero", "clean"] >= 0.5,
    }
    for labeller, labels in references.items():
        print(f"{len(labels):,} frames, {labels.mean():.0%} speech, model-labelled by {labeller} when clean")
        for (name, condition), probabilities in found.items():
            print(f"  {condition}, {name}: frame AUC {area_under_curve(probabilities, labels):.4f}")

    samples = np.concatenate(list(recordings.values()))[: 120 * RATE]
    for way in "at once", "live":
        turns = [[cpu_seconds(ways[way], samples) for ways in detectors.values()] for _ in range(TURNS)]
        for name, seconds in zip(detectors, np.median(turns, 0), strict=True):
            print(f"{way}, {name}: {1000 * seconds * RATE / len(samples):.2f} ms for a second of audio")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path, help="as make_data.py wrote it, with the regions")
    parser.add_argument("split", choices=["valid", "test"])
    compare(**vars(parser.parse_args()))
