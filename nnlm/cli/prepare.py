"""`nnlm prepare`: build a corpus."""

from pathlib import Path

import click

from nnlm.cli.options import PATH


@click.group()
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
def text(
    inputs: tuple[Path, ...], output: Path, vocab_size: int | None, min_count: int, vocab: Path | None
) -> None:
    """Build a corpus from UTF-8 text with one sentence a line.

    INPUT may be plain, .gz or .xz, or - for standard input. All words are kept unless an option
    says otherwise; then the others become <unk>.

    \b
    Example:
      nnlm prepare text news.txt books.txt.gz --vocab-size 50000 -o train.h5
    """
    from nnlm.data.prepare_text import prepare_text
    from nnlm.data.vocabulary import VocabularyRule

    summary = prepare_text(inputs, output, VocabularyRule(vocab_size, min_count, vocab))
    click.echo(f"{output}: {summary}")
