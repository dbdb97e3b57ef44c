"""The standard streams, which may be closed from the start or lose their reader."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def discard(descriptor: int) -> None:
    """Make it /dev/null, so that Python does not complain at exit of what it could not flush."""
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def prepare_streams() -> None:
    """A closed stream becomes /dev/null. Otherwise the next file to be opened would take its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            discard(descriptor)
            mode = "w" if descriptor else "r"
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a summary may name what the locale cannot spell


def say(line: str) -> None:
    """On standard error, above any progress bar. The work goes on if nobody is reading."""
    from nnlm.progress import ProgressBar

    try:
        ProgressBar.write(line, sys.stderr)
    except OSError:
        discard(sys.stderr.fileno())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            say(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage())


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("nnlm")
    handlers, level = logger.handlers, logger.level
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
