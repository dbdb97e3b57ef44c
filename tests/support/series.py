"""A tiny project of real-valued series, and its models worked out in NumPy."""

from pathlib import Path

import h5py
import numpy as np

from nnlm.network.checkpoint import load_checkpoint

LENGTHS = (13, 5, 22, 9)
LINEAR = "[{type: mse}]"
ELMAN = "[{name: h, type: linear, size: 3, activation: tanh, from: [input, h@-1]}, {type: mse}]"
NARX = (
    "[{name: h, type: linear, size: 3, activation: tanh, from: [input, targets@-1, targets@-2]}, {type: mse}]"
)
STILL = {"optimizer": "{type: sgd, learning_rate: 0}", "epochs": 1}


def write_corpus(path, keys=None, vocabularies=None, **streams):
    """Each stream is a list of sequences."""
    with h5py.File(path, "w") as file:
        for name, sequences in streams.items():
            file[f"{name}/data"] = np.concatenate(sequences)
            file[f"{name}/offsets"] = np.cumsum([0, *map(len, sequences)])
        for name, words in (vocabularies or {}).items():
            file[f"{name}/vocabulary"] = words
        if keys:
            file["keys"] = keys


def noise(seed, width, lengths=LENGTHS):
    random = np.random.default_rng(seed)
    return [random.normal(size=(length, width)) for length in lengths]


def integers(seed, low, high, lengths=LENGTHS):
    random = np.random.default_rng(seed)
    return [random.integers(low, high, length) for length in lengths]


def write_series(layers, normalize="mean-variance", **changes):
    """Write config.yaml and train.h5, and return the streams. A stream given as None is left out."""
    Path("config.yaml").write_text(
        f"model: {{layers: {layers}}}\ndata: {{train: train.h5, normalize: {normalize}}}\n"
        "training: {batch_size: 2, chunk_size: 4, epochs: 2, schedule: constant}\noutput: run\n"
    )
    streams = {"features": [3 * x + 1 for x in noise(0, 2)], "targets": [5 * y - 7 for y in noise(1, 2)]}
    streams = {name: value for name, value in (streams | changes).items() if value is not None}
    write_corpus("train.h5", **streams)
    return streams


def weights(path="run"):
    return {name: value.astype(float) for name, value in load_checkpoint(Path(path)).parameters.items()}


def moments(sequences):
    frames = np.concatenate(sequences)
    return np.nanmean(frames, 0), np.nanstd(frames, 0)


def standardized(sequences):
    mean, deviation = moments(sequences)
    return (np.concatenate(sequences) - mean) / deviation


def simulate_narx(training, features, targets, known, initial=None):
    """NARX's outputs for one sequence, reading back the first `known` targets, except NaNs."""
    w, (x_mean, x_std), (y_mean, y_std) = (
        weights(),
        moments(training["features"]),
        moments(training["targets"]),
    )
    past, outputs = [y_mean, y_mean] if initial is None else list(initial), []
    for frame, (x, y) in enumerate(zip(features, targets, strict=True)):
        taps = np.concatenate([(x - x_mean) / x_std, *((each - y_mean) / y_std for each in past[:-3:-1])])
        hidden = np.tanh(taps @ w["h.weight"] + w["h.bias"])
        outputs.append((hidden @ w["output.weight"] + w["output.bias"]) * y_std + y_mean)
        past.append(np.where(np.isnan(y) | (frame >= known), outputs[-1], y))
    return np.array(outputs)
