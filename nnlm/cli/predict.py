"""`nnlm predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nnlm.api.requests.shared import SpeechOptions
from nnlm.cli.options import (
    PATH,
    FiniteRange,
    checkpoint_argument,
    compute_options,
    pass_options,
)
from nnlm.cli.speech_options import pop_speech_options, speech_options
from nnlm.errors import InputError
from nnlm.outputs import check_hdf5_output, choose_format, note_output, open_output

if TYPE_CHECKING:
    from nnlm.formats.ark_writer import Destination

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".ark": "ark"}


@click.command()
@checkpoint_argument
@click.argument("data", type=PATH, nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=PATH,
    required=True,
    help="A file, - for standard output, or ark:FILE as in Kaldi.",
)
@click.option(
    "--format", "kind", type=click.Choice(sorted({*_FORMATS.values()})), help="By default, OUT's suffix."
)
@click.option("--layer", metavar="NAME", help="For text and ark: which output, if not the first.")
@click.option("--probabilities", is_flag=True, help="Write posteriors, not their logs (hdf5, csv, tsv).")
@click.option("--prior-scale", type=FiniteRange(min=0), default=1.0, help="For ark; 0 gives log-posteriors.")
@click.option(
    "--prior-floor", type=FiniteRange(0, 1), default=1e-6, help="For ark: rarer classes are suppressed."
)
@click.option(
    "--input-rate", is_flag=True, help="Repeat a subsampling model's frames, to one an input frame."
)
@speech_options
@pass_options
@compute_options
def predict(
    checkpoint: Path,
    data: tuple[Path, ...],
    output: Path,
    kind: str | None,
    layer: str | None,
    probabilities: bool,
    prior_scale: float,
    prior_floor: float,
    device: str,
    threads: int | None,
    **options: Any,
) -> None:
    """Write a model's outputs for a corpus, recordings or Kaldi features.

    Speech is any input of `prepare audio` or `prepare kaldi`, or several.

    \b
    hdf5, csv, tsv  each frame's values in the targets' units, or its natural-log posteriors
    text            `key words`: a transcript, an utterance's label, or each frame's best class
    ark             log-posteriors less log priors, as Kaldi's decoders take them

    \b
    Examples:
      nnlm predict exp/narx test.h5 --closed-loop -o forecast.csv
      nnlm predict exp/ctc recordings/ -o - --format text
      nnlm predict exp/dfsmn feats.scp --input-rate -o ark:- | latgen-faster-mapped MDL FST ark:- ark:lat
    """
    from nnlm.api.model import load
    from nnlm.export import predictions
    from nnlm.formats.ark_writer import open_matrices, parse_destination

    speech = pop_speech_options(options)
    allow_pipes = speech["allow_pipes"]
    destination = parse_destination(output)
    kind = _choose_format(destination, kind)
    if probabilities and kind in ("text", "ark"):
        raise click.UsageError(f"--probabilities does not apply to the format {kind}")
    for path in filter(None, (destination.path, destination.script)):
        note_output(path)
    model = load(checkpoint, device=device, threads=threads)
    graph, name = model.graph, model.output_name(layer)
    with model.open(data, SpeechOptions(**speech)) as corpus:
        only = name if kind in ("text", "ark") else None
        pieces, keys = model.predictions(corpus, output=only, **options), corpus.keys()
        if probabilities:
            pieces = predictions.exponentiated(pieces, graph)
        if kind == "hdf5":
            predictions.write_hdf5(pieces, graph, keys, destination.path)
        elif kind == "ark":
            offsets = predictions.prior_offsets(graph, name, prior_scale, prior_floor)
            with open_matrices(destination, allow_pipes) as writer:
                predictions.write_ark(pieces, name, offsets, keys, writer)
        else:
            with open_output(destination.path, allow_pipes) as file:
                if kind == "text":
                    predictions.write_text(pieces, graph, name, keys, file)
                else:
                    predictions.write_table(pieces, graph, keys, file, "," if kind == "csv" else "\t")


def _choose_format(destination: "Destination", given: str | None) -> str:
    from nnlm.outputs import HDF5, check_suffix

    if not destination.is_table:
        kind = choose_format(destination.path, given, _FORMATS, streamed="csv")
        suffixes = {"hdf5": HDF5, "ark": (".ark",), "text": (".txt", ".ark")}.get(kind, (f".{kind}", ".txt"))
        check_suffix(destination.path, kind, *suffixes)
        if kind == "hdf5":
            check_hdf5_output(destination.path)
        return kind
    if given in (None, "ark") or (given == "text" and not destination.script):
        return given or "ark"
    raise InputError(f"--format {given} cannot be written to this Kaldi table; give a plain file name")
