"""Whole commands with --device cuda, against the same on the CPU."""

import json

import numpy as np
import pytest
from pytest import approx
from runs import metrics, nnlm

pytestmark = pytest.mark.usefixtures("project")

MODELS = {
    "fsmn": [],
    "lstm": ["--set=model.layers.1={type: lstm, size: 8}", "--set=training.mode=streamed"],
}


@pytest.fixture(autouse=True)
def _one_gpu(cuda, monkeypatch):
    monkeypatch.setattr("nnlm.backend.cuda.open_cuda", lambda *_, **__: cuda)


def train(device, run, steps, settings):
    options = ["--device", device, "--output", run, f"--set=training.max_steps={steps}", *settings]
    return nnlm("train", "config.yaml", *options).stderr


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_training_resuming_and_using_a_model(settings):
    train("cpu", "expected", 8, settings)
    assert "device: cuda" in train("cuda", "run", 3, settings)
    assert "resuming at step 3" in train("cuda", "run", 8, settings)
    assert metrics("run")[-1]["valid_perplexity"] == approx(metrics("expected")[-1]["valid_perplexity"], 1e-4)

    def on_both(command, *arguments):
        return [nnlm(command, "run", *arguments, "--device", device).stdout for device in ("cuda", "cpu")]

    found, expected = (json.loads(text)["log_prob"] for text in on_both("eval", "test.txt", "--json"))
    assert found == approx(expected, 1e-5)
    found, expected = (np.array(text.split(), float) for text in on_both("score", "test.txt"))
    assert found == approx(expected, abs=1e-4)
    found, expected = on_both("generate", "--temperature=0", "--count=1", "--max-tokens=5")
    assert found == expected
