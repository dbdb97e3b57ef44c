"""The `nnlm` command: its verbs, its log and its exit codes.

A verb imports what it needs only when it runs, so that --help is instant.
"""

import io
import logging
import os
import signal
import sys
import threading
from functools import partial
from typing import Any, NoReturn

import click

from nnlm.cli import (
    evaluate,
    export,
    generate,
    info,
    init,
    plot,
    predict,
    prepare,
    rescore,
    schema,
    score,
    train,
)
from nnlm.errors import InputError, Interrupted, RunError
from nnlm.files import remove_scratch
from nnlm.outputs import STDOUT, guarding_inputs, note_output


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from nnlm.progress import ProgressBar

        if not getattr(record, "file_only", False):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            ProgressBar.write(prefix + record.getMessage(), sys.stderr)  # above a bar, not through it


def _fail(message: object, code: int) -> NoReturn:
    click.echo(f"nnlm: {message}", err=True)
    sys.exit(code)


def _end_at_once(number: int, _: object) -> NoReturn:
    """Not by an exception, which HDF5's callbacks and destructors can lose. Training has its own handler."""
    try:
        remove_scratch()
        os.write(2, b"nnlm: interrupted\n")
    finally:
        os._exit(128 + number)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("nnlm")
        logger.handlers = [_StderrHandler()]
        logger.setLevel(logging.INFO)
        for number in (signal.SIGINT, signal.SIGTERM):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) != signal.SIG_IGN
            ):
                ctx.call_on_close(partial(signal.signal, number, signal.signal(number, _end_at_once)))
        try:
            with guarding_inputs():
                note_output(STDOUT)
                super().invoke(ctx)
            sys.stdout.flush()
        except InputError as error:
            _fail(f"error: {error}", 2)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains at exit
            sys.exit(128 + signal.SIGPIPE)
        except (RunError, OSError) as error:
            _fail(f"error: {error}", 1)
        except MemoryError:
            _fail("error: out of memory; lower the batch size, the chunk size or the model's sizes", 1)
        except Interrupted as error:
            _fail(f"interrupted: {error}", 128 + error.signal)


@click.group("nnlm", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nnlm")
def main() -> None:
    """Train and use FSMN, recurrent and NCE language and speech models.

    \b
    Example:
      nnlm init demo && nnlm train demo/config.yaml && nnlm eval demo/run

    \b
    Completion in bash (or likewise zsh):
      eval "$(_NNLM_COMPLETE=bash_source nnlm)"
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a summary may name what the locale cannot spell


for _command in (
    init.init,
    prepare.prepare,
    train.train,
    evaluate.evaluate,
    score.score,
    rescore.rescore,
    generate.generate,
    predict.predict,
    info.info,
    plot.plot,
    export.export,
    schema.schema,
):
    main.add_command(_command)
