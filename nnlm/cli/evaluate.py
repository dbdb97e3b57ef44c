"""`nnlm eval`."""

import json
from pathlib import Path

import click

from nnlm.cli.options import COUNT, PATH, checkpoint_argument, compute_options, json_option


@click.command("eval")
@checkpoint_argument
@click.argument("data", type=PATH, required=False)
@json_option
@click.option("--mode", type=click.Choice(["unordered", "streamed"]), help="By default, as in training.")
@click.option("--batch-size", type=COUNT, metavar="N", help="Lanes; streamed data is always read on one.")
@click.option("--chunk-size", type=COUNT, metavar="N", help="Frames a lane at a time.")
@compute_options
def evaluate(
    checkpoint: Path,
    data: Path | None,
    as_json: bool,
    mode: str | None,
    batch_size: int | None,
    chunk_size: int | None,
    device: str,
    threads: int | None,
) -> None:
    """Measure a model on a corpus or text; without DATA, on the run's validation set.

    Perplexity is exactly normalized and counts one </s> a sentence. Log-probabilities are natural logs.
    The batch and chunk size change speed and memory, never the result.

    \b
    Example:
      nnlm eval exp/ptb ptb.test.txt --json
    """
    from nnlm.backend.select import open_device
    from nnlm.inference.evaluate import summary
    from nnlm.inference.model import Model

    report = Model(checkpoint, open_device(device, threads)).evaluate(data, mode, batch_size, chunk_size)
    click.echo(json.dumps(report) if as_json else f"{report['data']}: {summary(report)}")
