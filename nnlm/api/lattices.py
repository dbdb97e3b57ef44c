"""Rescoring lattices, from names of files to results. `Model.rescore_lattices` calls this."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from nnlm.errors import InputError, suggest
from nnlm.formats.ark_writer import parse_destination
from nnlm.formats.kaldi_lattices import open_lattices, read_words
from nnlm.lm.ngram import Ngram
from nnlm.metrics.errors import ErrorRules, ErrorUnit
from nnlm.runtime.runtime import Runtime
from nnlm.search.lattice.expansion import Limits
from nnlm.search.lattice.rescoring import LatticeSet, Rescorer
from nnlm.search.weights import Weights

Name: TypeAlias = str | PathLike[str]


def rescore_lattices(
    runtime: Runtime,
    lattices: Name,
    *,
    words: Name | None = None,
    ref: Name | None = None,
    tune: Name | None = None,
    tune_ref: Name | None = None,
    write_lattices: Name | None = None,
    ngram: Ngram | None = None,
    acoustic_scale: float | None = None,
    merge: int | None = None,
    max_histories: int | None = None,
    lattice_beam: float | None = None,
    normalized: bool = True,
    error_unit: ErrorUnit = "auto",
    ignore: Sequence[str] = (),
    fold_case: bool = False,
    **weights: float,
) -> tuple[dict[str, str], dict[str, Any]]:
    """Each utterance's best hypothesis, and the figures that `nnlm rescore --json` prints."""
    for name, value in weights.items():
        if name not in Weights._fields:
            raise InputError(f"there is no option or weight '{name}'; {suggest(name, Weights._fields)}")
        if not math.isfinite(value):
            raise InputError(f"{name} is {value}; give a finite number")
    if weights.get("lm_weight", 0) < 0:
        raise InputError(f"lm_weight is {weights['lm_weight']:g}; give 0 or more")
    rules = ErrorRules(error_unit, ignore, fold_case)
    limits = Limits(
        merge,
        Limits.histories if max_histories is None else max_histories,
        Limits.beam if lattice_beam is None else lattice_beam,
    )
    rescorer = Rescorer(runtime, normalized, ngram, acoustic_scale, limits, rules)
    table = read_words(Path(words)) if words else None
    wanted = LatticeSet(Path(lattices), table, Path(ref) if ref else None, rules)
    tuning = LatticeSet(Path(tune), table, Path(tune_ref) if tune_ref else None, rules) if tune else None
    if tuning and not tuning.references:
        raise InputError(f"{tune} has no references to tune on; give --tune-ref")
    destination = parse_destination(Path(write_lattices)) if write_lattices else None
    with open_lattices(destination, table) if destination else nullcontext() as writer:
        return rescorer.rescore(wanted, tuning, weights, writer)
