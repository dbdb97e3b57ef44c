"""`nnlm plot`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH


@click.command()
@click.argument("runs", metavar="RUN...", type=PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The image: .png, .svg, .pdf and so on.")
@click.option(
    "--by",
    type=click.Choice(["epoch", "time", "step"]),
    default="epoch",
    help="The x axis; by default, epoch.",
)
@click.option("--metric", metavar="NAME", help="A field of metrics.jsonl, in place of the validation figure.")
def plot(runs: tuple[Path, ...], output: Path, by: str, metric: str | None) -> None:
    """Draw the validation figure and the training loss of runs, finished or not.

    \b
    Example:
      nnlm plot exp/fsmn exp/lstm --by time -o curves.png
    """
    from nnlm.training import curves

    curves.plot(runs, output, by, metric)
