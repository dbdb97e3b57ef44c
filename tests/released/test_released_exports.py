"""safetensors files that a release exported, before their metadata had `progress`. Never regenerate them."""

from pathlib import Path

import pytest
from runs import ONE_CORE, evaluate, refusal, train

FOLDER = Path(__file__).parent / "v2"
LANGUAGE_MODEL, SPLICED = FOLDER / "backward-chars.safetensors", FOLDER / "spliced.safetensors"
# The release's own figures. They hold only with the model's direction and units, or its splicing.
PERPLEXITY, RMSE = pytest.approx(5.0116085, rel=1e-4), pytest.approx(1.7622663, rel=1e-4)


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("the cat sat\nthe dog sat on the mat\na cat and a dog\n")


def start_from(weights, data):
    """Return the figures of a run that starts from these weights and leaves them as they are."""
    Path("config.yaml").write_text(
        f"init_from: {weights}\ndata: {{train: {data}, valid: {data}}}\noutput: run"
    )
    train(f"init_from={weights}", "training.optimizer.learning_rate=0", max_steps=1)
    return evaluate("run")


def test_a_language_model_opens_in_a_command():
    assert evaluate(LANGUAGE_MODEL, "text.txt")["perplexity"] == PERPLEXITY


def test_a_language_model_starts_a_run():
    assert start_from(LANGUAGE_MODEL, "text.txt")["perplexity"] == PERPLEXITY


def test_any_other_model_only_starts_a_run():
    assert start_from(SPLICED, FOLDER / "rprop.h5")["rmse"] == RMSE
    assert "name it as init_from" in refusal("eval", SPLICED, FOLDER / "rprop.h5", *ONE_CORE)
