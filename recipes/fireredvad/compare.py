"""Check a converted model against FireRedVAD's own ONNX file, and time both on one thread."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
from convert import read_cmvn
from pretrained import one_thread_session, require_equal

import nnlm

FRAMES_A_SECOND = 100

Detector = Callable[[list[np.ndarray]], list[np.ndarray]]  # from features to each frame's P(speech)


def with_onnxruntime(network: Path, cmvn: Path) -> Detector:
    session = one_thread_session(network)
    mean, deviation = np.float32(read_cmvn(cmvn))
    return lambda utterances: [
        session.run(["probs"], {"feat": (each[None] - mean) / deviation})[0].ravel() for each in utterances
    ]


def with_nnlm(checkpoint: Path) -> Detector:
    model = nnlm.load(checkpoint, device="cpu", threads=1)
    speech = model.vocabulary.index("speech")
    return lambda utterances: [np.exp(each[:, speech]) for each in model.predict({"features": utterances})]


def cpu_seconds(detectors: dict[str, Detector], utterances: list[np.ndarray], turns: int) -> dict[str, float]:
    """The median of each. They take turns, so that other work on the machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in detectors}
    for _ in range(turns):
        for name, detect in detectors.items():
            start = time.process_time()
            detect(utterances)
            times[name].append(time.process_time() - start)
    return {name: float(np.median(each)) for name, each in times.items()}


def compare(network: Path, cmvn: Path, checkpoint: Path, corpus: Path, turns: int) -> None:
    with h5py.File(corpus) as file:
        utterances = np.split(file["features/data"][()], file["features/offsets"][1:-1])
    detectors = {"nnlm": with_nnlm(checkpoint), "onnxruntime": with_onnxruntime(network, cmvn)}
    ours, theirs = (np.concatenate(detect(utterances)) for detect in detectors.values())
    require_equal(ours, theirs, f"{checkpoint.name} and {network.name}")
    cuts = {f"{len(utterances)} utterances": utterances, "one recording": [np.concatenate(utterances)]}
    for name, data in cuts.items():
        seconds = cpu_seconds(detectors, data, turns)
        speeds = (f"{who} {len(ours) / FRAMES_A_SECOND / spent:,.0f}" for who, spent in seconds.items())
        print(f"{checkpoint.stem}, as {name}: {' and '.join(speeds)} times real time, without the features")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "network", "cmvn", "checkpoint", "corpus":
        parser.add_argument(name, type=Path)
    parser.add_argument("--turns", type=int, default=5)
    compare(**vars(parser.parse_args()))
