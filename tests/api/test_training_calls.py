"""Training and describing models from Python, where a config may be a dictionary."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from runs import bits, metrics, report, saved_step
from runs import nnlm as run

import nnlm

pytestmark = pytest.mark.usefixtures("project")

CPU = {"device": "cpu", "threads": 1}


@pytest.fixture
def config(project):
    """The project's config, with the values that a script would have."""
    config = yaml.safe_load(Path("config.yaml").read_text())
    del config["output"]
    config["data"]["train"] = Path("train.txt")
    config["model"]["layers"] = tuple(config["model"]["layers"])
    config["training"] |= {"batch_size": np.int64(8), "optimizer": {"learning_rate": np.float32(0.02)}}
    return config


def test_a_dictionary_trains_as_its_file_does_and_stays_as_it_was(config, trained):
    before = copy.deepcopy(config)
    model = nnlm.train(config, **CPU)
    assert config == before
    assert model.training_report.output == Path("exp/config").resolve()
    assert bits("exp/config/best.h5") == bits("run/best.h5")
    saved = json.loads(Path("run/test.json").read_text())
    assert model.training_report["test"]["perplexity"] == saved["perplexity"]
    assert model.evaluate("test.txt")["perplexity"] == pytest.approx(saved["perplexity"], rel=1e-5)


def test_a_dictionarys_run_resumes_from_it_or_from_its_saved_config(config, monkeypatch):
    nnlm.run_training(config, {"training.max_steps": 3}, output="out", **CPU)
    nnlm.run_training(config, ["training.max_steps=5"], output="out", **CPU)
    assert saved_step("out/last.h5") == 5
    monkeypatch.chdir("out")
    nnlm.run_training("config.yaml", {"training.max_steps": np.int32(7)}, **CPU)
    assert saved_step("last.h5") == 7


def test_the_profile_is_in_the_report_and_may_be_shown_first():
    shown = []
    found = nnlm.run_training(
        "config.yaml", profile=lambda table: shown.append((table, Path("run/last.h5").exists())), **CPU
    )
    assert shown == [(found.profile, False)]
    assert "fsmn" in nnlm.run_training("config.yaml", profile=True, **CPU).profile


def test_info_and_build_take_a_dictionary_and_settings(config):
    settings = {"model.layers.0.size": 5, "data.train": Path("valid.txt")}
    found = nnlm.info(config, settings)
    assert found == report("info", "config.yaml", "--set=model.layers.0.size=5", "--set=data.train=valid.txt")
    assert (found.kind, found.layers[0].width, found.layers[0].inputs) == ("config", 5, ["tokens"])
    assert nnlm.build(config, settings, **CPU).parameters.size == found.parameters


@pytest.mark.parametrize("call", [nnlm.train, nnlm.build, nnlm.info])
@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"training": {"epoch": 1}}, (), "^training.epoch: unknown key; did you mean 'epochs'"),
        ({"training": {"epochs": np.int8(0)}}, (), "^training.epochs: should be greater"),
        ({"data": {}}, (), "^data.train: this key is required"),
        (
            {},
            {"training.epochs": 0},
            "^`settings={'training.epochs': 0}`: training.epochs: should be greater",
        ),
        ({}, ["training.epochs"], "^`settings='training.epochs'`: write KEY=VALUE"),
        ({}, "training.epochs=1", "^`settings` is .*; give a list"),
    ],
)
def test_a_mistake_is_named_by_its_key(config, call, change, settings, message):
    with pytest.raises(nnlm.InputError, match=message):
        call(config | change, settings)


def test_plot_returns_the_figure_and_may_save_it(trained):
    (line,) = nnlm.plot("run", by="step").axes[0].lines
    assert line.get_xydata().tolist() == [[row["step"], row["valid_perplexity"]] for row in metrics()]
    nnlm.plot(["run"], output="curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_schema_is_the_commands():
    assert nnlm.schema() == json.loads(run("schema").stdout)
