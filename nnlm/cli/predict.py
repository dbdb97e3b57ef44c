"""`nnlm predict`."""

from pathlib import Path

import click

from nnlm.cli.options import (
    PATH,
    check_output,
    checkpoint_argument,
    choose_format,
    compute_options,
    pass_options,
)

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".tsv": "tsv"}


@click.command()
@checkpoint_argument
@click.argument("data", type=PATH)
@click.option(
    "-o", "--output", metavar="OUT", type=PATH, required=True, help="A file, or - for standard output."
)
@click.option(
    "--format", "kind", type=click.Choice(sorted({*_FORMATS.values()})), help="By default, OUT's suffix."
)
@pass_options
@compute_options
def predict(
    checkpoint: Path,
    data: Path,
    output: Path,
    kind: str | None,
    batch_size: int | None,
    chunk_size: int | None,
    closed_loop: bool,
    warmup: int | None,
    device: str,
    threads: int | None,
) -> None:
    """Write a model's outputs for each frame: values in the targets' units, or natural-log probabilities.

    \b
    Example:
      nnlm predict exp/narx test.h5 --closed-loop -o forecast.csv
    """
    from nnlm.api import load
    from nnlm.data.source import open_data
    from nnlm.inference import outputs

    kind = choose_format(output, kind, _FORMATS, streamed=["csv", "tsv"])
    model = load(checkpoint, device=device, threads=threads)
    check_output(output, data, model.path)
    with open_data(data) as corpus:
        pieces = model.pieces(
            corpus, batch_size=batch_size, chunk_size=chunk_size, closed_loop=closed_loop, warmup=warmup
        )
        if kind == "hdf5":
            outputs.write_hdf5(pieces, model.graph, corpus.keys(), output)
        else:
            outputs.write_table(pieces, model.graph, corpus.keys(), output, "," if kind == "csv" else "\t")
