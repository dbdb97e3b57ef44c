"""Arguments and options that several verbs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, allow_dash=True, readable=False)  # the readers give better messages
COUNT = click.IntRange(min=1)

checkpoint_argument = click.argument("checkpoint", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def compute_options(command: F) -> F:
    device = click.option(
        "--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to compute; auto prefers a GPU."
    )
    threads = click.option("--threads", type=COUNT, metavar="N", help="CPU threads; by default, one a core.")
    return device(threads(command))
