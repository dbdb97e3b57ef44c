"""`nnlm export`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH, checkpoint_argument
from nnlm.errors import InputError

_FORMATS = {".safetensors": "safetensors"}


@click.command()
@checkpoint_argument
@click.argument("output", metavar="OUT", type=PATH)
@click.option(
    "--format", "kind", type=click.Choice(sorted({*_FORMATS.values()})), help="By default, OUT's suffix."
)
def export(checkpoint: Path, output: Path, kind: str | None) -> None:
    """Write a model for other programs.

    \b
    Example:
      nnlm export exp/ptb model.safetensors
    """
    from nnlm.export.tensors import export_safetensors
    from nnlm.network.checkpoint import checkpoint_path, load_checkpoint

    if not (kind or output.suffix.lower() in _FORMATS):
        raise InputError(f"{output}: its suffix names no format; use {', '.join(_FORMATS)}, or give --format")
    loaded = load_checkpoint(checkpoint)
    if output.exists() and output.samefile(checkpoint_path(checkpoint)):
        raise InputError(f"{output} is the checkpoint itself; give the export another name")
    export_safetensors(loaded, output)
