"""Signals, and standard streams that are closed or lose their reader."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from runs import (
    ONE_CORE,
    bits,
    history,
    into_closed_pipe,
    nnlm,
    saved_step,
    signal_in_step,
    start,
    train,
    train_arguments,
)

import nnlm as library

pytestmark = pytest.mark.usefixtures("project")

WARNINGS = [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGURG]
ENDLESS = train_arguments(epochs=10**6, log_every=1)
NNLM = [sys.executable, "-m", "nnlm"]
IN_ITS_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


@pytest.fixture
def set_handler():
    with ExitStack() as stack:
        yield lambda number, handler: stack.callback(signal.signal, number, signal.signal(number, handler))


@pytest.mark.parametrize("number", WARNINGS, ids=lambda number: number.name)
def test_a_schedulers_warning_saves_and_stops_even_if_it_is_repeated(trained, number, set_handler):
    set_handler(number, signal.SIG_DFL)
    with signal_in_step(7, number, number):
        assert "saved at step 7;" in train("output=warned", code=128 + number).stderr
    assert (saved_step("warned/last.h5"), signal.getsignal(number)) == (7, signal.SIG_DFL)
    train("output=warned")
    assert bits("warned/last.h5") == bits("run/last.h5")


def test_a_warning_that_is_ignored_or_is_the_programs_own_stays_so(set_handler):
    received = []
    set_handler(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    set_handler(signal.SIGUSR1, lambda number, _: received.append(number))
    with signal_in_step(2, signal.SIGHUP, signal.SIGUSR1):
        library.train("config.yaml", ["training.max_steps=4"], device="cpu", threads=1)
    assert (saved_step("run/last.h5"), received) == (4, [signal.SIGUSR1])


def logged_steps():
    log = Path("run/train.log")
    return log.read_text().count(" step ") if log.exists() else 0


def wait_for_more_steps(process):
    wanted = logged_steps() + 20
    while logged_steps() < wanted:
        assert process.poll() is None
        time.sleep(0.01)


def assert_goes_on_until_warned(process):
    wait_for_more_steps(process)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 128 + signal.SIGUSR1
    assert f"saved at step {saved_step('run/last.h5')};" in Path("run/train.log").read_text()


def test_training_outlives_the_reader_of_its_log():
    with start(*ENDLESS) as process, ExitStack() as stack:
        stack.callback(process.kill)
        assert any(line.startswith("step 1:") for line in process.stderr)
        process.stderr.close()
        assert_goes_on_until_warned(process)


def test_training_outlives_its_terminal(set_handler):
    set_handler(signal.SIGHUP, signal.SIG_DFL)
    window, terminal = pty.openpty()
    command = [sys.executable, "-c", IN_ITS_TERMINAL, *NNLM[1:], *ENDLESS]
    with subprocess.Popen(command, stdin=terminal) as process, ExitStack() as stack:
        stack.callback(process.kill)
        os.close(terminal)
        with os.fdopen(window, "rb") as screen:  # closing it hangs up, and the kernel sends SIGHUP
            assert any(b"step 1:" in line for line in screen)
        assert_goes_on_until_warned(process)


def in_shell(redirections, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *NNLM, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_without_standard_error_the_output_has_only_results(trained):
    Path("odd.txt").write_text("a b\nyak gnu\n")
    expected = nnlm("score", "run", "odd.txt", *ONE_CORE)
    found = in_shell("2>&-", "score", "run", "odd.txt", *ONE_CORE)
    assert expected.stderr and (found.returncode, found.stdout) == (0, expected.stdout)
    for mistake in ("absent.txt", "--no-such-option"):
        refused = in_shell("2>&-", "score", "run", mistake, *ONE_CORE)
        assert (refused.returncode, refused.stdout) == (2, "")


@pytest.mark.parametrize("redirections", [">&-", "<&- >&- 2>&-"])
def test_training_needs_no_standard_stream(trained, redirections):
    result = in_shell(redirections, *train_arguments("output=closed"))
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert bits("closed") == bits("run")
    assert Path("closed/train.log").read_text().count("finished") == 1


def test_predicting_into_a_closed_pipe_is_quiet(trained):
    assert into_closed_pipe("predict", "run", "test.txt", "-o", "-", *ONE_CORE) == (
        "device: cpu, 1 thread\n",
        141,
    )


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_run_resumes_to_the_same_bits(number, code):
    settings = {"epochs": 10**6, "checkpoint_every": 3, "log_every": 25}
    with start(*train_arguments(**settings)) as process:
        try:
            assert any(line.startswith("step 25:") for line in process.stderr)
        finally:
            process.send_signal(number)
        log = process.stderr.read()
    step = saved_step("run/last.h5")
    assert process.returncode == code
    assert number == signal.SIGKILL or f"saved at step {step};" in log
    assert f"resuming at step {step} " in train(max_steps=step + 30, **settings).stderr
    train("output=whole", max_steps=step + 30, **settings)
    assert bits("run/last.h5") == bits("whole/last.h5")
    assert bits("run") == bits("whole")
    assert history("run") == history("whole")
