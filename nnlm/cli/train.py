"""`nnlm train`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH, compute_options


@click.command()
@click.argument("path", metavar="CONFIG", type=PATH)
@click.option("-o", "--output", metavar="DIR", type=PATH, help="The run folder, in place of the config's.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Change one key of the config.")
@compute_options
def train(
    path: Path, output: Path | None, settings: tuple[str, ...], device: str, threads: int | None
) -> None:
    """Train a model. The same command again resumes.

    \b
    Example:
      nnlm train config.yaml --output exp/wide --set model.layers.1.size=1024
    """
    from nnlm.config.load import load_config

    config = load_config(path, settings, output)

    from nnlm.backend.select import open_device
    from nnlm.inference.figures import summary
    from nnlm.training import run

    report = run.train(config, open_device(device, threads), path)
    if report:
        click.echo(f"test {summary(report)}")
