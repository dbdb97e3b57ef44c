"""`nnlm info`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import PATH, echo_json, json_option


def _table(layers: list[dict[str, Any]]) -> Iterator[str]:
    rows = [["layer", "type", "from", "width", "parameters", "multiply-adds", "loop", "shapes"]]
    for layer in layers:
        numbers = [f"{layer[key]:,}" for key in ("width", "parameters", "multiply_adds_per_frame")]
        shapes = ", ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in layer["shapes"].items())
        rows.append(
            [
                layer["name"],
                layer["type"],
                ", ".join(layer["from"]),
                *numbers,
                str(layer["loop"] or ""),
                shapes,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.rjust(widths[i]) if 2 < i < 7 else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()


def _lines(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        if key == "layers" and isinstance(value, list):
            yield from ("", *_table(value))
        elif key == "loops" and isinstance(value, list):
            yield from (f"loop {number}: {', '.join(loop)}" for number, loop in enumerate(value, 1))
        elif isinstance(value, dict):
            yield from (f"{indent}{key}:", *_lines(value, indent + "  ")) if value else ()
        elif value is not None:
            yield f"{indent}{key}: {value:,}" if type(value) is int else f"{indent}{key}: {value}"


@click.command()
@click.argument("path", type=PATH)
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Change one key of a config.")
@json_option
def info(path: Path, settings: tuple[str, ...], as_json: bool) -> None:
    """Describe a config, a corpus, a checkpoint or a run folder.

    \b
    Example:
      nnlm info config.yaml --json
    """
    from nnlm.training.describe import describe

    facts = describe(path, settings)
    if as_json:
        echo_json(facts)
    else:
        click.echo("\n".join(_lines(facts)))
