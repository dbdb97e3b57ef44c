"""A tiny project of utterances, and a DFSMN worked out in NumPy."""

from pathlib import Path

import h5py
import numpy as np
from runs import ONE_CORE, nnlm
from scipy.special import log_softmax
from series import moments, noise, weights, write_corpus

LENGTHS = (23, 5, 40, 1, 12, 9)
KEYS = [f"utt{number}" for number in (3, 1, 4, 0, 5, 2)]
BLOCK = "{type: dfsmn, size: 8, projection: 4, order: 2, lookahead: 1, stride: 2, dropout: 0.1}"
DFSMN = f"{{type: specaugment, frequency_width: 1}}, {BLOCK}, {BLOCK}"
BLSTM = "{type: lstm, size: 3, bidirectional: true}"
LEFT, RIGHT, SUBSAMPLE = 2, 1, 3
FRAMING = f"data.splice={{left: {LEFT}, right: {RIGHT}}}", f"data.subsample={SUBSAMPLE}"


def write_config(output="softmax", body=DFSMN):
    """A wide start keeps an all but untrained model from giving one answer throughout."""
    Path("config.yaml").write_text(
        f"model: {{layers: [{body}, {{type: {output}, init_std: 1}}]}}\n"
        "data: {train: train.h5, normalize: mean-variance}\n"
        "training: {batch_size: 2, epochs: 1, schedule: constant}\noutput: run\n"
    )


def write_utterances(targets, vocabulary=None, path="train.h5", width=3):
    """Returns the features."""
    features = [3 * x + 1 for x in noise(0, width, LENGTHS)]
    write_corpus(path, KEYS, vocabulary and {"targets": vocabulary}, features=features, targets=targets)
    return features


def simulate_dfsmn(features):
    """Each utterance's log-posteriors from the run's DFSMN, which was trained with FRAMING."""
    w, (mean, deviation), found = weights(), moments(features), []
    for frames in features:
        padded = np.pad((frames - mean) / deviation, [(LEFT, RIGHT), (0, 0)], "edge")
        x = np.array([padded[t : t + LEFT + 1 + RIGHT].ravel() for t in range(0, len(frames), SUBSAMPLE)])
        for block in "dfsmn1", "dfsmn2":
            hidden = np.maximum(x @ w[f"{block}.hidden.weight"] + w[f"{block}.hidden.bias"], 0)
            p = hidden @ w[f"{block}.projection.weight"] + w[f"{block}.projection.bias"]
            taps = zip((0, -2, -4, 2), w[f"{block}.memory.filter"], strict=True)
            memory = sum(np.eye(len(p), k=shift) @ p * tap for shift, tap in taps)
            x = p + memory + (x if block == "dfsmn2" else 0)
        found.append(log_softmax(x @ w["output.weight"].T + w["output.bias"].T, axis=1))
    return found


def predict(data, *options):
    """Each utterance's outputs."""
    nnlm("predict", "run", data, "-o", "out.h5", *ONE_CORE, *options)
    with h5py.File("out.h5") as file:
        return np.split(file["output/data"][()], file["output/offsets"][1:-1])


def predict_text(data, *options):
    printed = nnlm("predict", "run", data, "-o", "-", "--format", "text", *ONE_CORE, *options).stdout
    return {key: words for key, *words in map(str.split, printed.splitlines())}


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4)
        assert a.shape == b.shape
