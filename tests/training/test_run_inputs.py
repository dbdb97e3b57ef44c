"""Where a run's inputs may come from, and that it replaces none of them."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from runs import bits, nnlm, refusal, saved_step, snapshot, train, train_arguments, write_project

pytestmark = pytest.mark.usefixtures("project")


@contextmanager
def piped(name):
    """As the shell's <(cat name)."""
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(Path(name).read_bytes()[:8192])  # no more than a pipe holds
    with os.fdopen(reader):
        yield f"/dev/fd/{reader}"


def test_text_from_a_pipe_trains_and_resumes_like_a_file(trained):
    for epochs in (1, 2):
        with piped("train.txt") as text, piped("valid.txt") as valid:
            train(f"data.train={text}", f"data.valid={valid}", "output=piped", epochs=epochs)
    assert bits("piped/last.h5") == bits("run/last.h5")
    with piped("test.txt") as text:
        assert "has other content" in refusal(*train_arguments(f"data.train={text}", "output=piped"))


def test_a_prepared_corpus_that_is_also_an_input_is_not_replaced(trained):
    for name in ("best.h5", "last.h5"):
        Path("run", name).unlink()
    message = refusal(*train_arguments("data.valid=test.txt", "data.test=run/data/valid.h5"))
    assert "valid.h5 would be replaced" in message


def test_a_corpus_from_a_pipe_is_named_as_such(trained):
    with piped("run/data/valid.h5") as corpus:
        assert "an HDF5 file" in refusal(*train_arguments(f"data.train={corpus}", "output=piped"))
    with piped("run/best.h5") as model:
        assert "can't come from a pipe" in refusal(*train_arguments(f"init_from={model}", "output=piped"))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("data.train", "last.h5"),
        ("data.valid", "best.h5"),
        ("data.test", "train.log"),
        ("data.test", "events.out.tfevents.0000000001.nnlm"),
        ("data.vocabulary.file", "test.json"),
        ("data.train", "metrics.jsonl"),
    ],
)
def test_no_file_of_the_run_lands_on_an_input(key, name):
    Path("run").mkdir()
    Path("run", name).hardlink_to("valid.txt")
    assert f"{name} would be replaced" in refusal(*train_arguments(f"{key}=valid.txt"))


def test_the_model_that_a_run_starts_from_is_not_replaced(trained):
    Path("run/last.h5").unlink()
    for source in ("run", "run/best.h5"):
        assert "best.h5 would be replaced" in refusal(*train_arguments(f"init_from={source}"))


@pytest.mark.parametrize("name", ["test.json", "metrics.jsonl"])
def test_a_users_file_with_the_name_of_a_runs_is_kept(name):
    Path(name).write_text("mine")
    assert f"{name} is not a run's own" in refusal(*train_arguments("output=."))


def written_config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text("utf-8"))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_run_resumes_where_it_is_and_its_config_stays_true(trained, move):
    train("output=a", epochs=1)
    move("a", "b")
    before = snapshot("a")
    assert "resuming at step" in train(config="b/config.yaml", epochs=2).stderr
    assert bits("b/last.h5") == bits("run/last.h5")
    assert snapshot("a") == before
    config = written_config("b")
    assert (config["output"], config["training"]["epochs"]) == (str(Path("b").resolve()), 2)
    assert "is finished" in train(config="b/config.yaml").stderr


def test_a_run_that_moved_with_its_data_finds_it(trained):
    write_project(Path("old"))
    train(config="old/config.yaml", epochs=1)
    Path("old").rename("new")
    assert "parameters" in nnlm("info", "new/run/config.yaml").stdout
    train(config="new/run/config.yaml", epochs=2)
    assert bits("new/run/last.h5") == bits("run/last.h5")
    assert written_config("new/run")["data"]["train"] == str(Path("new/train.txt").resolve())
    assert not Path("old").exists()


def test_edits_to_a_runs_config_are_followed_and_kept():
    train(max_steps=2)
    config = Path("run/config.yaml")
    config.write_text(edited := config.read_text().replace("max_steps: 2", "max_steps: 3  # one more"))
    train(config=config)
    assert (saved_step("run/last.h5"), config.read_text()) == (3, edited)
    config.write_text(edited.replace(str(Path("run").resolve()), str(Path("other").resolve())))
    train(config=config)
    assert bits("other/last.h5") == bits("run/last.h5")
