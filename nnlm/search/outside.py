"""The further scores that come with n-best lists, such as a large model's: which of them are terms."""

import logging
import math
import re
from itertools import islice

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, option, suggest
from nnlm.formats.nbest import Nbest
from nnlm.search.tally import CHECKED_UTTERANCES, References
from nnlm.search.terms import OUTSIDE, Weights

log = logging.getLogger(__name__)

# Names of numbers that are no scores. The first kind is made from the references, so tuning would flatter.
_FROM_REFERENCES = re.compile(
    r"(.*_)?(s?wer|[cmst]er|errs?|errors?|edits?|levenshtein|dist(ance)?|substitutions|insertions|deletions"
    r"|acc(uracy)?|bleu|chrf|correct|oracle|label|ref(erence)?)(_.*)?"
)
_BOOKKEEPING = re.compile(
    r"(.*_)?(rank|index|idx|id|start|begin|end|offset|time|duration|length|len|count|words|tokens"
    r"|conf(idence)?|temperature|ratio)(_m?s|_seconds)?|no_speech_prob"
)
_ENOUGH_LISTS, _TOO_GOOD = (
    20,
    0.97,
)  # a score that is right in this share of so many lists has seen the answers


def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    """`wordErrors` and `Word errors` are taken as `word_errors`."""
    return bool(pattern.fullmatch(re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def costs_of(nbest: Nbest, name: str, key: str) -> HostArray:
    """A list with one hypothesis needs no scores."""
    size = len(nbest.lists[key])
    costs = np.array(nbest.outside.get(name, {}).get(key, [np.nan] * size))
    return np.nan_to_num(costs) if size == 1 else costs


def _varies(nbest: Nbest, name: str) -> bool:
    return any(len(set(filter(math.isfinite, costs))) > 1 for costs in nbest.outside.get(name, {}).values())


def choose_terms(nbest: Nbest, tuning: Nbest | None, given: Weights) -> list[str]:
    """The names of the further scores that count: those that are given, stated by the lists, or can be tuned.

    No weight suits a score whose scale is unknown, so the others are only named.
    """
    fixed = {term.removeprefix(OUTSIDE): weight for term, weight in given.items() if term.startswith(OUTSIDE)}
    known = nbest.outside.keys() | (tuning.outside if tuning else ())
    for name in fixed:
        if name not in (nbest.outside if fixed[name] else known):
            choices = [*nbest.outside, "lm_weight", "lm_cost_weight", "word_penalty", "oov_penalty"]
            raise InputError(f"{nbest.path} has no score {name!r:.60}; {suggest(name, choices)}")
    stated = nbest.first_pass.outside if nbest.first_pass else {}
    both = tuning.outside if tuning else nbest.outside
    chosen, unused = [], []
    for name in nbest.outside:
        is_score = not (_is_named(_FROM_REFERENCES, name) or _is_named(_BOOKKEEPING, name))
        if name in fixed or stated.get(name) or (tuning and is_score and _varies(nbest, name)):
            chosen.append(name)
        elif _varies(nbest, name) and name not in stated:
            unused.append(name)
    for name in chosen:
        if fixed.get(name) != 0:
            _check(nbest, tuning, name, has_weight=name in fixed or bool(stated.get(name) and name in both))
    if tuning:
        unused += [name for name in tuning.outside if name not in nbest.outside and _varies(tuning, name)]
    if unused := [name for name in unused if name not in fixed]:
        cause = "no log-scores by their names, or only in the tuning set" if tuning else "without a weight"
        ways = [option("tune")] * (not tuning) + [option("weight", {"NAME": 0.3})]
        log.warning(
            f"{nbest.path}: these numbers are {cause}, and so do not count: {', '.join(unused):.300}; "
            f"to use one, give {' or '.join(ways)}"
        )
    return chosen


def _check(nbest: Nbest, tuning: Nbest | None, name: str, has_weight: bool) -> None:
    leave_out = option("weight", {name: 0})
    if tuning and not _varies(tuning, name):
        if not has_weight:
            raise InputError(
                f"{nbest.path} has the score {name!r:.60} and {tuning.path} has none, so its weight cannot "
                f"be tuned; add it there, or fix the weight, as with {leave_out}"
            )
        if name not in tuning.outside:
            log.warning(f"{tuning.path} lacks the score {name!r:.60}, so the others are tuned without it")
        tuning = None
    for lists in filter(None, (nbest, tuning)):
        for key in lists.lists:
            if np.isnan(costs_of(lists, name, key)).any():
                raise InputError(
                    f"{lists.origins[key]}: a hypothesis has no finite {name!r:.60}; "
                    f"give each of them one, or leave that score out with {leave_out}"
                )
    if not has_weight and all(max(costs) < 0 for costs in nbest.outside[name].values()):
        log.warning(
            f"{nbest.path}: {name!r:.60} may have the wrong sign, and would then get no weight; "
            "in JSON the higher number is better, and in a NAME_cost file the lower"
        )


def warn_of_leak(nbest: Nbest, name: str, references: References) -> None:
    """Name a score that nearly always prefers a hypothesis with the fewest errors, which no model does."""
    is_right = []
    for key, listed in islice(nbest.lists.items(), CHECKED_UTTERANCES):
        errors, costs = (
            np.array(references.errors(key, [each.text for each in listed])),
            costs_of(nbest, name, key),
        )
        if np.ptp(errors):
            is_right.append(errors[costs == costs.min()].max(initial=0) == errors.min())
    if _is_named(_FROM_REFERENCES, name) or (
        len(is_right) >= _ENOUGH_LISTS and np.mean(is_right) >= _TOO_GOOD
    ):
        log.warning(
            f"{nbest.path}: {name!r:.60} seems to be made from the references, which would flatter the error "
            f"rate; if it is, leave it out with {option('weight', {name: 0})}"
        )
