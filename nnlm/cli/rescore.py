"""`nnlm rescore`."""

import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from nnlm.cli.language import ngram_options, number_option, open_ngram, unnormalized_option
from nnlm.cli.options import PATH, checkpoint_argument, compute_options, echo_json, error_options, json_option
from nnlm.errors import InputError
from nnlm.outputs import is_stdout, open_output


@click.command()
@checkpoint_argument
@click.argument("nbest", type=PATH)
@click.option("--tune", type=PATH, metavar="DEV_NBEST", help="Tune the weights not given on these lists.")
@click.option("--ref", type=PATH, metavar="FILE", help="References, 'utt words'; by default NBEST/ref.")
@click.option("--tune-ref", type=PATH, metavar="FILE", help="The same for DEV_NBEST.")
@click.option("-o", "--output", type=PATH, metavar="FILE|-", help="Write the best hypotheses, 'utt words'.")
@json_option
@number_option("--lm-weight", help="Weight of the model's cost; untuned, 0.3.")
@number_option(
    "--lm-cost-weight", help="Weight of the list's own LM cost; untuned, 0. Below 0 subtracts that LM."
)
@number_option("--word-penalty", help="Cost of each word; untuned, 0.")
@number_option("--oov-penalty", help="Further cost of each OOV; untuned, 0.")
@error_options
@unnormalized_option
@ngram_options
@compute_options
def rescore(
    checkpoint: Path,
    nbest: Path,
    tune: Path | None,
    ref: Path | None,
    tune_ref: Path | None,
    output: Path | None,
    as_json: bool,
    error_unit: Any,
    ignore: tuple[str, ...],
    fold_case: bool,
    unnormalized: bool,
    device: str,
    threads: int | None,
    **options: Any,
) -> None:
    """Rerank n-best lists, and report the word error rate where there are references.

    NBEST is a folder with 'text' (utt-K words), 'ac_cost' and optionally 'lm_cost' (utt-K cost) and 'ref'; or
    an SRILM n-best file, or a folder of them. The lowest weighted sum of costs, in natural logs, wins.
    Without references and --output, the best hypotheses go to standard output.

    \b
    Example:
      nnlm rescore exp/lm nbest/test --tune nbest/dev -o best.txt
    """
    from nnlm.api import load
    from nnlm.decoding import nbest as rescoring
    from nnlm.decoding.weights import Weights
    from nnlm.formats.ark_writer import parse_destination
    from nnlm.formats.nbest import read_nbest
    from nnlm.metrics.errors import ErrorRules

    given = {name: value for name in Weights._fields if (value := options.pop(name)) is not None}
    if given.get("lm_weight", 0) < 0:
        raise InputError(f"--lm-weight is {given['lm_weight']:g}; give 0 or more")
    if tune_ref and not tune:
        raise InputError(f"--tune-ref {tune_ref} is for the lists to tune on; give --tune too")
    rules = ErrorRules(error_unit, ignore, fold_case)
    destination = parse_destination(output) if output else None
    if destination and destination.script:
        raise InputError(f"{output}: hypotheses are lines of text, which need no scp; give ark,t:FILE")
    lists, tuning = read_nbest(nbest, ref), read_nbest(tune, tune_ref) if tune else None
    if tuning and not tuning.references:
        raise InputError(f"{tune} has no references to tune on; add a file 'ref' to it, or give --tune-ref")
    to_stdout = is_stdout(destination.path) if destination else not lists.references

    # Opened first, so that a name that cannot be written costs no scoring.
    with open_output(destination.path) if destination and not to_stdout else nullcontext() as file:
        model = load(checkpoint, device=device, threads=threads)
        scorer, ngram = model.scorer(not unnormalized), open_ngram(model, "unordered", **options)
        if not tune and "lm_weight" not in given:
            logging.getLogger(__name__).warning(
                "the LM weight is %g, which may not suit these acoustic costs; give --tune or --lm-weight",
                Weights().lm_weight,
            )
        best, report = rescoring.rescore(scorer, ngram, lists, tuning, given, rules)
        lines = "".join(f"{key} {text}".rstrip(" ") + "\n" for key, text in best.items()).encode()
        if file:
            file.write(lines)
    if as_json:
        echo_json(report | {"best": best} if to_stdout else report)
        return
    if to_stdout:
        sys.stdout.buffer.write(lines)
    click.echo(rescoring.summary(report), err=to_stdout)
