"""Reranking n-best lists."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice, pairwise
from typing import Any, final

import numpy as np

from nnlm.errors import InputError, option
from nnlm.formats.nbest import FirstPass, Nbest
from nnlm.formats.nbest_json import JsonWriter, as_fields, as_score
from nnlm.formats.text import split_words
from nnlm.metrics.errors import ErrorRules
from nnlm.progress import ProgressBar
from nnlm.search.outside import check_for_leak, costs_of
from nnlm.search.tally import CHECKED_UTTERANCES, Outcome, References, Search
from nnlm.search.terms import (
    ACOUSTIC,
    END_TO_END_LM_WEIGHT,
    FIRST_PASS,
    LM,
    OOVS,
    OUTSIDE,
    WORDS,
    Context,
    Language,
    Weights,
    search_in_context,
    total_cost,
)

_HYPOTHESES_AT_ONCE = 2000
# The share of neighbours that a first pass's weight must put in order. Chance gives half.
_LEAST_IN_ORDER = 0.8
_LEAST_BY_MEANS = 0.65  # by their sums, Whisper's lists have about 0.75
_MOST_DOUBT = 2  # the ratio of the highest weight that fits to the lowest
_FEWEST_LISTS = 3  # to judge their scores by
_MOST_PROBABILITY = 1.05  # of a list's distinct hypotheses, with room for rounding
_WRITTEN = "nnlm"  # reranking adds the fields nnlm_lm, nnlm_oov and so on, and a second time nnlm2_lm
_WRITTEN_MODEL = re.compile(rf"{_WRITTEN}\d*_(lm|also_\d+)")


@final
class ListSearch(Search):
    """The lists are taken in context if they have recordings."""

    def __init__(
        self,
        nbest: Nbest,
        references: References | None,
        language: Language,
        rules: ErrorRules,
        outside: Sequence[str] = (),
        writer: JsonWriter | None = None,
    ) -> None:
        """`outside` names those of the lists' further scores that are terms."""
        self._nbest, self._language, self._rules = nbest, language, rules
        self._outside, self._writer = {OUTSIDE + name: name for name in outside}, writer
        self.name, self.references = str(nbest.path), references
        self._found: dict[str, Outcome] = {}
        sample = [listed[0].text for listed in islice(nbest.lists.values(), CHECKED_UTTERANCES)]
        language.refuse_foreign_words(Counter(chain(*map(self._spoken, sample))), self.name)
        if references:
            references.settle_rules(listed[0].text for listed in nbest.lists.values())
            references.missing_from(nbest.lists, self.name)  # refuse before the work

    def check_for_leaks(self, given: Weights) -> None:
        for term, name in self._outside.items():
            if self.references and given.get(term) != 0 and not name.startswith(_WRITTEN):
                check_for_leak(self._nbest, name, self.references, term in given)

    def _spoken(self, text: str) -> list[str]:
        return self._rules.spoken(split_words(text))

    @cached_property
    def _first_pass(self) -> FirstPass:
        return find_first_pass(self._nbest) or FirstPass()

    def untuned(self, given: Weights) -> Weights:
        """The models take half of the first pass's LM weight, and its own LM keeps at least the rest."""
        first, language = self._first_pass, self._language
        # In lists that nnlm has reranked, its models are a part of the first pass.
        earlier = (weight for name, weight in first.outside.items() if _WRITTEN_MODEL.fullmatch(name))
        held = max(first.lm_weight + sum(earlier), 0.0)
        models_weight = held / 2 or END_TO_END_LM_WEIGHT
        weights = language.untuned({WORDS: first.word_penalty} | given, models_weight)
        share = max(1 - language.models_weight(weights) / held, 0.5) if held else 1.0
        own = given.get(FIRST_PASS, round(share * first.lm_weight, 12))
        weights = {LM: weights[LM], FIRST_PASS: own} | weights
        for term, name in self._outside.items():
            kept = share if name.startswith(_WRITTEN) else 1.0
            weights[term] = given.get(term, round(kept * first.outside.get(name, 0.0), 12))
        return {name: weight for name, weight in weights.items() if language.models or name not in (LM, OOVS)}

    def facts(self) -> dict[str, Any]:
        return {"recordings": self._nbest.recordings and len(self._nbest.recordings)}

    def outcomes(self, weights: Weights, tuning: bool) -> Iterator[Outcome]:
        lists, recordings = self._nbest.lists, self._nbest.recordings
        if recordings or not self._found:  # without context, the costs do not depend on the weights
            at_once = max(1, _HYPOTHESES_AT_ONCE // max(map(len, lists.values())))
            bar = ProgressBar(desc=self.name, total=len(lists), unit=" lists", leave=False, disable=None)

            def search(keys: list[str], contexts: list[Context]) -> Iterator[tuple[list[str], Context]]:
                for key, ends in zip(keys, self._score(keys, contexts), strict=True):
                    found = self._choose(key, weights)
                    bar.update()
                    yield self._spoken(found.texts[found.best]), ends[found.best]

            with bar:
                search_in_context(self._language, recordings or ([key] for key in lists), search, at_once)
        if self._writer:
            self._write(self._writer, weights)
        return (self._choose(key, weights) for key in lists)

    def _choose(self, key: str, weights: Weights) -> Outcome:
        """Of equals, the recognizer's higher rank wins."""
        return self._found[key]._replace(best=int(total_cost(self._found[key].costs, weights).argmin()))

    def _score(self, keys: list[str], contexts: list[Context]) -> Iterator[list[Context]]:
        """Note each list's costs, and yield its hypotheses' ends."""
        lists = [self._nbest.lists[key] for key in keys]
        texts, acoustic, first_pass = zip(*chain(*lists), strict=True)
        before = [context for context, listed in zip(contexts, lists, strict=True) for _ in listed]
        sentences = list(map(self._spoken, texts))
        costs, ends = self._language.sentence_costs(before, sentences, keep_ends=bool(self._nbest.recordings))
        costs |= {ACOUSTIC: np.array(acoustic), FIRST_PASS: np.array(first_pass)}
        for key, (start, stop) in zip(keys, pairwise(np.cumsum([0, *map(len, lists)]).tolist()), strict=True):
            own = {name: values[start:stop] for name, values in costs.items()}
            # A score that is lacking here has been refused, unless its term is to be left out.
            own |= {
                term: np.nan_to_num(costs_of(self._nbest, name, key)) for term, name in self._outside.items()
            }
            self._found[key] = Outcome(key, texts[start], list(texts[start:stop]), own)
            yield ends[start:stop]

    def _write(self, writer: JsonWriter, weights: Weights) -> None:
        """Write the lists in their own order, each ranked by these weights, and with the models' scores."""
        nbest, with_lm = self._nbest, _has_lm_costs(self._nbest)
        prefixes = (f"{_WRITTEN}{number if number > 1 else ''}_" for number in count(1))
        prefix = next(each for each in prefixes if not any(name.startswith(each) for name in nbest.outside))
        added = {
            term: prefix + re.sub("_weight|_penalty", "", term)
            for term in weights
            if term not in (FIRST_PASS, WORDS, *self._outside)
        }
        named = {name: weights[term] for term, name in (self._outside | added).items()}
        writer.write_first_pass(FirstPass(weights[FIRST_PASS], weights[WORDS], named))
        counted = self.references.texts if self.references and self.references.missing == "deletions" else ()
        for key in dict.fromkeys([*nbest.json_lines, *nbest.origins, *counted]):
            read = nbest.json_lines.get(key, {})
            if key not in nbest.lists:
                if not writer.references or key in counted:  # else its reference has been replaced
                    writer.write_fields(key, [], [], read)
                continue
            listed = read.get("hypotheses") or [
                as_fields(each, with_lm)
                | {name: as_score(costs_of(nbest, name, key)[at]) for name in nbest.outside}
                for at, each in enumerate(nbest.lists[key])
            ]
            costs = self._found[key].costs
            totals = total_cost(costs, weights)
            order = totals.argsort(kind="stable").tolist()
            ranked = [
                listed[at] | {name: as_score(costs[term][at]) for term, name in added.items()} for at in order
            ]
            writer.write_fields(key, ranked, totals[order].tolist(), read)


def check_first_pass(nbest: Nbest, tuning: Nbest | None, given: Weights, has_model: bool) -> None:
    """Refuse lists whose first pass would be lost, since nothing tells what weight it needs."""
    needed = [LM] * has_model + [FIRST_PASS] * _has_lm_costs(nbest)
    if tuning and FIRST_PASS in needed and FIRST_PASS not in given and not _has_lm_costs(tuning):
        raise InputError(
            f"{nbest.path} has LM costs and {tuning.path} has none, so their weight cannot be tuned; "
            f"tune on lists from the same recognizer, or give {option(FIRST_PASS)}"
        )
    if tuning or (given and given.keys() >= set(needed)):
        return
    advice = f"give {option('tune')}, or {' and '.join(map(option, needed or ['weight']))}"
    if find_first_pass(nbest) is None:
        raise InputError(
            f"{nbest.path}: the costs do not show how the recognizer ranked these hypotheses, so default "
            f"weights could undo its work; {advice}"
        )
    if has_model and nbest.json_lines and not nbest.first_pass and _are_means(nbest):
        raise InputError(
            f"{nbest.path}: a list's probabilities add up to more than 1, so its scores seem to be means per "
            f"token, which the default weights would drown; multiply each by its number of tokens, "
            f"or give {option('tune')}"
        )


def _are_means(nbest: Nbest) -> bool:
    """Whisper's `avg_logprob` and transformers' `sequences_scores` are."""
    distinct = ({each.text: each.ac_cost for each in listed} for listed in nbest.lists.values())
    costs = [np.array(list(each.values())) for each in distinct if len(each) > 1]
    too_likely = sum(each.min() > 0 and np.exp(-each).sum() > _MOST_PROBABILITY for each in costs)
    return bool(too_likely >= max(_FEWEST_LISTS, len(costs) / 4))


def _has_lm_costs(nbest: Nbest) -> bool:
    return any(each.lm_cost != listed[0].lm_cost for listed in nbest.lists.values() for each in listed)


def find_first_pass(nbest: Nbest) -> FirstPass | None:
    """The weights that the folder states, or else those that explain the ranks. None if there are none."""
    if nbest.first_pass:
        return nbest.first_pass if _has_lm_costs(nbest) else nbest.first_pass._replace(lm_weight=0.0)
    steps = [
        (worse.ac_cost - better.ac_cost, worse.lm_cost - better.lm_cost)
        for listed in nbest.lists.values()
        for better, worse in pairwise(listed)
    ]
    acoustic, language = np.array(steps).reshape(-1, 2).T

    # Neighbours are in order if acoustic + weight * language >= 0, which bounds the weight on one side.
    with np.errstate(over="ignore"):
        floors, ceilings = (
            np.sort(-acoustic[side] / language[side]) for side in (language > 0, language < 0)
        )
    bounds = np.concatenate([floors, ceilings])
    weights = np.unique([0.0, *bounds[bounds > 0], np.inf])
    in_order = (
        np.count_nonzero(acoustic[language == 0] >= 0)
        + np.searchsorted(floors, weights, "right")
        + (len(ceilings) - np.searchsorted(ceilings, weights, "left"))
    )
    lowest, highest = weights[in_order == in_order.max()][[0, -1]].tolist()
    if in_order.max() < _LEAST_IN_ORDER * len(steps) or 0 < _MOST_DOUBT * lowest < highest:
        may_be_means = nbest.json_lines and not language.any() and np.mean(acoustic >= 0) >= _LEAST_BY_MEANS
        return _ranking_by_means(nbest) if may_be_means else None
    return FirstPass(lowest and float(f"{(lowest + highest) / 2:.4g}"))


def _ranking_by_means(nbest: Nbest) -> FirstPass:
    """Whisper ranks by the mean score per token. That is nearly a bonus of the mean cost for each word."""
    firsts = [listed[0] for listed in nbest.lists.values()]
    words = sum(len(split_words(each.text)) for each in firsts)
    return FirstPass(word_penalty=min(0.0, -round(sum(each.ac_cost for each in firsts) / max(1, words), 3)))
