"""Event files, as TensorBoard's own reader sees them."""

import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from runs import bits, metrics, signal_in_step, spoiling, train
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from nnlm.formats.tensorboard import EventFile, event_files

pytestmark = pytest.mark.usefixtures("project")

ON = {"tensorboard": True, "log_every": 4}


def points(run="run"):
    """Each tag's steps and values as they stand in the files, with nothing purged by the reader."""
    found = {}
    for file in sorted(Path(run).glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def steps(found):
    return [step for step, _ in found]


def test_the_points_are_those_of_the_log_and_change_no_bit(trained):
    assert not event_files(trained)
    log = train("output=charted", **ON).stderr
    found, lines = points("charted"), metrics("charted")
    for tag, name in ("valid/perplexity", "valid_perplexity"), ("epoch", "epoch"):
        assert found[tag] == [(line["step"], approx(line[name])) for line in lines]
    logged = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+),", log)}
    assert steps(found["train/loss"]) == sorted({*logged, *steps(found["epoch"])})
    assert {step: loss for step, loss in found["train/loss"] if step in logged} == approx(logged, rel=1e-4)
    assert found["train/learning_rate"] == [(step, approx(0.02)) for step in steps(found["train/loss"])]
    assert min(speed for _, speed in found["train/tokens_per_second"]) > 0
    assert bits("charted/last.h5") == bits("run/last.h5")


def test_named_validation_sets_have_their_own_tags():
    train("data.valid={news: valid.txt, books: test.txt}", max_steps=1, **ON)
    (line,) = metrics()
    assert points()["valid/books/perplexity"] == [(1, approx(line["valid"]["books"]["perplexity"]))]


def test_it_may_be_switched_on_and_off_and_a_kill_leaves_no_stale_point(trained):
    train("output=killed", max_steps=6)
    train("output=killed", max_steps=9, **ON)
    shutil.copytree("killed", "saved")
    train("output=killed", max_steps=18, **ON)
    shutil.copy("saved/last.h5", "killed/last.h5")  # as if it had been killed before its next save
    *_, file = event_files(Path("killed"))
    file.write_bytes(file.read_bytes()[:-7])
    train("output=killed", max_steps=13, log_every=4)
    assert steps(points("killed")["train/loss"]) == [8, 9]
    train("output=killed", max_steps=17, **ON)
    assert steps(points("killed")["train/loss"]) == [8, 9, 16, 17]
    train("output=killed")
    assert bits("killed/last.h5") == bits("run/last.h5")


def test_a_recovery_drops_the_undone_points_also_for_a_reader_that_is_watching():
    settings = ON | {"epochs": 3}
    with spoiling(34, np.nan):
        with signal_in_step(33, signal.SIGTERM):
            train(code=143, **settings)
        watching = EventAccumulator("run", size_guidance={"tensors": 0}).Reload()
        assert watching.Tensors("train/loss")[-1].step == 32
        log = train(**settings | {"log_every": 5}).stderr
    back = int(re.search(r"going back to step (\d+)", log)[1])
    rates, validated = points()["train/learning_rate"], [line["step"] for line in metrics()]
    later = range(back // 5 * 5 + 5, validated[-1], 5)
    assert steps(rates) == sorted({*range(4, back, 4), *later, *validated})
    assert rates == [(step, approx(0.02 if step <= back else 0.005)) for step in steps(rates)]
    assert [event.step for event in watching.Reload().Tensors("train/loss")] == steps(rates)


def test_any_step_and_value_is_read_back_and_other_programs_files_stay():
    random, theirs = np.random.default_rng(0), Path("events.out.tfevents.1700000000.host.1.0")
    written = [(1 << power, float(np.float32(random.normal() * 10.0**power))) for power in range(36)]
    theirs.write_text("theirs")
    file = EventFile(Path(), 0)
    for step, value in written:
        file.add(step, {"é" * 70: value, "huge": 1e300})
    for kept in 30, 9, 1:
        EventFile(Path(), written[kept][0])
        assert theirs.read_text() == "theirs"
        theirs.rename("aside")
        assert points(".")["é" * 70] == written[: kept + 1]
        Path("aside").rename(theirs)
