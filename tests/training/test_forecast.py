"""The steps and the time that the log says are left."""

import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runs import metrics, signal_in_step, train

from nnlm.config.run import TrainingSettings
from nnlm.training import loop
from nnlm.training.forecast import duration, last_step, validations_left
from nnlm.training.progress import Progress
from nnlm.training.step import TrainingStep

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("seed", range(3))
def test_the_counts_are_those_of_walking_through_the_run(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        chunks, epochs, rounds, every, most, taken = random.integers(1, [12, 9, 4, 9, 50, 5]).tolist()
        settings = TrainingSettings(
            epochs=epochs,
            validate_epochs=rounds,
            validate_every=every if random.random() < 0.7 else None,
            max_steps=most if random.random() < 0.5 else None,
            accumulate=taken if random.random() < 0.8 else "epoch",
        )
        places = [Progress()]
        while not (now := places[-1]).at_horizon(settings):
            ended, chunk = divmod(min(chunks, now.chunk + settings.chunks_a_step(chunks)), chunks)
            places.append(Progress(step=now.step + 1, epoch=now.epoch + ended, chunk=chunk))
        validates = [
            each is now
            or (not each.chunk and each.epoch % rounds == 0)
            or each.step % (settings.validate_every or 1000) == 0
            for each in places
        ]
        for each in places[:-1]:
            assert last_step(each, settings, chunks) == now.step
            assert validations_left(each, settings, chunks) == sum(validates[each.step + 1 :])


@pytest.mark.parametrize("settings", [{"accumulate": 3, "validate_every": 5}, {"max_steps": 33}])
def test_the_log_foretells_the_end_also_after_resuming(monkeypatch, settings):
    """On this clock, a step takes 2 seconds and a validation 30."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def taking(seconds, work):
        def timed(*arguments):
            clock.now += seconds
            return work(*arguments)

        return timed

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(TrainingStep, "step", taking(2, TrainingStep.step))
    monkeypatch.setattr(loop.Trainer, "_evaluations", taking(30, loop.Trainer._evaluations))
    settings = settings | {"mode": "streamed", "epochs": 3, "log_every": 4, "validate_epochs": 1}
    with signal_in_step(9, signal.SIGTERM):
        printed = train(code=143, **settings).stderr
    printed += train(**settings).stderr
    validated = [line["step"] for line in metrics()]
    for log in printed, Path("run/train.log").read_text():
        assert re.findall(r"(\d+) steps in all", log) == [str(validated[-1])] * 2
        found = re.findall(r"(epoch \S+ )?step (\d+): .*; (\d+) steps? and (\S+) left(.*)", log)
        assert len(found) == (validated[-1] - 1) // 4 + len(validated) - 1
        for is_validation, step, steps, time, rest in found:
            assert int(step) + int(steps) == validated[-1]
            to_come = sum(each >= int(step) + bool(is_validation) for each in validated)
            is_timed = to_come < len(validated)
            assert time == duration(2 * int(steps) + 30 * to_come * is_timed)
            assert rest == ("" if is_timed else ", plus validation")


def test_a_run_that_may_stop_early_gives_a_bound():
    log = train(patience=1, max_steps=3, log_every=2).stderr
    assert "at most 3 steps in all" in log and "; at most 1 step and " in log


def test_durations():
    assert list(map(duration, [0.4, 59.6, 3599, 90061])) == ["0:00", "1:00", "59:59", "25:01:01"]
