"""The options that eval, score and rescore share."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nnlm.cli.options import PATH, F, combine
from nnlm.errors import InputError

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.lm.ngram import Ngram


def _finite(_: Any, parameter: click.Parameter, value: Any) -> Any:
    for number in value if parameter.multiple else [value]:
        if number is not None and not math.isfinite(number):
            raise click.BadParameter(f"{number} is not a finite number")
    return value


def number_option(*names: str, **options: Any) -> Callable[[F], F]:
    return click.option(*names, type=float, metavar="X", callback=_finite, **options)


unnormalized_option = click.option(
    "--unnormalized", is_flag=True, help="Trust an NCE model to normalize itself; far faster."
)


def ngram_options(command: F) -> F:
    """They arrive as the keyword arguments of open_ngram."""
    return combine(
        click.option("--ngram", type=PATH, metavar="FILE", help="Interpolate with this ARPA or KenLM model."),
        number_option("--ngram-weight", help="Its share of each probability; by default 0.5."),
        click.option("--ngram-fit", type=PATH, metavar="TEXT", help="Fit that weight on this held-out text."),
        click.option("--ngram-unk", metavar="WORD", help="How the n-gram spells a literal <unk>."),
    )(command)


def open_ngram(
    model: "Model",
    mode: Any,
    ngram: Path | None,
    ngram_weight: float | None,
    ngram_fit: Path | None,
    ngram_unk: str | None,
) -> "Ngram | None":
    from nnlm.data.corpus.schema import TOKENS
    from nnlm.lm.interpolation import JointVocabulary
    from nnlm.lm.ngram import Ngram

    if ngram is None:
        if ngram_weight is not None or ngram_fit or ngram_unk:
            raise InputError("--ngram-weight, --ngram-fit and --ngram-unk need a model; give --ngram")
        return None
    if ngram_fit and ngram_weight is not None:
        raise InputError("--ngram-fit finds the weight; leave out --ngram-weight")
    model.runtime.language_output()  # refuse any other model before a long load
    opened = Ngram(ngram, 0.5 if ngram_weight is None else ngram_weight, ngram_unk or "<unk>")
    JointVocabulary(model.graph.schema[TOKENS], opened).warn_of_mismatch()
    if ngram_fit:
        logging.getLogger(__name__).info("n-gram weight: %.4f", model.fit_ngram(opened, ngram_fit, mode=mode))
    return opened
