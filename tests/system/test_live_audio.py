"""`nnlm detect` at the end of a real pipe."""

import signal
import subprocess
import sys

import pytest
from runs import ONE_CORE
from tones import LIVE, SAMPLES, train_detector

pytestmark = pytest.mark.usefixtures("project")


def test_a_pipe_is_answered_while_open_and_a_signal_loses_no_event():
    train_detector()
    command = [sys.executable, "-m", "nnlm", "detect", "run", *map(str, LIVE), *ONE_CORE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(SAMPLES[:19200].tobytes())  # into the second tone; the pipe holds it all
        process.stdin.flush()
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert [line.split()[3] for line in (first, *process.stdout)] == [b"low", b"high"]
        assert process.wait() == 130
