"""A command's log, its exit codes, and its standard streams, which may be closed or lose their reader."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from nnlm.cli.flags import flag
from nnlm.errors import InputError, Interrupted, RunError, spelling_options
from nnlm.outputs import STDOUT, guarding_inputs, note_output
from nnlm.signals import ending_at_once


def _discard(descriptor: int) -> None:
    """Point a stream at /dev/null, so that Python does not complain at exit of what it could not flush."""
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


def _prepare_streams() -> None:
    """A closed stream becomes /dev/null. Otherwise the next file to be opened would take its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(descriptor)
            mode = "w" if descriptor else "r"
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a summary may name what the locale cannot spell


def _say(line: str) -> None:
    """Print on standard error, above any progress bar. The work goes on if nobody is reading."""
    from nnlm.progress import ProgressBar

    try:
        ProgressBar.write(line, sys.stderr)
    except OSError:
        _discard(sys.stderr.fileno())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            _say(("warning: " if record.levelno == logging.WARNING else "") + record.getMessage())


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("nnlm")
    handlers, level = logger.handlers, logger.level
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def _fail(message: object, code: int) -> NoReturn:
    _say(f"nnlm: {message}")
    sys.exit(code)


class Commands(click.Group):
    """It runs a command with its log on standard error, and turns a failure into a message and exit code."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _prepare_streams()
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _logging_to_stderr(), ending_at_once(), guarding_inputs(), spelling_options(flag):
                note_output(STDOUT)
                super().invoke(ctx)
            sys.stdout.flush()
        except InputError as error:
            _fail(f"error: {error}", 2)
        except BrokenPipeError:
            _discard(sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except (RunError, OSError) as error:
            _fail(f"error: {error}", 1)
        except MemoryError:
            _fail("error: out of memory; lower the batch size, the chunk size or the model's sizes", 1)
        except Interrupted as error:
            _fail(f"interrupted: {error}", 128 + error.signal)
