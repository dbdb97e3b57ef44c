"""The options that say what a speech model is to predict."""

from typing import TYPE_CHECKING, Any

import click

from nnlm.cli.options import COUNT, PATH, F, combine

if TYPE_CHECKING:
    from nnlm.data.speech.targets import Targets

UNITS = click.Choice(["words", "chars", "unspaced-chars", "sentencepiece"])
TARGET_OPTIONS = (
    "labels",
    "transcripts",
    "units",
    "vocab",
    "sentencepiece",
    "alignments",
    "classes",
    "subsampled",
)


def target_options(command: F) -> F:
    return combine(
        click.option("--labels", type=PATH, metavar="FILE", help="A class an utterance: 'key label' lines."),
        click.option("--transcripts", type=PATH, metavar="FILE", help="For CTC: 'key words...' lines."),
        click.option("--units", type=UNITS, help="Of transcripts; default: words."),
        click.option("--vocab", type=PATH, metavar="FILE", help="Their symbols: a recognizer's tokens.txt."),
        click.option(
            "--sentencepiece", type=PATH, metavar="MODEL", help="Split transcripts with this model."
        ),
        click.option("--alignments", type=PATH, metavar="FILE", help="A class a frame: a Kaldi ark or scp."),
        click.option(
            "--classes", type=click.IntRange(1, 1 << 24), metavar="N", help="Alignments count from 0 to N-1."
        ),
        click.option("--subsampled", type=COUNT, metavar="K", help="Alignments may have every Kth frame."),
    )(command)


def pop_targets(options: dict[str, Any]) -> "Targets | None":
    from nnlm.data.speech.targets import Targets

    given = {name: value for name in TARGET_OPTIONS if (value := options.pop(name)) is not None}
    return Targets(**given) if given else None
