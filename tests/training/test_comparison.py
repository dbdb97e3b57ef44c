"""`nnlm info` on several runs."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from runs import chain_text, metrics, nnlm, refusal, report, signal_in_step, snapshot, spoiling, train
from series import LINEAR, noise, write_series

from nnlm import info
from nnlm.training.folder import RunFolder

pytestmark = pytest.mark.usefixtures("project")

LSTM = "model.layers=[{type: embedding, size: 8}, {type: lstm, size: 4}, {type: lstm, size: 4}, {type: nce}]"


def test_each_run_has_a_row_with_its_figures_and_the_settings_that_differ(trained):
    shutil.copy("valid.txt", "copy.txt")
    train("output=wide", "model.layers.1.size=20", "data.valid=copy.txt", validate_every=7)
    before, found = snapshot(), report("info", "run", "wide")
    assert found == json.loads(json.dumps(info(["run", Path("wide")]))) and not found["incomparable"]
    heading, *rows = nnlm("info", "run", "wide").stdout.splitlines()
    assert heading.split()[-2:] == ["model.layers.1.size", "training.validate_every"]
    for run, row, size, every in zip(found["runs"], rows, (16, 20), (None, 7), strict=True):
        lines = metrics(run["path"])
        best = min(lines, key=lambda line: line["valid_perplexity"])
        assert (run["best"], run["best_step"]) == (best["valid_perplexity"], best["step"])
        assert (run["step"], run["seconds"]) == (lines[-1]["step"], approx(lines[-1]["seconds"], abs=30))
        assert run["parameters"] == info(run["path"]).parameters
        assert run["settings"] == {"model.layers.1.size": size, "training.validate_every": every}
        assert row.split()[:4] == [run["path"], "finished", "perplexity", f"{run['best']:.4f}"]
    assert snapshot() == before
    assert info(["run"]) == info("run") == report("info", "run")


def test_other_architectures_are_outlined_and_their_like_still_compared(trained):
    train("output=lstm", LSTM, max_steps=1, optimizer="{type: sgd, learning_rate: 0.1}")
    train("output=deeper", "model.layers.1.order=5", max_steps=1)
    found = info(["run", "lstm", "deeper"])
    first, lstm, deeper = (run.settings for run in found.runs)
    assert lstm == {
        "model.layers": "embedding 8, 2 x lstm 4, nce",
        "training.max_steps": 1,
        "training.optimizer.type": "sgd",
        "training.optimizer.learning_rate": 0.1,
        "training.optimizer.weight_decay": 0,
    }
    assert (first["model.layers.1.order"], deeper["model.layers.1.order"]) == (3, 5)
    lines = found.summary().splitlines()
    assert max(map(len, lines)) <= 120
    assert ["model.layers.1.order", "3", "-", "5"] in map(str.split, lines)


def test_the_status_tells_how_a_run_has_ended(trained):
    with signal_in_step(5, signal.SIGTERM):
        train("output=stopped", code=143)
    with spoiling(3, np.nan):
        train("output=broken", code=1, recoveries=0)
    train("output=idle", code=1, optimizer="{learning_rate: 0}", chunk_size=4)
    paths = ["run", "stopped", "broken", "idle", "run/best.h5"]
    with RunFolder(trained).locked():
        runs = info(paths).runs
    assert [run.status for run in runs] == ["running", "unfinished", "diverged", "failed", "checkpoint"]
    assert [(run.step, run.best) for run in runs[1:3]] == [(5, None), (0, None)]
    assert runs[2].settings["training.recoveries"] == 0
    printed = nnlm("info", *paths).stdout
    assert "broken: training diverged" in printed and "idle: training gave no useful model" in printed
    train("output=broken", max_steps=2)
    assert [run.status for run in info(["run", "broken"]).runs] == ["finished"] * 2


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.valid=other.txt", "validation data"),
        ("data.vocabulary.size=5", "vocabulary"),
        ("data.units=chars", "units"),
        ("data.text.case=upper", "cleaning"),
        ("training.mode=streamed", "mode"),
    ],
)
def test_figures_that_do_not_compare_are_in_other_groups(trained, setting, cause):
    Path("other.txt").write_text(chain_text(9, 300), "utf-8")
    train("output=other", setting, max_steps=1)
    found = info(["run", "other", "run/best.h5"])
    assert (found.incomparable, [run.group for run in found.runs]) == ([cause], [1, 2, 1])
    assert found.summary().endswith(f"The groups differ in: {cause}")


def test_losses_compare_only_on_one_scale(trained):
    write_series(LINEAR, "none", features=noise(0, 2, [8] * 9), targets=noise(1, 1, [8] * 9))
    for rule in "none", "mean-variance":
        train(f"output={rule}", f"data.normalize={rule}", "data.valid=train.h5", max_steps=1)
    assert info(["none", "mean-variance"]).incomparable == ["outputs or their scale"]
    assert info(["none", "run"]).incomparable == ["kind of figure"]


def test_what_is_no_run_is_named(trained):
    Path("empty").mkdir()
    for path in "empty", "absent", "config.yaml", "train.txt", "run/data/train.h5":
        assert path in refusal("info", "run", path)
    assert "leave it out" in refusal("info", "run", "run", "--set=training.epochs=3")
