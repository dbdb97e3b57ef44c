"""`nnlm rescore`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from nnlm.cli.language import ngram_options, number_option, open_ngram, unnormalized_option
from nnlm.cli.options import (
    COUNT,
    PATH,
    checkpoint_argument,
    compute_options,
    echo_json,
    error_options,
    json_option,
)
from nnlm.errors import InputError
from nnlm.outputs import is_stdout, open_output

if TYPE_CHECKING:
    from nnlm.api.model import Model

_Load: TypeAlias = Callable[[Path], "Model"]
_Job: TypeAlias = Callable[["Model", _Load], tuple[dict[str, str], dict[str, Any]]]  # hypotheses, report

_FOR_LATTICES = ("words", "acoustic_scale", "write_lattices", "merge", "max_histories", "lattice_beam")
_FOR_LISTS = ("also", "also_weight", "context", "cache_weight")
_FOR_MIXING = ("ngram_weight", "ngram_fit", "ngram_unk")


@click.command()
@checkpoint_argument
@click.argument("nbest", type=PATH, metavar="NBEST|LATTICES")
@click.option(
    "--tune", type=PATH, metavar="DEV", help="Tune the weights not given on these lists or lattices."
)
@click.option(
    "--ref", type=PATH, metavar="FILE", help="References, 'utt words'; by default the folder's 'ref'."
)
@click.option("--tune-ref", type=PATH, metavar="FILE", help="The same for DEV.")
@click.option("-o", "--output", type=PATH, metavar="FILE|-", help="Write the best hypotheses, 'utt words'.")
@json_option
@number_option("--lm-weight", help="Weight of the model's cost; untuned, half the first pass's, or 0.3.")
@number_option(
    "--lm-cost-weight",
    help="Weight of the first pass's LM cost; untuned, what --lm-weight leaves of the weight that it had.",
)
@number_option("--word-penalty", help="Cost of each word; untuned, the first pass's, or 0.")
@number_option("--oov-penalty", help="Further cost of each OOV; untuned, 8 times the LM weight.")
@click.option(
    "--also", type=PATH, multiple=True, metavar="CHECKPOINT", help="Lists: a further model; repeatable."
)
@number_option(
    "--also-weight", multiple=True, help="Its weight, once for each; untuned, the models share alike."
)
@click.option("--context", is_flag=True, help="Lists: carry state and a cache through each recording.")
@number_option("--cache-weight", help="Weight of that cache; untuned, the sum of the models' weights.")
@click.option("--words", type=PATH, metavar="FILE", help="Lattices: Kaldi's words.txt.")
@number_option("--acoustic-scale", help="Lattices: the first pass's; by default an SLF file's own, or 0.1.")
@click.option("--write-lattices", type=PATH, metavar="OUT", help="Lattices: write them rescored, for Kaldi.")
@click.option(
    "--merge",
    type=COUNT,
    metavar="N",
    help="Lattices: merge histories by their last N words; 3 where needed.",
)
@click.option(
    "--max-histories",
    type=COUNT,
    metavar="N",
    help="Lattices: histories to score for each word; by default 30.",
)
@number_option("--lattice-beam", help="Lattices: drop paths this far behind the first pass's best.")
@error_options
@unnormalized_option
@ngram_options
@compute_options
def rescore(
    checkpoint: Path,
    nbest: Path,
    output: Path | None,
    as_json: bool,
    device: str,
    threads: int | None,
    **options: Any,
) -> None:
    """Rescore n-best lists or lattices, and report the word error rate where there are references.

    NBEST is a folder with 'text' (utt-K words), 'ac_cost' and optionally 'lm_cost' (utt-K cost) and 'ref'; or
    an SRILM n-best file, or a folder of them. LATTICES is a Kaldi archive with --words, or a folder of HTK
    .slf or .lat files; for these, --ngram is the first pass's model, which is taken out.
    The lowest weighted sum of costs, in natural logs, wins. Without references and --output, the best
    hypotheses go to standard output.

    \b
    Examples:
      nnlm rescore exp/lm nbest/test --tune nbest/dev -o best.txt
      nnlm rescore exp/lm nbest/test --tune nbest/dev --also exp/backward --context
      nnlm rescore exp/lm lat.1.gz --words words.txt --acoustic-scale 0.1 --write-lattices new.gz
    """
    from nnlm.api.model import load
    from nnlm.formats.ark_writer import parse_destination
    from nnlm.outputs import check_suffix
    from nnlm.search.nbest import summary
    from nnlm.search.weights import Weights

    given = {name: value for name in Weights._fields if (value := options.pop(name)) is not None}
    for name, value in (given | options).items():
        if name in ("lm_weight", "acoustic_scale", "lattice_beam", "cache_weight") and (value or 0) < 0:
            raise InputError(f"{_flag(name)} is {value:g}; give 0 or more")
    if options["tune_ref"] and not options["tune"]:
        raise InputError(f"--tune-ref {options['tune_ref']} is for the set to tune on; give --tune too")
    destination = parse_destination(output) if output else None
    if destination and destination.script:
        raise InputError(f"{output}: hypotheses are lines of text, which need no scp; give ark,t:FILE")
    if destination and destination.path == output:
        check_suffix(destination.path, "lines of 'utt words'", ".txt", ".ark")
    prepare = _lattice_job if _holds_lattices(nbest, options["words"]) else _list_job
    job, has_references = prepare(nbest, given, **options)
    to_stdout = is_stdout(destination.path) if destination else not has_references
    written = options["write_lattices"] and parse_destination(options["write_lattices"]).path
    lattices_to_stdout = bool(written and is_stdout(written))
    if written and destination and written.resolve() == destination.path.resolve():
        raise InputError(f"--output and --write-lattices are both {written}; give each its own name")
    if lattices_to_stdout and (as_json or (destination and to_stdout)):
        raise InputError(
            "standard output can take only the lattices; leave out --json, and give --output a file"
        )

    # Opened first, so that a name that cannot be written costs no scoring.
    with open_output(destination.path) if destination and not to_stdout else nullcontext() as file:
        load_model = partial(load, device=device, threads=threads)
        best, report = job(load_model(checkpoint), load_model)
        lines = "".join(f"{key} {text}".rstrip(" ") + "\n" for key, text in best.items()).encode()
        if file:
            file.write(lines)
    if as_json:
        echo_json(report | {"best": best} if to_stdout else report)
        return
    if to_stdout and not lattices_to_stdout:
        sys.stdout.buffer.write(lines)
    click.echo(summary(report), err=to_stdout or lattices_to_stdout)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _holds_lattices(path: Path, words: Path | None) -> bool:
    """With a word list, a stream or a damaged file is taken for an archive."""
    from nnlm.formats.lattice_files import holds_lattices

    return holds_lattices(path) or (words is not None and not path.is_dir())


def _list_job(
    path: Path,
    given: dict[str, float],
    tune: Path | None,
    ref: Path | None,
    tune_ref: Path | None,
    error_unit: Any,
    ignore: tuple[str, ...],
    fold_case: bool,
    unnormalized: bool,
    also: tuple[Path, ...],
    also_weight: tuple[float, ...],
    context: bool,
    cache_weight: float | None,
    **options: Any,
) -> tuple[_Job, bool]:
    """Also whether there are references."""
    from nnlm.formats.lattice_files import holds_lattices
    from nnlm.formats.nbest import read_nbest
    from nnlm.metrics.errors import ErrorRules
    from nnlm.search import nbest as rescoring
    from nnlm.search.list_costs import ListModel

    if len(also_weight) not in (0, len(also)):
        raise InputError(
            f"{len(also)} --also, but {len(also_weight)} --also-weight; give one weight for each, or none"
        )
    if cache_weight is not None and not context:
        raise InputError("--cache-weight is for the cache of a recording; give --context too")
    weights = rescoring.Given(given, also_weight or [None] * len(also), [cache_weight] if context else [])
    rules, lists = ErrorRules(error_unit, ignore, fold_case), read_nbest(path, ref, context)
    for name in _FOR_LATTICES:
        if options[name] is not None:
            raise InputError(f"{_flag(name)} is for lattices, and {path} holds n-best lists; leave it out")
    if tune and holds_lattices(tune):
        raise InputError(f"{tune} holds lattices, but {path} holds n-best lists; tune on the same kind")
    tuning = read_nbest(tune, tune_ref, context) if tune else None
    if tuning and not tuning.references:
        raise InputError(f"{tune} has no references to tune on; add a file 'ref' to it, or give --tune-ref")
    weights.check(lists, tuning)

    def list_model(model: "Model") -> ListModel:
        try:
            return ListModel(model.scorer(not unnormalized), None, model.config.training.mode == "streamed")
        except InputError as error:
            raise InputError(f"{model.path}: {error}") from None

    def job(model: "Model", load: _Load) -> tuple[dict[str, str], dict[str, Any]]:
        first, further = list_model(model), [list_model(load(each)) for each in also]
        ngram = open_ngram(model, "unordered", **{name: options[name] for name in ("ngram", *_FOR_MIXING)})
        return rescoring.rescore([first._replace(ngram=ngram), *further], lists, tuning, weights, rules)

    return job, bool(lists.references)


def _lattice_job(
    path: Path, given: dict[str, float], unnormalized: bool, ngram: Path | None, **options: Any
) -> tuple[_Job, bool]:
    """Also whether there are references."""
    from nnlm.formats.nbest import find_references
    from nnlm.lm.ngram import Ngram

    tune = options["tune"]
    if tune and tune.exists() and not _holds_lattices(tune, options["words"]):
        raise InputError(f"{path} holds lattices, but {tune} does not; tune on the same kind")
    for name in _FOR_LISTS:
        if options.pop(name) not in (None, False, ()):
            raise InputError(f"{_flag(name)} is for n-best lists, and {path} holds lattices; leave it out")
    for name in _FOR_MIXING:
        if options.pop(name) is not None:
            raise InputError(
                f"{_flag(name)} is not for lattices, where --ngram is the first pass's model; "
                "--lm-weight is the network's share"
            )

    def job(model: "Model", _: _Load) -> tuple[dict[str, str], dict[str, Any]]:
        model.runtime.language_output(not unnormalized)  # refuse any other model before a long load
        first_pass = Ngram(ngram) if ngram else None
        return model.rescore_lattices(path, ngram=first_pass, normalized=not unnormalized, **options, **given)

    return job, bool(options["ref"] or find_references(path))
