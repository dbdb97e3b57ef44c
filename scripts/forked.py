"""Running nnlm's commands in forks of this process, which start at once. Use one thread before forking."""

import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from nnlm.cli.main import main

ONE_CORE = "--device=cpu", "--threads=1"
TRACEBACK = 99  # as an exit code
_PATIENCE_SECONDS = 60


def here(*arguments):
    """Run a command that must succeed in this process, so that forks find its code loaded."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    if result.exit_code:
        sys.exit(result.output)
    return result.stdout


@contextmanager
def forked(*arguments):
    """Gives the process id and its log. Results go to the file `stdout`. A hang ends by SIGALRM."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if not (process := os.fork()):
        code = TRACEBACK
        try:
            os.dup2(writer, 2)
            os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            signal.alarm(_PATIENCE_SECONDS)
            main(arguments)
        except SystemExit as stop:
            code = stop.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    os.close(writer)
    with os.fdopen(reader, errors="replace") as log:
        try:
            yield process, log
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
            raise


def exit_code(process):
    """Negative for a signal."""
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def write_text(name, seed, lines):
    """Random sentences, in which a word tends to be followed by the next in the alphabet."""
    random = np.random.default_rng(seed)
    sentences = (np.cumsum(random.geometric(0.6, random.integers(3, 12))) % 26 for _ in range(lines))
    Path(name).write_text("".join(" ".join(chr(97 + word) for word in words) + "\n" for words in sentences))
