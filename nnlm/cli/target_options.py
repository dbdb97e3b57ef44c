"""The options that say what a speech model is to predict."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from nnlm.cli.options import COUNT, PATH, F, combine

if TYPE_CHECKING:
    from nnlm.data.speech.targets import Targets

UNITS = click.Choice(["words", "chars", "unspaced-chars", "sentencepiece"])
TARGET_OPTIONS = (
    "labels",
    "folder_labels",
    "transcripts",
    "units",
    "vocab",
    "sentencepiece",
    "alignments",
    "classes",
    "subsampled",
    "regions",
    "region_label",
    "allow_unmarked",
)


def _files_option(name: str, meaning: str) -> Callable[[F], F]:
    return click.option(name, type=PATH, metavar="FILE", multiple=True, help=f"{meaning} Repeatable.")


def target_options(command: F) -> F:
    return combine(
        _files_option("--labels", "A class an utterance: 'key label' lines."),
        click.option("--folder-labels", is_flag=True, help="A recording's class is its folder's name."),
        _files_option("--transcripts", "For CTC: 'key words...' lines."),
        click.option("--units", type=UNITS, help="Of transcripts; default: words."),
        click.option("--vocab", type=PATH, metavar="FILE", help="Their symbols: a recognizer's tokens.txt."),
        click.option(
            "--sentencepiece", type=PATH, metavar="MODEL", help="Split transcripts with this model."
        ),
        _files_option("--alignments", "A class a frame: a Kaldi ark or scp, or RETURNN's HDF5."),
        click.option(
            "--classes", type=click.IntRange(1, 1 << 24), metavar="N", help="Alignments count from 0 to N-1."
        ),
        click.option("--subsampled", type=COUNT, metavar="K", help="Alignments may have every Kth frame."),
    )(command)


def region_options(command: F) -> F:
    """Times need the frames' shift, which only recordings have."""
    return combine(
        _files_option("--regions", "A class a frame: RTTM, CTM, STM, UEM, or 'key start end label' lines."),
        click.option("--region-label", metavar="WORD", help="One label for all regions, which may overlap."),
        click.option("--allow-unmarked", is_flag=True, help="A recording without regions holds nothing."),
    )(command)


def pop_targets(options: dict[str, Any]) -> "Targets":
    from nnlm.data.speech.targets import Targets

    return Targets(**{name: options.pop(name) for name in TARGET_OPTIONS if name in options})
