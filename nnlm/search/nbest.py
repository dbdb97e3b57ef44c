"""Reranking n-best lists with language models, and the word error rates that result."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.formats.nbest import FirstPass, Nbest
from nnlm.formats.text import split_words
from nnlm.metrics.errors import ErrorRules, edit_errors
from nnlm.search.first_pass import find_first_pass, has_lm_costs
from nnlm.search.list_costs import ListModel, ListScorer
from nnlm.search.weights import Costs, Weights, spelling_penalty, tune, with_caution

_RESAMPLES = 2000
_LEAST_CHANGED = 10  # utterances whose errors changed; a bootstrap of fewer is far too sure
_RATE_NAMES = {"char": ("CER", "characters"), "mixed": ("MER", "characters and words")}
_RATES = ("wer_before", "wer_after", "wer_oracle")


class _Errors(NamedTuple):
    of_hypotheses: HostArray
    reference_lengths: HostArray


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Given(NamedTuple):
    """The weights that a user gave. None, or a missing name, leaves one open."""

    named: Mapping[str, float]  # of `Weights`
    also: Sequence[float | None] = ()  # of each further model
    cache: Sequence[float | None] = ()  # one, in context

    def in_order(self) -> list[float | None]:
        return [*map(self.named.get, Weights._fields), *self.also, *self.cache]

    def check(self, nbest: Nbest, tuning: Nbest | None) -> None:
        """Refuse lists whose first pass would be lost, since nothing tells what weight it needs."""
        if tuning:
            if "lm_cost_weight" not in self.named and has_lm_costs(nbest) and not has_lm_costs(tuning):
                raise InputError(
                    f"{nbest.path} has LM costs and {tuning.path} has none, so their weight cannot be tuned; "
                    "tune on lists from the same recognizer, or give --lm-cost-weight"
                )
            return
        needed = ["lm_weight", "lm_cost_weight"] if has_lm_costs(nbest) else ["lm_weight"]
        if any(name not in self.named for name in needed) and find_first_pass(nbest) is None:
            raise InputError(
                f"{nbest.path}: the costs do not show how the recognizer ranked these hypotheses, so default "
                f"weights could undo its work; give --tune, or {' and '.join(map(_flag, needed))}"
            )

    def untuned(self, nbest: Nbest) -> list[float]:
        """The models take half of the first pass's LM weight, and its own LM keeps at least the rest.

        The cache has the weight of all the models, but never counts against a word that recurs.
        """
        first = find_first_pass(nbest) or FirstPass()
        share = (first.lm_weight / 2 or Weights().lm_weight) / (1 + len(self.also))
        lm_weight = self.named.get("lm_weight", share)
        also = [share if weight is None else weight for weight in self.also]
        together = max(lm_weight + sum(also), 0.0)
        kept = round(max(first.lm_weight - together, first.lm_weight / 2), 12)
        named = Weights(lm_weight, kept, first.word_penalty, spelling_penalty(together))
        cache = [together if weight is None else weight for weight in self.cache]
        return [*named._replace(**self.named), *also, *cache]

    def tuned(self, nbest: Nbest, costs: Costs, errors: HostArray) -> list[float]:
        return with_caution(costs, errors, self._best_fit(costs, errors), self.untuned(nbest), self.named)

    def _best_fit(self, costs: Costs, errors: HostArray) -> list[float]:
        if not self.also and not self.cache:
            return list(tune(costs, errors, self.named))
        from nnlm.search.risk import tune_smoothly  # SciPy is slow to import

        signed = [name.endswith("penalty") for name in Weights._fields]
        return tune_smoothly(
            costs, errors, self.in_order(), signed + [False] * len([*self.also, *self.cache])
        )


def rescore(
    models: Sequence[ListModel], nbest: Nbest, tuning: Nbest | None, given: Given, rules: ErrorRules
) -> tuple[dict[str, str], dict[str, Any]]:
    """Each utterance's best hypothesis, and the report."""
    scorer, weights, tuning_report = ListScorer(models, rules), given.untuned(nbest), None
    sets = list(filter(None, (tuning, nbest)))
    for lists in sets:
        scorer.check_words(lists)
    tuning_errors, errors = (_count_errors(each, rules) for each in (tuning, nbest))
    if tuning and tuning_errors:
        costs = scorer.costs(tuning, None)
        weights = given.tuned(tuning, costs, tuning_errors.of_hypotheses)
        if tuning.recordings:  # first hypotheses stood in for the histories, which depend on the weights
            for model in models:
                model.scorer.oovs.clear()
            costs = scorer.costs(tuning, weights)
        tuning_report = _figures(tuning, costs.starts, costs.choose(weights), tuning_errors)
    costs = scorer.costs(nbest, weights)
    source = f"{nbest.path} (with {tuning.path})" if tuning else str(nbest.path)
    for number, model in enumerate(models, 1):
        model.scorer.oovs.report(f"for model {number}, {source}" if given.also else source)
    chosen = costs.choose(weights)
    ranks = (chosen - costs.starts).tolist()
    best = {key: each[rank].text for (key, each), rank in zip(nbest.lists.items(), ranks, strict=True)}
    named = dict(zip(Weights._fields, weights, strict=False))
    return best, _figures(nbest, costs.starts, chosen, errors) | named | {
        "also_weights": weights[len(named) :][: len(given.also)],
        "cache_weight": weights[-1] if given.cache else None,
        "ngram_weight": models[0].ngram and models[0].ngram.weight,
        "error_unit": rules.unit_of(text for each in sets for text in (each.references or {}).values()),
        "tune": tuning_report,
    }


def _count_errors(nbest: Nbest | None, rules: ErrorRules) -> _Errors | None:
    if nbest is None or nbest.references is None:
        return None
    references = [rules.units(split_words(nbest.references[utterance])) for utterance in nbest.lists]
    hypotheses = [[rules.units(split_words(each.text)) for each in listed] for listed in nbest.lists.values()]
    check_references(nbest.path, references, [listed[0] for listed in hypotheses])
    errors = [
        edit_errors(truth, each)
        for truth, listed in zip(references, hypotheses, strict=True)
        for each in listed
    ]
    return _Errors(np.array(errors), np.array(list(map(len, references))))


def check_references(path: Path, references: list[list[str]], hypotheses: list[list[str]]) -> None:
    """Both are in the units that are compared. Between two cased texts, a wrong case is a real error."""
    if not any(references):
        raise InputError(f"{path}: all of its references' words are ignored, so there is no error rate")
    expected, found = list(chain(*references)), set(chain(*hypotheses))
    folded = {word.casefold(): word for word in sorted(found)}
    differing = [word for word in expected if word not in found and word.casefold() in folded]
    if len(differing) > 0.01 * len(expected) and (_is_uncased(expected) or _is_uncased(found)):
        raise InputError(
            f"{path}: the references and the hypotheses differ in letter case, as in {differing[0]!r:.60} "
            f"and {folded[differing[0].casefold()]!r:.60}; give --fold-case"
        )


def _is_uncased(words: Iterable[str]) -> bool:
    text = "".join(word for word in words if word[0] not in "<[")  # tags have a case of their own
    return text.islower() or text.isupper()


def _figures(nbest: Nbest, first: HostArray, chosen: HostArray, counted: _Errors | None) -> dict[str, Any]:
    report = {
        "data": str(nbest.path),
        "utterances": len(first),
        "hypotheses": sum(map(len, nbest.lists.values())),
        "recordings": nbest.recordings and len(nbest.recordings),
        "changed": int((chosen != first).sum()),
    }
    if counted is None:
        return report | dict.fromkeys(_RATES)
    errors, words = counted
    stages = {"before": errors[first], "after": errors[chosen], "oracle": np.minimum.reduceat(errors, first)}
    return report | error_figures(stages, words)


def error_figures(stages: Mapping[str, HostArray], words: HostArray) -> dict[str, Any]:
    """From each utterance's reference words, and its errors `before`, `after` and at the `oracle`."""
    report: dict[str, Any] = {"words": int(words.sum())}
    report |= {f"errors_{stage}": int(counts.sum()) for stage, counts in stages.items()}
    report |= {f"wer_{stage}": float(100 * counts.sum() / words.sum()) for stage, counts in stages.items()}
    saved = stages["before"] - stages["after"]
    interval = gain_interval(saved, words) if np.count_nonzero(saved) >= _LEAST_CHANGED else None
    return report | {
        "gain": float(100 * saved.sum() / words.sum()),
        "gain_interval": interval if interval and interval[0] < interval[1] else None,
    }


def gain_interval(saved: HostArray, words: HostArray) -> list[float]:
    """The 95% bootstrap interval of the fall in WER, from each utterance's errors saved and words."""
    random = np.random.default_rng(0)
    samples = (random.integers(len(words), size=len(words)) for _ in range(_RESAMPLES))
    gains = [100 * saved[sample].sum() / max(words[sample].sum(), 1) for sample in samples]
    return list(map(float, np.percentile(gains, [2.5, 97.5])))


def summary(report: Mapping[str, Any]) -> str:
    """The weights, as the options that would repeat them, and then a line or two for each set."""
    names = [name for name in ("acoustic_scale", *Weights._fields) if name in report]
    options = [f"{_flag(name)} {report[name]}" for name in names]
    options += [f"--also-weight {weight}" for weight in report.get("also_weights", ())]
    if report.get("cache_weight") is not None:
        options.append(f"--cache-weight {report['cache_weight']}")
    lines = ["weights: " + " ".join(options)]
    rate, units = _RATE_NAMES.get(report["error_unit"], ("WER", "words"))
    for part in filter(None, (report["tune"], report)):
        role = "" if part is report else " (tuning set)"
        where = f", in {part['recordings']:,} recordings" if part.get("recordings") else ""
        lines.append(
            f"{part['data']}{role}: {part['changed']:,} of {part['utterances']:,} utterances changed{where}"
        )
        if "gain" in part:
            before, after, oracle = (part[name] for name in _RATES)
            bounds = " to ".join(f"{bound:.2f}" for bound in part["gain_interval"] or ())
            interval = f"95% interval {bounds}" if bounds else "too few changes for an interval"
            lines.append(
                f"  {rate} {before:.2f}% before, {after:.2f}% after, {oracle:.2f}% oracle "
                f"over {part['words']:,} {units}; "
                f"gain {part['gain']:.2f} ({interval})"
            )
    return "\n".join(lines)
