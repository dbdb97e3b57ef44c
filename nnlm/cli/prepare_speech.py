"""`nnlm prepare audio` and `nnlm prepare kaldi`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import COUNT, PATH, F
from nnlm.cli.speech_options import speech_options, table_options
from nnlm.cli.target_options import pop_targets, region_options, target_options
from nnlm.errors import InputError
from nnlm.outputs import check_hdf5_output


def _shared_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH),
        click.option(
            "-o", "--output", metavar="OUT.h5", required=True, type=PATH, help="The corpus to write."
        ),
        target_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@_shared_options
@region_options
@speech_options
@click.option("--keep-audio", is_flag=True, help="Store the samples too, for data.augment.")
@click.option("--sample-rate", type=int, metavar="HZ", help="Resample; default: the first recording's.")
@click.option("--mel-bins", type=int, metavar="N", help="Features a frame; default: 40.")
@click.option("--frame-length", type=float, metavar="MS", help="Default: 25.")
@click.option("--frame-shift", type=float, metavar="MS", help="Default: 10.")
@click.option("--low-frequency", type=float, metavar="HZ", help="Default: 20.")
@click.option("--high-frequency", type=float, metavar="HZ", help="0 (default) or less: from half the rate.")
@click.option("--preemphasis", type=float, metavar="X", help="Default: 0.97.")
@click.option("--window", metavar="NAME", help="povey (default), hamming, hanning, blackman, rectangular.")
@click.option("--snip-edges/--no-snip-edges", default=True, help="Only whole frames (default), or pad.")
@click.option("--dither", type=float, metavar="X", help="Noise, in 16-bit steps; default: 0.")
@click.option("--round-samples/--no-round-samples", default=True, help="To 16-bit steps (default), or not.")
@click.option("--threads", type=COUNT, metavar="N", help="CPU threads; by default, one a core.")
def audio(inputs: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Build a corpus of Kaldi's log mel filterbanks from WAV, FLAC, MP3 and other audio.

    INPUT is a wav.scp, a Kaldi data folder, a folder to search, a recording, or a manifest of NeMo,
    wenet, lhotse or Common Voice, with its transcripts. A file's key is its name less the suffix.

    \b
    Example:
      nnlm prepare audio data/train --transcripts data/train/text --units chars -o train.h5
    """
    from pydantic import ValidationError

    from nnlm.data.speech.audio import prepare_audio
    from nnlm.data.speech.frontend import Frontend
    from nnlm.data.speech.sources import check_one_stdin, open_sources

    given = {name: value for name in Frontend.model_fields if (value := options.pop(name)) is not None}
    try:
        frontend = Frontend(**given)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{option} {first['input']}: {first['msg'].removeprefix('Input ')}") from None
    targets = pop_targets(options)
    check_one_stdin([*inputs, *targets.paths, options["segments"]])
    check_hdf5_output(output)
    with open_sources(inputs, "audio", options["allow_pipes"], output.parent) as sources:
        click.echo(f"{output}: {prepare_audio(sources, output, frontend, targets=targets, **options)}")


@click.command()
@_shared_options
@table_options
def kaldi(inputs: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features.

    INPUT is an ark (binary, compressed or text), an scp, a data folder with a feats.scp, an HDF5
    file, or - for an ark on standard input. The prefixes ark: and scp: override the suffix.

    \b
    Example:
      nnlm prepare kaldi data/train/feats.scp --alignments pdfs.ark --classes 3400 -o train.h5
    """
    from nnlm.data.speech.kaldi import prepare_kaldi
    from nnlm.data.speech.sources import check_one_stdin, open_sources

    targets = pop_targets(options)
    check_one_stdin([*inputs, *targets.paths])
    check_hdf5_output(output)
    with open_sources(inputs, "features", options["allow_pipes"], output.parent) as sources:
        click.echo(f"{output}: {prepare_kaldi(sources, output, targets=targets, **options)}")
