"""`nnlm init`."""

import shlex
from pathlib import Path

import click

from nnlm.cli.options import PATH


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Write DIR/config.yaml and a small real corpus, ready to train.

    \b
    Example:
      nnlm init demo && nnlm train demo/config.yaml
    """
    from nnlm.data.text.starter import write_starter

    write_starter(folder)
    click.echo(f"wrote {folder}; next: nnlm train {shlex.quote(str(folder / 'config.yaml'))}")
