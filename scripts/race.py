#!/usr/bin/env python3
"""Train a finished run of configs/ptb-fast.yaml again in PyTorch, and plot both against time.

Both start from the same weights, read the same chunks, and count the time of validating.

\b
Example:
  python scripts/race.py exp/ptb/fast race.svg
"""

import math
from pathlib import Path

import click
import matplotlib
from bench.remote import NNLM, TORCH, Remote
from bench.workloads import Workload
from matplotlib.figure import Figure

from nnlm.backend.cpu.device import available_cores
from nnlm.config.load import load_config
from nnlm.metrics.curves import read_metrics


def draw(curves, output):
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
        axes.annotate(f"{points[-1][1]:.1f}", points[-1], (0, 8), textcoords="offset points", ha="center")
    axes.set(xlabel="seconds, with a point an epoch", ylabel="validation perplexity", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(output)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output", type=Path)
def main(run, output):
    data = load_config(run / "config.yaml").data
    arguments = Workload(run / "config.yaml", "Gated"), data.train, "cpu", available_cores()
    with Remote(NNLM, *arguments) as nnlm:
        loss, noise = nnlm("first_loss")
    with Remote(TORCH, *arguments) as rival:
        if not math.isclose(loss, rival_loss := rival("first_loss", noise), rel_tol=1e-4):
            raise click.ClickException(f"the losses differ: nnlm {loss}, PyTorch {rival_loss}")
        curves = {
            "nnlm": [(line["seconds"], line["valid_perplexity"]) for line in read_metrics(run)],
            "PyTorch": rival("train", data.valid),
        }
    for label, points in curves.items():
        click.echo(f"{label}: " + ", ".join(f"{figure:.1f} at {seconds:.0f} s" for seconds, figure in points))
    draw(curves, output)


if __name__ == "__main__":
    main()
