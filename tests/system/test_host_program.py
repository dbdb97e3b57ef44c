"""nnlm inside another program, with that program's threads, forks, interrupts and settings."""

import gc
import itertools
import logging
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from pytest import approx
from runs import bits, chain_text, evaluate

import nnlm

pytestmark = pytest.mark.usefixtures("project")

LINES = chain_text(5, 400).splitlines()
WIDE = ["model.layers.0.size=64", "model.layers.1.size=256"]  # so that a second thread gets work


def wide_model():
    return nnlm.build("config.yaml", WIDE, device="cpu", threads=2)


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "nnlm"}


def ends(helper):
    """Once its model is gone."""
    gc.collect()  # frees the arrays, which hold the device
    gc.collect()
    helper.join(60)
    return not helper.is_alive()


def interrupted(work, after):
    """Whether `work` was still going when Ctrl-C came, after so many calls and returns."""
    events = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(events) == after:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > after


def test_a_model_works_after_an_interrupt_at_any_point(monkeypatch):
    # Ctrl-C may land in a finalizer. pytest would keep that traceback, and through its frames the model.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    before, model, lines = helpers(), wide_model(), LINES[:24]
    expected, after = model.score(lines), 0
    while interrupted(partial(model.score, lines), after):
        assert model.score(lines) == expected
        after += 5
    assert after > 500
    model.save("model.h5")
    nnlm.load("model.h5", device="cpu", threads=1).save("model.h5")  # no call still guards its inputs
    (helper,) = helpers() - before
    del model
    assert ends(helper)


def test_threads_may_share_a_model():
    model = wide_model()
    _, state = model.step(["</s>", "a"])
    calls = [
        lambda: model.score(LINES),
        lambda: model.score(LINES[::-1]),
        lambda: model.score(LINES[9:], batch_size=7),
        lambda: model.step(["b", "c"], state)[0].tolist(),
        lambda: model.step(["c", "a"], pickle.loads(pickle.dumps(state)))[0].tolist(),
        lambda: model.step_many(["a", "b"] * 40, [state] * 80)[0].tolist(),
        lambda: list(model.generate(3, seed=1)),
        lambda: model.evaluate("valid.txt"),
        lambda: np.concatenate(model.predict("valid.txt")).tolist(),
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(), calls * 6)) == expected * 6


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    model, context = wide_model(), multiprocessing.get_context("fork")
    expected, results = model.score(LINES), context.SimpleQueue()
    child = context.Process(target=lambda: results.put((model.score(LINES), len(helpers()))))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert results.get() == (expected, 1)
    assert model.score(LINES) == expected


HOST = """
import logging, multiprocessing, signal, threading
import numpy, threadpoolctl

def settings():
    blas = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
    loggers = [(each.level, each.handlers[:]) for each in map(logging.getLogger, (None, "nnlm"))]
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    denormal = float(numpy.float32(1e-38) / numpy.float32(8))
    start = multiprocessing.get_start_method(allow_none=True)
    # A model's threads end with it, and a timer once the compiler's process has been idle for a while.
    threads = [t for t in threading.enumerate() if t.name != "nnlm" and not isinstance(t, threading.Timer)]
    return blas, loggers, handlers, denormal, start, threads, numpy.geterr()

logging.basicConfig(level=logging.WARNING)
threadpoolctl.threadpool_limits(2, "blas")
signal.signal(signal.SIGTERM, print)
before = settings()
import nnlm
nnlm.train("config.yaml", device="cpu", threads=2).evaluate(cache=nnlm.Cache())
assert settings() == before, (before, settings())
"""


def test_the_programs_settings_stay_as_they_were():
    host = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True)
    assert not host.returncode and not host.stderr, host.stderr
    assert "finished" in Path("run/train.log").read_text()


def test_two_threads_train_with_separate_logs(trained, caplog):
    both_begun = threading.Barrier(2, timeout=300)

    def meet(record):
        if record.getMessage().startswith("training in"):
            both_begun.wait()
        return True

    logger = logging.getLogger("nnlm.training.run")
    logger.addFilter(meet)
    try:
        with caplog.at_level(logging.INFO, "nnlm"), ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda run: nnlm.train("config.yaml", output=run, device="cpu", threads=1), "xy"))
    finally:
        logger.removeFilter(meet)
    for run in "xy":
        log = Path(run, "train.log").read_text()
        assert [log.count(text) for text in ("training in", f"/{run}:", "epoch 2,", "finished")] == [1] * 4
        assert bits(run) == bits(trained)
    assert caplog.text.count("finished") == 2


def test_scores_follow_the_parameters(trained):
    model = nnlm.load(trained, device="cpu", threads=1)
    (old,) = model.score_tokens(LINES[:1])
    model.parameters = model.parameters / 2
    model.save("half.h5")
    (new,) = model.score_tokens(LINES[:1])
    (expected,) = nnlm.load("half.h5", device="cpu", threads=1).score(LINES[:1])
    assert new.total == expected != approx(old.total)


def test_files_that_the_program_has_open_in_h5py_are_read(trained):
    corpus, expected = "run/data/valid.h5", evaluate("run", "valid.txt")["log_prob"]
    with h5py.File(corpus), h5py.File("run/best.h5"), h5py.File("run/data/train.h5"):
        assert nnlm.load("run", device="cpu", threads=1).evaluate(corpus)["log_prob"] == approx(expected)
        nnlm.train("config.yaml", ["data.train=run/data/train.h5"], output="again", device="cpu", threads=1)
    assert bits("again") == bits("run")
