import json
import sys
from pathlib import Path

import pytest
from runs import metrics, nnlm, refusal, train

from nnlm.metrics.curves import draw, read_metrics

pytestmark = pytest.mark.usefixtures("project")


def write_run(name, *figures):
    Path(name).mkdir()
    rows = [
        {"epoch": n, "step": 10 * n, "seconds": 120 * n, "train_loss": 1 / n} | more
        for n, more in enumerate(figures, 1)
    ]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def panels(*runs, by="epoch", metric=None):
    figure = draw({run: read_metrics(Path(run)) for run in runs}, by, metric)
    return {
        axes.get_ylabel(): {
            label.get_text(): line.get_xydata().tolist()
            for label, line in zip(axes.get_legend().get_texts(), axes.lines, strict=True)
        }
        for axes in figure.axes
    }


def test_a_real_run_shows_perplexity_and_training_loss(trained):
    assert panels("run", by="step") == {
        name: {"run": [[row["step"], row[name]] for row in metrics()]}
        for name in ("valid_perplexity", "train_loss")
    }


def test_runs_with_gaps_nested_figures_or_no_validation():
    write_run("a", {"valid_rmse": float("inf")}, {"valid_rmse": 3, "valid_test": {"rmse": 5}})
    write_run("b", {})
    assert panels("a", "b", by="time") == {
        "valid_rmse": {"a": [[4, 3]]},
        "train_loss": {"a": [[2, 1], [4, 0.5]], "b": [[2, 1]]},
    }
    assert panels("a", metric="test.rmse")["valid_test.rmse"] == {"a": [[2, 5]]}
    assert list(panels("b")) == ["train_loss"]


@pytest.mark.parametrize(("name", "start"), [("new/a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_the_suffix_chooses_the_format(name, start):
    write_run("a$^$", {})
    nnlm("plot", "a$^$/metrics.jsonl", "-o", name)
    assert Path(name).read_bytes().startswith(start)


def test_mistakes_are_named(monkeypatch):
    write_run("a", {"valid_rmse": 1})
    assert "did you mean 'valid_rmse'" in refusal("plot", "a", "-o", "a.png", "--metric=valid_rsme")
    assert ".png" in refusal("plot", "a", "-o", "a.doc")
    assert "train.txt, line 1" in refusal("plot", "train.txt", "-o", "a.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "nnlm[plot]" in refusal("plot", "a", "-o", "a.png")


def test_a_run_that_diverged_at_once_does_not_stop_the_others(trained):
    train("output=diverged", optimizer="{type: sgd, learning_rate: 1e30}", recoveries=0, code=1)
    assert "diverged has no" in nnlm("plot", "diverged", "run", "--by=time", "-o", "both.svg").stderr
    assert "is empty" in refusal("plot", "diverged", "-o", "alone.svg")
