"""Two tones in noise, and a detector that tells them apart."""

from pathlib import Path

import h5py
import numpy as np
from recorded import RATE, record
from runs import nnlm, train

PITCHES = {"low": 500, "high": 2500}
TONES = [(0.3, 0.7, "low"), (1.0, 1.3, "high"), (1.6, 2.0, "low")]  # the last lasts to the end
FSMN = "{type: dfsmn, size: 8, projection: 4, order: 3, lookahead: 2}"
LIVE = "-", "--sample-rate", RATE


def audio(rate=RATE, seed=0):
    time = np.arange(2 * rate) / rate
    samples = np.random.default_rng(seed).normal(0, 100, len(time))
    for start, end, label in TONES:
        samples += 8000 * np.sin(2 * np.pi * PITCHES[label] * time) * (start <= time) * (time < end)
    return np.int16(samples)


SAMPLES = audio(seed=1)


def write_model(layers, *options, framing="subsample: 1", rate=RATE):
    """A config, and its corpus of the tones."""
    record("tones.wav", audio(rate), rate)
    nnlm("prepare", "audio", "tones.wav", "--mel-bins=8", *options, "-o", "tones.h5")
    with h5py.File("tones.h5", "r+") as file:
        labels = np.zeros(len(file["features/data"]), np.int32)
        for start, end, label in TONES:
            labels[round(100 * start) : round(100 * end)] = 1 + list(PITCHES).index(label)
        file["targets/data"], file["targets/offsets"] = labels, [0, len(labels)]
        file["targets/vocabulary"] = ["<none>", *PITCHES]
    Path("config.yaml").write_text(
        f"model: {{layers: [{layers}, {{type: softmax, init_std: 0.5}}]}}\n"
        f"data: {{train: tones.h5, normalize: mean-variance, {framing}}}\n"
    )


def train_detector():
    """Into the folder `run`."""
    write_model(FSMN)
    train("output=run", epochs=10, batch_size=1, schedule="constant", optimizer="{learning_rate: 0.05}")
