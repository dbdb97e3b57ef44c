"""`nnlm score`."""

import logging
import math
import sys
from pathlib import Path
from typing import Any

import click

from nnlm.cli.language import ngram_options, number_option, open_ngram, unnormalized_option
from nnlm.cli.options import COUNT, PATH, checkpoint_argument, compute_options
from nnlm.errors import InputError


@click.command()
@checkpoint_argument
@click.argument("text", metavar="[TEXT|-]", type=PATH, default="-")
@click.option("--keys", is_flag=True, help="Each line starts with a key, which is printed before its score.")
@click.option("--log-base", type=click.Choice(["e", "10"]), default="e", help="By default, natural logs.")
@click.option("--costs", is_flag=True, help="Negate the scores, as Kaldi's lm_cost files do.")
@click.option(
    "--per-token", is_flag=True, help="Print a score for each token, </s> last, in place of their sum."
)
@number_option(
    "--oov-penalty", default=0.0, help="Take this natural log off each OOV; ln N spreads <unk> over N words."
)
@unnormalized_option
@ngram_options
@click.option("--batch-size", type=COUNT, metavar="N", help="Lanes; no score depends on it.")
@compute_options
def score(
    checkpoint: Path,
    text: Path,
    keys: bool,
    log_base: str,
    costs: bool,
    per_token: bool,
    oov_penalty: float,
    unnormalized: bool,
    batch_size: int | None,
    device: str,
    threads: int | None,
    **ngram_settings: Any,
) -> None:
    """Print each line's log-probability, </s> included: one answer a line, in order, each line taken alone.

    \b
    Example:
      nnlm score exp/lm nbest/text --keys --costs > costs.txt
    """
    from nnlm.api.model import load
    from nnlm.formats.text import display_name, read_lines, split_words, without_markers

    if str(text) != "-" and not text.exists():
        raise InputError(f"{text} does not exist; check the path")
    model = load(checkpoint, device=device, threads=threads)
    scorer = model.scorer(not unnormalized, batch_size)
    ngram = open_ngram(model, "unordered", **ngram_settings)
    factor = (-1 if costs else 1) / (math.log(10) if log_base == "10" else 1)
    for lines in read_lines(text):
        rows = [row for row in map(split_words, lines) if row or not keys]  # a blank line has no key
        scores = scorer.score((without_markers(row[keys:]) for row in rows), ngram, oov_penalty)
        for row, scored in zip(rows, scores, strict=True):
            numbers = [f"{factor * x:.6f}" for x in (scored.log_probs if per_token else [scored.total])]
            sys.stdout.buffer.write(" ".join(row[:keys] + numbers).encode() + b"\n")
        sys.stdout.buffer.flush()
    kind = "unnormalized " * unnormalized + ("costs" if costs else "log-probabilities")
    logging.getLogger(__name__).info("the scores are %s, in base %s", kind, log_base)
    scorer.oovs.report(display_name(text))
