"""`nnlm export`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH, check_output, checkpoint_argument, choose_format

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

    choose_format(output, kind, _FORMATS)
    loaded = load_checkpoint(checkpoint)
    check_output(output, checkpoint_path(checkpoint))
    export_safetensors(loaded, output)
