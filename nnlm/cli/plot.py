"""`nnlm plot`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH
from nnlm.errors import InputError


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

    Given reports of `nnlm detect --json` instead, it draws their misses against their false alarms.

    \b
    Examples:
      nnlm plot exp/fsmn exp/lstm --by time -o curves.png
      nnlm plot small.json large.json -o misses.png
    """
    from nnlm.detection import curves as detection_curves
    from nnlm.training import curves

    reports = {str(run): curve for run in runs if (curve := detection_curves.read_curve(run))}
    if not reports:
        curves.plot(runs, output, by, metric)
    elif others := [run for run in runs if str(run) not in reports]:
        raise InputError(f"{others[0]} is no report of `nnlm detect`, as {min(reports)} is; plot them apart")
    elif metric or by != "epoch":
        raise InputError("--by and --metric are for runs, not for reports of `nnlm detect`; leave them out")
    else:
        curves.save(detection_curves.draw(reports), output)
