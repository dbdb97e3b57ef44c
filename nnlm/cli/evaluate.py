"""`nnlm eval`."""

import json
from pathlib import Path
from typing import Any

import click

from nnlm.cli.language import ngram_options, open_ngram
from nnlm.cli.options import PATH, checkpoint_argument, compute_options, json_option, pass_options


@click.command("eval")
@checkpoint_argument
@click.argument("data", type=PATH, required=False)
@json_option
@click.option(
    "--references", type=PATH, metavar="FILE", help="For recordings or Kaldi features: their targets."
)
@click.option("--allow-pipes", is_flag=True, help="Run the commands in an scp file.")
@click.option("--mode", type=click.Choice(["unordered", "streamed"]), help="By default, as in training.")
@pass_options
@ngram_options
@compute_options
def evaluate(
    checkpoint: Path, data: Path | None, as_json: bool, device: str, threads: int | None, **options: Any
) -> None:
    """Measure a model on a corpus, text or speech; without DATA, on the run's validation set.

    Perplexity is exactly normalized and counts one </s> a sentence. Log-probabilities are natural logs.
    The batch and chunk size change speed and memory, never the result.

    \b
    Examples:
      nnlm eval exp/ptb ptb.test.txt --json
      nnlm eval exp/ctc data/test/wav.scp --references data/test/text
    """
    from nnlm.api import load
    from nnlm.inference.figures import summary

    model = load(checkpoint, device=device, threads=threads)
    ngram_settings = {name: options.pop(name) for name in list(options) if name.startswith("ngram")}
    report = model.evaluate(data, ngram=open_ngram(model, options["mode"], **ngram_settings), **options)
    click.echo(json.dumps(report) if as_json else f"{report['data']}: {summary(report)}")
