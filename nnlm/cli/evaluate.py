"""`nnlm eval`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nnlm.cli.language import ngram_options, number_option, open_ngram
from nnlm.cli.options import (
    PATH,
    checkpoint_argument,
    compute_options,
    echo_json,
    error_options,
    json_option,
    pass_options,
)
from nnlm.cli.speech_options import speech_options
from nnlm.errors import InputError

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.lm.cache import Cache
    from nnlm.lm.dynamic import Dynamic


def _open_cache(
    model: "Model", mode: Any, cache: int | None, cache_fit: Path | None, **settings: float | None
) -> "Cache | None":
    from nnlm.lm.cache import Cache

    given = {name.removeprefix("cache_"): value for name, value in settings.items() if value is not None}
    if cache is None:
        if given or cache_fit:
            raise InputError("--cache-weight, --cache-sharpness and --cache-fit need a size; give --cache")
        return None
    if given and cache_fit:
        raise InputError("--cache-fit finds the weight and the sharpness; leave those out")
    opened = Cache(cache, **given)
    if cache_fit:
        model.fit_cache(opened, cache_fit, mode=mode)
        logging.getLogger(__name__).info("cache weight: %.4f, sharpness: %g", opened.weight, opened.sharpness)
    return opened


def _open_dynamic(
    model: "Model", mode: Any, dynamic: bool, dynamic_fit: Path | None, **settings: Any
) -> "Dynamic | None":
    from nnlm.lm.dynamic import Dynamic

    given = {name.removeprefix("dynamic_"): value for name, value in settings.items() if value is not None}
    if not dynamic and not dynamic_fit:
        if given:
            raise InputError(
                f"--dynamic-{next(iter(given))} is a setting of dynamic evaluation; give --dynamic"
            )
        return None
    if dynamic_fit and given.keys() & {"rate", "decay"}:
        raise InputError("--dynamic-fit finds the rate and the decay; leave those out")
    opened = Dynamic(**given)
    if dynamic_fit:
        model.fit_dynamic(opened, dynamic_fit, mode=mode)
        logging.getLogger(__name__).info(
            "fitted: --dynamic --dynamic-rate %g --dynamic-decay %g --dynamic-segment %d",
            opened.rate,
            opened.decay,
            opened.segment,
        )
    return opened


@click.command("eval")
@checkpoint_argument
@click.argument("data", type=PATH, nargs=-1)
@json_option
@click.option(
    "--references",
    type=PATH,
    metavar="FILE",
    multiple=True,
    help="The targets of recordings or Kaldi features. Repeatable.",
)
@click.option("--folder-labels", is_flag=True, help="A recording's class is its folder's name.")
@speech_options
@click.option("--mode", type=click.Choice(["unordered", "streamed"]), help="By default, as in training.")
@pass_options
@error_options
@number_option("--oov-penalty", default=0.0, help="Take this natural log off each OOV, as score does.")
@ngram_options
@click.option("--cache", type=int, metavar="N", help="Also give the perplexity with a cache of N states.")
@number_option("--cache-weight", help="Its share of each probability; by default 0.1.")
@number_option("--cache-sharpness", help="How much it favours similar states; by default 10.")
@click.option("--cache-fit", type=PATH, metavar="TEXT", help="Fit those two on this held-out text.")
@click.option("--dynamic", is_flag=True, help="Also give the perplexity of a model that learns as it reads.")
@number_option("--dynamic-rate", help="Its learning rate; by default 5e-5.")
@number_option(
    "--dynamic-decay", help="The share of what it has learned that a token undoes; by default 3e-4."
)
@click.option("--dynamic-segment", type=int, metavar="N", help="Tokens between updates; by default 10.")
@click.option(
    "--dynamic-fit", type=PATH, metavar="TEXT", help="Fit the rate and decay on this held-out text."
)
@compute_options
def evaluate(
    checkpoint: Path, data: tuple[Path, ...], as_json: bool, device: str, threads: int | None, **options: Any
) -> None:
    """Measure a model on a corpus, text or speech; without DATA, on the run's validation set.

    Perplexity is exactly normalized and counts one </s> a sentence. Log-probabilities are natural logs.
    The batch and chunk size change speed and memory, never the result.

    \b
    Examples:
      nnlm eval exp/ptb ptb.test.txt --json
      nnlm eval exp/ctc data/test/wav.scp --references data/test/text
    """
    from nnlm.api.model import load

    if options["ngram"] and options["cache"]:  # before either is fitted
        raise InputError("--ngram and --cache cannot be combined; give one of them")
    if options["ngram"] and (options["dynamic"] or options["dynamic_fit"]):
        raise InputError("--ngram and --dynamic cannot be combined; give one of them")
    if any(options[f"{partner}_fit"] for partner in ("ngram", "cache", "dynamic")):  # which may take minutes
        for path in data:
            if str(path) != "-" and not path.exists():
                raise InputError(f"{path} does not exist; check the path")
    model = load(checkpoint, device=device, threads=threads)
    for partner, opener in (("ngram", open_ngram), ("cache", _open_cache), ("dynamic", _open_dynamic)):
        settings = {name: options.pop(name) for name in list(options) if name.startswith(partner)}
        options[partner] = opener(model, options["mode"], **settings)
    if as_json:
        echo_json(model.evaluate(data or None, **options))
    else:
        click.echo(f"{model.data_name(data or None)}: {model.evaluation(data or None, **options).summary()}")
