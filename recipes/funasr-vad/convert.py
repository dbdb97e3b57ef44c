"""Convert FunASR's FSMN-VAD to a checkpoint and back, and check each against the other on some recordings."""

import argparse
import inspect
import re
import tempfile
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import yaml
from funasr_folder import (
    BINS,
    CLASSES,
    RATE,
    SHAPES,
    SPLICE,
    Folder,
    build_network,
    read_folder,
    write_folder,
)
from pretrained import require_equal, save_converted
from scipy.special import logsumexp
from sources import reporting_input_errors

import nnlm
from nnlm.errors import InputError
from nnlm.network.checkpoint import load_checkpoint

OUTPUT = "encoder.out_linear2.linear"
FRONTEND = {"sample_rate": RATE, "mel_bins": BINS, "window": "hamming"}
TWO_CLASSES = ["<none>", "speech"]
SURE = 13.0  # the highest log odds of silence that a written model gives


def our_name(name: str) -> str:
    name = name.replace(OUTPUT, "output").removeprefix("encoder.")
    name = re.sub(r"\.linear(?=\.(weight|bias))", "", name).replace(
        "fsmn_block.conv_left.weight", "memory.filter"
    )
    return re.sub(r"fsmn\.(\d)", lambda block: f"fsmn{int(block[1]) + 1}", name)


def our_layout(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 4:  # a convolution's taps run from the earliest frame to now, and ours from now back
        return values[:, 0, ::-1, 0].T
    return values.reshape(len(values), -1) if name.startswith(OUTPUT) else values.T


def their_layout(name: str, values: np.ndarray) -> np.ndarray:
    if len(SHAPES[name]) == 4:
        values = values[::-1]
    return np.array(values if name.startswith(OUTPUT) else values.T, np.float32, order="C").reshape(
        SHAPES[name]
    )


def save(folder: Folder, weights: dict[str, np.ndarray], labels: list[str], output: Path) -> None:
    facts = {
        "features.frontend": FRONTEND,
        "features.shift": (-folder.shift[:BINS]).tolist(),
        "features.scale": (1 / folder.scale[:BINS]).tolist(),
        "features.splice_left": SPLICE,
        "features.splice_right": SPLICE,
        "targets.vocabulary": labels,
    }
    save_converted(weights, yaml.safe_load(Path(__file__).with_name("model.yaml").read_text()), facts, output)


@contextmanager
def prepared(recordings: Path, beside: Path) -> Iterator[Path]:
    """A temporary corpus with the recordings' features and samples."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside.parent) as scratch:
        corpus = Path(scratch, "corpus.h5")
        nnlm.prepare_audio([recordings], output=corpus, keep_audio=True, **FRONTEND)
        yield corpus


def excerpts(corpus: Path, dataset: str, count: int, length: int) -> list[np.ndarray]:
    """Stretches from all over a corpus, so that memory does not grow with it."""
    with h5py.File(corpus) as file:
        data = file[dataset]
        step = max(length, len(data) // count)
        return [data[start : start + length] for start in range(0, max(1, len(data) - length + 1), step)]


def check(checkpoint: Path, folder: Folder, corpus: Path, what: str) -> None:
    """Each side starts from the samples, and computes its own features."""
    model, ours, theirs = nnlm.load(checkpoint, device="cpu", threads=1), [], []
    for samples in excerpts(corpus, "audio_samples", 20, 10 * RATE):
        with wave.open(path := str(corpus.with_name("excerpt.wav")), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(samples.astype("<i2").tobytes())
        ours += model.predict(path)
        theirs.append(folder.probabilities(samples))
    compared = CLASSES if len(model.vocabulary) == CLASSES else 1  # of two classes, silence says it all
    require_equal(np.exp(np.vstack(ours)[:, :compared]), np.vstack(theirs)[:, :compared], what)


def as_two_classes(checkpoint: Path, weights: dict[str, np.ndarray], corpus: Path) -> dict[str, np.ndarray]:
    """Fit one linear output to the log odds of all the speech classes together, by least squares."""
    model = nnlm.load(checkpoint, device="cpu", threads=1)
    log_probs = np.vstack(
        model.predict({"features": excerpts(corpus, "features/data", 100, 300)}), dtype=float
    )
    odds = log_probs[:, 1:] - log_probs[:, :1]  # each of these is linear in the output's input
    rows = np.hstack([weights["output.weight"], weights["output.bias"]])
    mean, target = odds.mean(axis=0), logsumexp(odds, axis=1)
    shares = np.linalg.lstsq(odds - mean, target - target.mean(), rcond=1e-3)[0]
    speech = shares @ (rows[1:] - rows[0])
    speech[-1] += target.mean() - shares @ mean
    halves = np.outer([-0.5, 0.5], speech)
    return weights | {"output.weight": halves[:, :-1], "output.bias": halves[:, -1:]}


def as_all_classes(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Share the probability of speech among FunASR's classes, so that the model keeps its shape.

    FunASR takes the log of 1 - P(silence), and fails if that rounds to 0. So class 1 is a faint copy of
    silence, which leaves speech 2e-6 at least.
    """
    rows = [0, 0] + [1] * (CLASSES - 2)
    offsets = np.array([0, -SURE] + [-np.log(CLASSES - 2)] * (CLASSES - 2))[:, None]
    output = {
        "output.weight": weights["output.weight"][rows],
        "output.bias": weights["output.bias"][rows] + offsets,
    }
    return weights | output


def to_nnlm(funasr_folder: Path, recordings: Path, output: Path) -> None:
    """Write OUTPUT/original.h5, with all 248 classes, and OUTPUT/two-classes.h5 to fine-tune."""
    folder, original = read_folder(funasr_folder), output / "original.h5"
    weights = {our_name(name): our_layout(name, values) for name, values in folder.tensors.items()}
    with prepared(recordings, beside=original) as corpus:
        save(folder, weights, ["<none>", *map(str, range(1, CLASSES))], original)
        check(original, folder, corpus, f"{original} and {funasr_folder}")
        save(folder, as_two_classes(original, weights, corpus), TWO_CLASSES, output / "two-classes.h5")


def check_labels(corpus: Path) -> None:
    """Refuse a corpus with labels that FunASR's model cannot give."""
    with h5py.File(corpus) as file:
        labels = list(file["targets/vocabulary"].asstr())
    if labels != TWO_CLASSES:
        raise InputError(
            f"the regions of {corpus} have the labels {', '.join(labels[1:]) or labels[0]}, "
            "and FSMN-VAD knows only speech; mark the speech, and leave out the rows of other sounds"
        )


def to_funasr(checkpoint: Path, funasr_folder: Path, recordings: Path, output: Path) -> None:
    """Write a fine-tuned model as the folder OUTPUT, with the settings of FunASR's own."""
    saved = load_checkpoint(checkpoint)
    if saved.graph.schema["targets"].symbols != TWO_CLASSES:
        raise InputError(f"{checkpoint} needs the labels <none> and speech; fine-tune two-classes.h5")
    try:
        weights = as_all_classes(dict(saved.parameters))
        tensors = {name: their_layout(name, weights[our_name(name)]) for name in SHAPES}
    except (KeyError, ValueError):
        raise InputError(f"{checkpoint} does not have the layers of model.yaml") from None
    folder = replace(read_folder(funasr_folder), tensors=tensors, network=build_network(tensors))
    with prepared(recordings, beside=output) as corpus:
        check(checkpoint, folder, corpus, f"{checkpoint} and {output}")
    write_folder(folder, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    for job in to_nnlm, check_labels, to_funasr:
        command = jobs.add_parser(job.__name__.replace("_", "-"), help=job.__doc__, description=job.__doc__)
        command.set_defaults(job=job)
        for parameter in inspect.signature(job).parameters:
            command.add_argument(parameter, type=Path, metavar=parameter.upper())
    arguments = vars(parser.parse_args())
    with reporting_input_errors():
        arguments.pop("job")(**arguments)
