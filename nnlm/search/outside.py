"""The further scores that come with n-best lists, such as a large model's: which of them are terms."""

import logging
import math
import re
from collections.abc import Sequence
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
# A score has seen the answers if it prefers the hypothesis with fewer errors in this share of a list's pairs.
_TOO_GOOD, _ENOUGH_LISTS = 0.95, 20
_FEWEST_LISTS, _FEWEST_PAIRS = 5, 30  # which are enough if it never errs
_CHECKED_HYPOTHESES = 100  # of each list


def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    """`wordErrors` and `Word errors` are taken as `word_errors`."""
    return bool(pattern.fullmatch(re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _is_score(name: str) -> bool:
    return not (_is_named(_FROM_REFERENCES, name) or _is_named(_BOOKKEEPING, name))


def costs_of(nbest: Nbest, name: str, key: str) -> HostArray:
    """A list with one hypothesis needs no scores."""
    size = len(nbest.lists[key])
    costs = np.array(nbest.outside.get(name, {}).get(key, [np.nan] * size))
    return np.nan_to_num(costs) if size == 1 else costs


def _varies(nbest: Nbest, name: str) -> bool:
    return any(len(set(filter(math.isfinite, costs))) > 1 for costs in nbest.outside.get(name, {}).values())


def choose_terms(nbest: Nbest, tuning: Nbest | None, given: Weights, own_terms: Sequence[str]) -> list[str]:
    """The names of the further scores that count: those that are given, stated by the lists, or can be tuned.

    No weight suits a score whose scale is unknown, so the others are only named. `own_terms` are offered for
    a name that is mistyped.
    """
    fixed = {term.removeprefix(OUTSIDE): weight for term, weight in given.items() if term.startswith(OUTSIDE)}
    known = nbest.outside.keys() | (tuning.outside if tuning else ())
    quoted = (tuning.quoted if tuning else {}) | nbest.quoted
    for name, where in quoted.items():
        if fixed.get(name, tuning and _is_score(name)):
            raise InputError(
                f"{where}: {name!r:.60} is a number in quotes; write it without them, "
                f"or leave it out with {option('weight', {name: 0})}"
            )
    for name in fixed:
        if name not in (nbest.outside if fixed[name] else known | quoted.keys()):
            choices = [*nbest.outside, *own_terms]
            raise InputError(f"{nbest.path} has no score {name!r:.60}; {suggest(name, choices)}")
    stated = nbest.first_pass.outside if nbest.first_pass else {}
    both = tuning.outside if tuning else nbest.outside
    chosen, unused = [], []
    for name in nbest.outside:
        if name in fixed or stated.get(name) or (tuning and _is_score(name) and _varies(nbest, name)):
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


def check_for_leak(nbest: Nbest, name: str, references: References, is_given: bool) -> None:
    """A score that is made from the references counts only if the user gives its weight."""
    if not (_is_named(_FROM_REFERENCES, name) or _knows_the_errors(nbest, name, references)):
        return
    fault = (
        f"{nbest.path}: {name!r:.60} seems to be made from the references, which would flatter the error "
        f"rate; leave it out with {option('weight', {name: 0})}"
    )
    if not is_given:
        raise InputError(f"{fault}, or give its weight in that way if it is a model's")
    log.warning(fault)


def _knows_the_errors(nbest: Nbest, name: str, references: References) -> bool:
    """Pairs that tie in errors or in the score show nothing, so a flag of the right hypothesis is caught."""
    shares, pairs = [], 0
    varied = (key for key in nbest.lists if np.ptp(costs_of(nbest, name, key)) > 0)
    for key in islice(varied, CHECKED_UTTERANCES):
        costs = costs_of(nbest, name, key)[:_CHECKED_HYPOTHESES]
        errors = np.array(references.errors(key, [each.text for each in nbest.lists[key][: len(costs)]]))
        cheaper = costs[:, None] < costs
        if len(saved := (errors - errors[:, None])[cheaper & (errors[:, None] != errors)]):
            shares.append(np.mean(saved > 0))
            pairs += len(saved)
    if len(shares) >= _ENOUGH_LISTS:
        return bool(np.mean(shares) >= _TOO_GOOD)
    return len(shares) >= _FEWEST_LISTS and pairs >= _FEWEST_PAIRS and bool(min(shares) == 1)
