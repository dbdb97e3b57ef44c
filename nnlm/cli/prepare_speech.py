"""`nnlm prepare audio` and `nnlm prepare kaldi`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import COUNT, PATH, F
from nnlm.cli.target_options import pop_targets, target_options
from nnlm.errors import InputError


def _shared_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH),
        click.option(
            "-o", "--output", metavar="OUT.h5", required=True, type=PATH, help="The corpus to write."
        ),
        target_options,
        click.option("--skip-bad", is_flag=True, help="Leave out bad utterances, with a warning."),
        click.option("--allow-pipes", is_flag=True, help="Run the shell commands that end in |."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@_shared_options
@click.option("--segments", type=PATH, metavar="FILE", help="Utterances: 'key recording start end' lines.")
@click.option("--channel", type=click.IntRange(0), metavar="N", help="From 0; default: the mean of all.")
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
@click.option("--threads", type=COUNT, metavar="N", help="CPU threads; by default, one a core.")
def audio(inputs: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Build a corpus of Kaldi's log mel filterbanks from WAV and FLAC.

    INPUT is a wav.scp, a Kaldi data folder, a folder to search, or a recording. Without a wav.scp,
    a recording's key is its name less the suffix.

    \b
    Example:
      nnlm prepare audio data/train --transcripts data/train/text --units chars -o train.h5
    """
    from pydantic import ValidationError

    from nnlm.data.speech.audio import Frontend, prepare_audio

    given = {name: value for name in Frontend.model_fields if (value := options.pop(name)) is not None}
    try:
        frontend = Frontend(**given)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{option} {first['input']}: {first['msg'].removeprefix('Input ')}") from None
    targets = pop_targets(options)
    click.echo(f"{output}: {prepare_audio(inputs, output, frontend, targets=targets, **options)}")


@click.command()
@_shared_options
def kaldi(inputs: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features.

    INPUT is an ark (binary, compressed or text), an scp, a data folder with a feats.scp, an HDF5
    file, or - for an ark on standard input. The prefixes ark: and scp: override the suffix.

    \b
    Example:
      nnlm prepare kaldi data/train/feats.scp --alignments pdfs.ark --classes 3400 -o train.h5
    """
    from nnlm.data.speech.kaldi import prepare_kaldi

    targets = pop_targets(options)
    click.echo(f"{output}: {prepare_kaldi(inputs, output, targets=targets, **options)}")
