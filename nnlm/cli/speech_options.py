"""The options of every command that reads speech."""

from typing import Any

import click

from nnlm.cli.options import PATH, F, combine


def table_options(command: F) -> F:
    return combine(
        click.option("--skip-bad", is_flag=True, help="Leave out bad utterances, with a warning."),
        click.option("--allow-pipes", is_flag=True, help="Run the shell commands that end in |."),
    )(command)


def speech_options(command: F) -> F:
    """For recordings as well as features."""
    return combine(
        click.option(
            "--segments", type=PATH, metavar="FILE", help="Utterances: 'key recording start end' lines."
        ),
        click.option(
            "--channel", type=click.IntRange(0), metavar="N", help="From 0; default: the mean of all."
        ),
        table_options,
    )(command)


def pop_speech_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in ("segments", "channel", "skip_bad", "allow_pipes")}
