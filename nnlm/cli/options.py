"""Arguments and options that several verbs share."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, final

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, allow_dash=True, readable=False)  # the readers give better messages
COUNT = click.IntRange(min=1)

checkpoint_argument = click.argument("checkpoint", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@final
class FiniteRange(click.FloatRange):
    """Click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{number} is not a finite number", param, ctx)
        return number


def echo_json(report: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null."""
    click.echo(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None)))


def combine(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def compute_options(command: F) -> F:
    device = click.option(
        "--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to compute; auto prefers a GPU."
    )
    threads = click.option("--threads", type=COUNT, metavar="N", help="CPU threads; by default, one a core.")
    return device(threads(command))


def error_options(command: F) -> F:
    """What counts as an error in a transcript."""
    return combine(
        click.option(
            "--error-unit",
            type=click.Choice(["auto", "word", "char"]),
            default="auto",
            help="auto counts characters in scripts without spaces, and words in others.",
        ),
        click.option(
            "--ignore", metavar="WORD", multiple=True, help="Leave out a word such as [laugh]; repeatable."
        ),
        click.option("--fold-case", is_flag=True, help="Letter case makes no error."),
    )(command)
