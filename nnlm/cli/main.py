"""The `nnlm` command: its verbs, its log and its exit codes.

A verb imports what it needs only when it runs, so that --help is instant.
"""

import signal
import sys
from typing import Any, NoReturn

import click

from nnlm.cli import inference, searching, training
from nnlm.cli.flags import flag
from nnlm.cli.streams import discard, logging_to_stderr, prepare_streams, say
from nnlm.errors import InputError, Interrupted, RunError, spelling_options
from nnlm.outputs import STDOUT, guarding_inputs, note_output
from nnlm.signals import ending_at_once


def _fail(message: object, code: int) -> NoReturn:
    say(f"nnlm: {message}")
    sys.exit(code)


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        prepare_streams()
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with logging_to_stderr(), ending_at_once(), guarding_inputs(), spelling_options(flag):
                note_output(STDOUT)
                super().invoke(ctx)
            sys.stdout.flush()
        except InputError as error:
            _fail(f"error: {error}", 2)
        except BrokenPipeError:
            discard(sys.stdout.fileno())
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


for _command in (
    training.init,
    training.prepare,
    training.train,
    inference.eval_,
    searching.score,
    searching.rescore,
    inference.generate,
    inference.predict,
    searching.decode,
    searching.align,
    inference.detect,
    training.info,
    training.plot,
    inference.export,
    training.schema,
):
    main.add_command(_command)
