import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runs import CONFIG, bits, evaluate, metrics, nnlm, refusal, saved_step, snapshot, train, train_arguments

from nnlm.metrics.evaluate import Evaluator
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def validations(monkeypatch):
    """A list to fill with the perplexities that validation is to find."""
    figures, real = [], Evaluator.evaluate

    def evaluate(evaluator):
        found, perplexity = real(evaluator), figures.pop(0)
        outputs = {"output": replace(found.first, perplexity=perplexity)}
        return replace(found, outputs=outputs, headline=replace(found.headline, value=perplexity))

    monkeypatch.setattr(Evaluator, "evaluate", evaluate)
    Path("config.yaml").write_text(CONFIG.replace("training:", "training:\n  check_learning: false"))
    return figures


def test_a_cpu_says_that_it_computes_in_float32_and_does():
    assert "computes in float32" not in train("output=plain", max_steps=3).stderr
    assert "it computes in float32" in train(precision="tf32", max_steps=3).stderr
    assert bits("run/last.h5") == bits("plain/last.h5")


def test_a_run_leaves_its_folder_and_prints_only_the_result():
    result = train(log_every=10)
    files = {"config.yaml", "best.h5", "last.h5", "train.log", "metrics.jsonl", "test.json", "data"}
    assert {path.name for path in Path("run").iterdir()} == files
    (line,) = result.stdout.splitlines()
    assert line.startswith(f"test perplexity {evaluate('run', 'test.txt')['perplexity']:.2f} over")
    assert "\r" not in result.stderr
    for log in (result.stderr, Path("run/train.log").read_text()):
        assert "step 10: loss" in log and "epoch 2, step" in log
    first, second = metrics()
    assert (first["epoch"], second["epoch"], second["learning_rate"]) == (1, 2, 0.02)
    assert second["step"] == saved_step("run/last.h5")
    assert 0 < first["seconds"] <= second["seconds"] and first["tokens_per_second"] > 0
    assert second["train_loss"] < first["train_loss"]
    assert second["valid_perplexity"] == evaluate("run/last.h5")["perplexity"]


def test_the_training_loss_is_the_cross_entropy_of_each_epoch():
    train("model.layers.2={type: softmax}", "training.optimizer.learning_rate=0", "data.valid=train.txt")
    for line in metrics():
        assert math.exp(line["train_loss"]) == pytest.approx(line["valid_perplexity"], rel=1e-5)


def test_max_steps_validates_and_saves():
    train(max_steps=7, validate_every=3)
    assert [line["step"] for line in metrics()] == [3, 6, 7]
    assert saved_step("run/last.h5") == 7


def test_without_validation_the_best_is_the_last():
    assert train("data={train: train.txt}").stdout == ""
    assert bits("run") == bits("run/last.h5")
    assert not any(key.startswith("valid") for key in metrics()[-1])
    assert "give DATA" in refusal("eval", "run", "--device", "cpu")


@pytest.mark.parametrize("setting", ["training.patience=1", "training.schedule=newbob"])
def test_what_goes_by_validation_needs_it(setting):
    assert "set data.valid" in refusal(*train_arguments("data.valid=null", setting))


def test_the_test_set_is_evaluated_once(validations):
    validations += [5.0, 4.0, 123.0]
    assert "123.00" in train().stdout
    assert "123.00" in train().stdout
    assert not validations


def test_a_restarted_run_does_not_report_the_old_test_figure(trained):
    for checkpoint in trained.glob("*.h5"):
        checkpoint.unlink()
    train("model.layers.1.size=2")
    figures = json.loads(Path("run/test.json").read_text())
    assert figures["perplexity"] == evaluate("run", "test.txt")["perplexity"]


@pytest.mark.parametrize(
    ("schedule", "scales"),
    [
        ("{type: constant, warmup_steps: 2}", [0.5, 1, 1, 1]),
        ("{type: linear, decay_fraction: 1}", [1, 0.75, 0.5, 0.25]),
        ("{type: linear, decay_fraction: 0.5, final_scale: 0.2, warmup_steps: 2}", [0.5, 1, 1, 0.6]),
        ("{type: cosine, decay_fraction: 1}", [1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
    ],
)
def test_schedules(schedule, scales):
    train(schedule=schedule, max_steps=4, validate_every=1)
    assert [line["learning_rate"] / 0.02 for line in metrics()] == pytest.approx(scales)


def test_newbob_goes_back_and_halves(validations):
    validations += [5.0, 4.0, 4.5, 3.0, 2.0]
    train("data.test=null", schedule="{type: newbob, halvings: 2}", epochs=3)
    assert saved_step("run") == metrics()[1]["step"]
    assert bits("run/last.h5") == bits("run")
    state = load_checkpoint(Path("run/last.h5"), training=True).training["optimizer"]
    assert not any(np.any(moment) for name in ("first", "second") for moment in state[name].values())
    train("data.test=null", schedule="{type: newbob, halvings: 2}", epochs=9)
    assert [line["learning_rate"] for line in metrics()] == [0.02, 0.02, 0.02, 0.01, 0.005]


def test_patience_counts_epochs_without_a_new_best(validations):
    validations += [5.0, 6.0, 4.0, 4.0, 4.5]
    assert "not improved for 2 epochs" in train("data.test=null", patience=2, epochs=9).stderr
    assert len(metrics()) == 5
    assert saved_step("run") == metrics()[2]["step"]


@pytest.mark.slow
def test_divergence_keeps_the_last_good_checkpoint():
    settings = {"optimizer": "{type: sgd, learning_rate: 1e12}", "clip": "null", "checkpoint_every": 1}
    message = train(code=1, **settings).stderr.splitlines()[-1]
    step = saved_step("run/last.h5")  # loading checks that every parameter is finite
    assert "diverged" in message and f"step {step + 1}, even at 1/64 of the rate" in message
    assert "diverged" in Path("run/train.log").read_text()


def test_a_run_does_not_replace_the_files_of_its_user():
    Path("other.yaml").write_text(Path("config.yaml").read_text())
    assert "config.yaml is not a run's own" in refusal(*train_arguments("output=.", config="other.yaml"))
    nnlm("prepare", "text", "test.txt", "-o", "data/train.h5")
    assert "train.h5 is not a run's own" in refusal(*train_arguments("output=."))
    Path("data/train.h5").unlink()
    before = snapshot()
    train("output=.")
    assert snapshot().items() >= before.items()
