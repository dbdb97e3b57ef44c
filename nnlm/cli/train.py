"""`nnlm train`."""

import logging
from pathlib import Path

import click

from nnlm.cli.options import PATH, compute_options
from nnlm.errors import InputError
from nnlm.signals import ending_at_once


@click.command()
@click.argument("path", metavar="CONFIG", type=PATH)
@click.option("-o", "--output", metavar="DIR", type=PATH, help="The run folder, in place of the config's.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Change one key of the config.")
@click.option("--profile", is_flag=True, help="First print a step's time, by layer and by operation.")
@compute_options
def train(
    path: Path,
    output: Path | None,
    settings: tuple[str, ...],
    profile: bool,
    device: str,
    threads: int | None,
) -> None:
    """Train a model. The same command again resumes.

    \b
    Examples:
      nnlm train config.yaml --output exp/wide --set model.layers.1.size=1024
      mpiexec -n 4 nnlm train config.yaml
    """
    from nnlm.backend.ranks import join_ranks
    from nnlm.backend.select import open_device
    from nnlm.config.load import load_config
    from nnlm.training import run

    ranks = join_ranks()
    with ending_at_once(outlive_terminal=True), ranks.ending_together():
        ranks.check_one_job(
            {"working folder": Path.cwd(), "config": path, "--output": output, "--set": settings}
        )
        if not ranks.leads:
            logging.getLogger("nnlm").setLevel(logging.ERROR)
            return run.follow(open_device(device, threads, ranks))
        if profile and ranks.size > 1:
            raise InputError("--profile times one process; run it without mpiexec")
        config = load_config(path, settings, output)
        report = run.train(config, open_device(device, threads, ranks), path, click.echo if profile else None)
    if report:
        click.echo(f"test {report.summary()}")
