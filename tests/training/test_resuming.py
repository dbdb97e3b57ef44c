import errno
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path

import h5py
import pytest
from runs import (
    bits,
    chain_text,
    history,
    metrics,
    nnlm,
    refusal,
    saved_step,
    signal_in_step,
    snapshot,
    train,
    train_arguments,
)

from nnlm.data.batching.chunker import Chunker
from nnlm.training.folder import RunFolder

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "unordered"},
        {"mode": "streamed"},
        {"mode": "streamed", "reset": "never", "random_offset": "true"},
        {"mode": "streamed", "reset_share": 0.3},
        {"optimizer": "{type: sgd, momentum: 0.9, learning_rate: 0.1}"},
        {"optimizer": "muon"},
        {"chunk_size": "null", "batch_frames": 30},
    ],
)
def test_raising_the_horizon_gives_the_same_bits(settings):
    train("output=whole", **settings)
    in_second_epoch = metrics("whole")[0]["step"] + 3
    for horizon in ({"max_steps": 7}, {"epochs": 1}, {"max_steps": in_second_epoch}, {}):
        train(**settings, **horizon)
    assert len(metrics()) == 4
    assert bits("run/last.h5") == bits("whole/last.h5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "lowered", "settings"),
    [
        (9, {"max_steps": 5}, {}),
        (9, {"max_steps": 9}, {}),
        (9, {"max_steps": 8}, {"validate_every": 6}),
        (29, {"epochs": 1}, {}),
    ],
)
def test_under_a_lowered_horizon_the_saved_weights_are_validated(step, lowered, settings):
    expected = train("output=whole", max_steps=step, **settings).stdout
    with signal_in_step(step, signal.SIGTERM):
        train(code=143, **settings)
    assert train(**settings, **lowered).stdout == expected
    assert saved_step("run") == step
    assert (bits("run"), history("run")) == (bits("whole"), history("whole"))
    assert metrics()[-1]["learning_rate"] == 0.02
    before = snapshot()
    assert "is finished" in train(**settings, **lowered).stderr
    assert snapshot() == before


@pytest.mark.slow
def test_a_run_survives_the_failure_of_any_one_write(trained, monkeypatch):
    sync = os.fsync

    def failing_sync(descriptor):
        if os.path.isfile(descriptor) and next(writes) == failing:  # noqa: PTH113 (Path takes no descriptor)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_sync)
    for failing in range(12):  # three corpora, config, metrics, three files an epoch, test figures
        writes, run = itertools.count(), f"run{failing}"
        assert "No space left" in train(f"output={run}", code=1).stderr
        assert not list(Path(run).rglob(".*"))
        assert all(map(bits, Path(run).glob("*.h5")))
        train(f"output={run}")
        assert (bits(run), history(run)) == (bits(trained), history(trained))


def test_a_corpus_that_is_damaged_during_a_run_ends_it_with_the_usual_message(monkeypatch, capfd):
    nnlm("prepare", "text", "train.txt", "-o", "train.h5")
    intact, count = Path("train.h5").read_bytes(), Chunker.count
    with h5py.File("train.h5") as file:
        offset = file["tokens/data"].id.get_chunk_info(0).byte_offset

    def damage_before_the_second_epoch(chunker, epoch):
        if epoch == 1:
            with Path("train.h5").open("r+b") as file:
                file.seek(offset)
                file.write(b"\x07\x07\x07")
        return count(chunker, epoch)

    with monkeypatch.context() as patch:
        patch.setattr("nnlm.hdf5._CACHE_BYTES", 0)
        patch.setattr("nnlm.data.corpus.reader.BUFFER_BYTES", 1)
        patch.setattr("nnlm.data.corpus.reader.PAGE_BYTES", 1024)
        patch.setattr(Chunker, "count", damage_before_the_second_epoch)
        assert (
            "train.h5, stream 'tokens' is damaged"
            in train("data.train=train.h5", code=2, check_learning=False).stderr
        )
    assert "HDF5-DIAG" not in capfd.readouterr().err
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nnlm-reader")]
    assert [line["epoch"] for line in metrics()] == [1]

    Path("train.h5").write_bytes(intact)
    train("data.train=train.h5")
    train("data.train=train.h5", "output=whole")
    assert bits("run/last.h5") == bits("whole/last.h5")


def test_rerunning_a_finished_run_does_nothing(trained):
    before = snapshot()
    assert "is finished" in train().stderr
    assert snapshot() == before


def test_a_new_horizon_for_a_decaying_schedule_is_announced():
    train(schedule="linear", epochs=1)
    assert "schedule is recomputed" in train(schedule="linear").stderr
    assert [line["epoch"] for line in metrics()] == [1, 2]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.layers.1.order=4", "model.layers.1.order was 3, and is now 4"),
        ("model.layers.2={type: softmax}", 'model.layers.2.type was "nce", and is now "softmax"'),
        ("training.optimizer.learning_rate=0.1", "training.optimizer.learning_rate was 0.02, and is now 0.1"),
        ("training.batch_size=4", "training.batch_size was 8, and is now 4"),
        ("data.vocabulary.size=4", "it had 7 symbols, and now has 4"),
        ("data.train=other.txt", "other.txt) has other content"),
        ("data.valid=other.txt", "data.valid ("),
        ("data.test=null", "data.test was removed"),
    ],
)
def test_a_different_run_is_refused_by_name(trained, setting, named):
    Path("other.txt").write_text(chain_text(9, 500), "utf-8")
    assert named in refusal(*train_arguments(setting, epochs=3))


def test_data_may_move_and_change_its_form(trained):
    Path("train.txt").rename("moved.txt")
    nnlm("prepare", "text", "valid.txt", "-o", "valid.h5")
    train("data.train=moved.txt", "data.valid=valid.h5", epochs=3, log_every=5, checkpoint_every=5)
    assert [line["epoch"] for line in metrics()] == [1, 2, 3]


def test_a_model_that_cannot_be_resumed_is_kept(trained):
    Path("run/last.h5").write_bytes(Path("run/last.h5").read_bytes()[:5000])
    assert "truncated" in refusal(*train_arguments(epochs=3))
    shutil.copy("run/best.h5", "run/last.h5")
    assert "lacks the state" in refusal(*train_arguments(epochs=3))
    Path("run/last.h5").unlink()
    assert "no last.h5" in refusal(*train_arguments(epochs=3))


def test_two_trainers_do_not_share_a_folder(trained):
    with RunFolder(trained).locked():
        assert "another nnlm" in refusal(*train_arguments(epochs=3))
