"""`nnlm generate`."""

from pathlib import Path
from typing import Any

import click

from nnlm.cli.options import COUNT, checkpoint_argument, compute_options


@click.command()
@checkpoint_argument
@click.option("-n", "--count", type=COUNT, default=10, metavar="N", help="Sentences; by default 10.")
@click.option("--prompt", default="", metavar="TEXT", help="What each sentence starts with.")
@click.option(
    "--seed", type=click.IntRange(min=0), help="The same seed gives the same text; by default, a new one."
)
@click.option(
    "--temperature", default=1.0, help="Below 1 favours likely words; 0 always takes the likeliest."
)
@click.option("--top-k", type=COUNT, metavar="K", help="Draw from the K likeliest symbols.")
@click.option(
    "--top-p", default=1.0, metavar="P", help="Draw from the likeliest symbols that together reach P."
)
@click.option(
    "--max-tokens", type=COUNT, default=200, metavar="N", help="Cut a sentence after N; by default 200."
)
@compute_options
def generate(checkpoint: Path, device: str, threads: int | None, **options: Any) -> None:
    """Sample sentences from a language model, one a line.

    \b
    Example:
      nnlm generate exp/ptb --prompt "the market" --top-p 0.9 --seed 1
    """
    from nnlm.api import load

    for sentence in load(checkpoint, device=device, threads=threads).generate(**options):
        click.echo(sentence.encode())
