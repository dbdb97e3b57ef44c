"""`nnlm align`."""

from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import PATH, FiniteRange, checkpoint_argument, compute_options
from nnlm.cli.speech_options import speech_options
from nnlm.outputs import check_suffix, open_output


@click.command()
@checkpoint_argument
@click.argument("data", type=PATH, nargs=-1, required=True)
@click.option(
    "--references", type=PATH, metavar="FILE", multiple=True, help="'key words' lines, unless DATA has them."
)
@click.option("-o", "--output", metavar="OUT", type=PATH, default="-", help="By default, standard output.")
@click.option(
    "--frame-shift",
    type=FiniteRange(0.001, 1000),
    metavar="MS",
    help="Of features that nnlm did not make; by default 10.",
)
@speech_options
@compute_options
def align(
    checkpoint: Path, data: tuple[Path, ...], output: Path, device: str, threads: int | None, **options: Any
) -> None:
    """Find when each word of the transcripts is said, with a CTC model, and write that as CTM.

    DATA is as for `predict`. A line is `key channel start duration word confidence`, in seconds.

    \b
    Example:
      nnlm align exp/ctc data/test/wav.scp --references data/test/text -o test.ctm
    """
    from nnlm.api.model import load
    from nnlm.formats.ctm import ctm_lines

    check_suffix(output, "CTM", ".ctm", ".txt")
    utterances = load(checkpoint, device=device, threads=threads).align(data, **options)
    with open_output(output, options["allow_pipes"]) as file:
        for key, words in utterances:
            file.write(ctm_lines(key, words, options["channel"]).encode())
