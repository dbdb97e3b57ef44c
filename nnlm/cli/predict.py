"""`nnlm predict`."""

from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import (
    PATH,
    check_output,
    checkpoint_argument,
    choose_format,
    compute_options,
    pass_options,
)

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".ark": "ark"}


@click.command()
@checkpoint_argument
@click.argument("data", type=PATH)
@click.option(
    "-o", "--output", metavar="OUT", type=PATH, required=True, help="A file, or - for standard output."
)
@click.option(
    "--format", "kind", type=click.Choice(sorted({*_FORMATS.values()})), help="By default, OUT's suffix."
)
@click.option("--layer", metavar="NAME", help="For text and ark: which output, if not the first.")
@click.option("--probabilities", is_flag=True, help="Write posteriors, not their logs (hdf5, csv, tsv).")
@click.option(
    "--prior-scale", type=click.FloatRange(min=0), default=1.0, help="For ark; 0 gives log-posteriors."
)
@click.option(
    "--prior-floor", type=click.FloatRange(0, 1), default=1e-6, help="For ark: rarer classes are suppressed."
)
@click.option("--allow-pipes", is_flag=True, help="Run the commands in an scp file.")
@pass_options
@compute_options
def predict(
    checkpoint: Path,
    data: Path,
    output: Path,
    kind: str | None,
    layer: str | None,
    probabilities: bool,
    prior_scale: float,
    prior_floor: float,
    allow_pipes: bool,
    device: str,
    threads: int | None,
    **options: Any,
) -> None:
    """Write a model's outputs for a corpus, recordings or Kaldi features.

    \b
    hdf5, csv, tsv  each frame's values in the targets' units, or its natural-log posteriors
    text            `key words`: a transcript, an utterance's label, or each frame's best class
    ark             log-posteriors less log priors, as Kaldi's decoders take them

    \b
    Examples:
      nnlm predict exp/narx test.h5 --closed-loop -o forecast.csv
      nnlm predict exp/ctc recordings/ -o - --format text
      nnlm predict exp/dfsmn feats.scp -o - --format ark | latgen-faster-mapped MDL FST ark:- ark:lat
    """
    from nnlm.api import load
    from nnlm.export import predictions as outputs
    from nnlm.export import speech_predictions as speech_outputs

    kind = choose_format(output, kind, _FORMATS, streamed=["csv", "tsv", "text", "ark"])
    if probabilities and kind in ("text", "ark"):
        raise click.UsageError(f"--probabilities does not apply to the format {kind}")
    model = load(checkpoint, device=device, threads=threads)
    graph, name = model.graph, model.output_name(layer)
    check_output(output, data, model.path)
    with model.open(data, allow_pipes) as corpus:
        only = name if kind in ("text", "ark") else None
        pieces, keys = model.pieces(corpus, output=only, **options), corpus.keys()
        if probabilities:
            pieces = outputs.exponentiated(pieces, graph)
        if kind == "hdf5":
            return outputs.write_hdf5(pieces, graph, keys, output)
        with outputs.open_output(output) as file:
            if kind == "text":
                speech_outputs.write_text(pieces, graph, name, keys, file)
            elif kind == "ark":
                offsets = speech_outputs.prior_offsets(graph, name, prior_scale, prior_floor)
                speech_outputs.write_ark(pieces, name, offsets, keys, file)
            else:
                outputs.write_table(pieces, graph, keys, file, "," if kind == "csv" else "\t")
