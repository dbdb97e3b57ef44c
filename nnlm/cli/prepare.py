"""`nnlm prepare`: build a corpus."""

from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import PATH
from nnlm.cli.prepare_speech import audio, kaldi
from nnlm.cli.target_options import UNITS
from nnlm.errors import InputError

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


@click.group(commands=[audio, kaldi])
def prepare() -> None:
    """Build an HDF5 corpus, in bounded memory."""


@prepare.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", metavar="OUT.h5", required=True, type=PATH, help="The corpus to write.")
@click.option(
    "--vocab-size", type=int, metavar="N", help="Keep N symbols: </s>, <unk> and the commonest words."
)
@click.option("--min-count", type=int, metavar="N", default=1, help="Keep the words seen at least N times.")
@click.option("--vocab", type=PATH, metavar="FILE", help="Keep these words: one a line, or 'word id' lines.")
@click.option("--unk", metavar="WORD", default="<unk>", help="The word for all others; by default, <unk>.")
@click.option("--units", type=UNITS, help="By default, words.")
@click.option("--sentencepiece", "pieces", type=PATH, metavar="MODEL", help="Split words with this model.")
def text(
    inputs: tuple[Path, ...],
    output: Path,
    vocab_size: int | None,
    min_count: int,
    vocab: Path | None,
    unk: str,
    units: Any,
    pieces: Path | None,
) -> None:
    """Build a corpus from UTF-8 text with one sentence a line.

    INPUT may be plain, .gz or .xz, or - for standard input. All words are kept unless an option
    says otherwise; then the others become <unk>. `--units sentencepiece --vocab-size N` trains N pieces.
    `--units unspaced-chars` suits Chinese: characters, with no symbol between words.

    \b
    Example:
      nnlm prepare text news.txt books.txt.gz --vocab-size 50000 -o train.h5
    """
    from nnlm.data.text.prepare import prepare_text
    from nnlm.data.text.units import UnitSettings
    from nnlm.data.text.vocabulary import VocabularyRule

    units = units or ("sentencepiece" if pieces else "words")
    size = vocab_size if units == "sentencepiece" else None
    if (size is not None and size < 3) or bool(size) + bool(pieces) != (units == "sentencepiece"):
        raise InputError("--units sentencepiece takes either --vocab-size N or --sentencepiece MODEL")
    rule = VocabularyRule(None if size else vocab_size, min_count, vocab, unk)
    summary = prepare_text(inputs, output, rule, units=UnitSettings(type=units, size=size, model=pieces))
    click.echo(f"{output}: {summary}")


@prepare.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", metavar="OUT.h5", required=True, type=PATH, help="The corpus to write.")
@click.option("--features", metavar="COLS", help="The inputs; by default, all columns not otherwise named.")
@click.option("--targets", metavar="COLS", help='What to predict; an empty cell means "don\'t care".')
@click.option("--weights", metavar="COLS", help="What the targets' errors are multiplied by.")
@click.option("--stream", "others", metavar="NAME=COLS", multiple=True, help="A further stream; repeatable.")
@click.option("--sequence", metavar="COL", help="Start a sequence where COL changes, not at each file.")
@click.option("--split", metavar="COL", help="Make masks from a column of train, valid and test.")
@click.option("--labels", is_flag=True, help="Read the one target column as class names.")
@click.option("--separator", metavar="CHAR|tab|space", help="What is between cells; by default, detected.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark; by default, detected.")
def table(
    inputs: tuple[Path, ...],
    output: Path,
    others: tuple[str, ...],
    sequence: str | None,
    split: str | None,
    labels: bool,
    separator: str | None,
    decimal: str | None,
    **standard: str | None,
) -> None:
    """Build a corpus from CSV or TSV tables with one frame a row.

    INPUT may be plain, .gz or .xz, or - for standard input. COLS is a comma-separated list of
    header names, or of column numbers and ranges such as 1,3-5.

    \b
    Example:
      nnlm prepare table plant.csv --features valve,pump --targets level -o train.h5
    """
    from nnlm.data.tables import Selection, prepare_table
    from nnlm.formats.table_layout import Dialect

    given = [f"{name}={columns}" for name, columns in sorted(standard.items()) if columns is not None]
    selection = Selection(_streams([*given, *others]), sequence, split, labels)
    summary = prepare_table(inputs, output, selection, Dialect(_separator(separator), decimal))
    click.echo(f"{output}: {summary}")


def _streams(assignments: list[str]) -> dict[str, list[str]]:
    streams: dict[str, list[str]] = {}
    for assignment in assignments:
        name, _, columns = map(str.strip, assignment.partition("="))
        if name in streams:
            raise InputError(f"the stream '{name}' is given twice; list all its columns in one option")
        streams[name] = [item.strip() for item in columns.split(",") if item.strip()]
        if not streams[name]:
            raise InputError(f"the stream '{name}' has no columns; list some, as in --stream extra=a,b")
    return streams


def _separator(given: str | None) -> str | None:
    if given is None:
        return None
    separator = SEPARATOR_NAMES.get(given.lower(), given)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"--separator {given!r} can't separate cells; give one character, tab or space")
    return separator
