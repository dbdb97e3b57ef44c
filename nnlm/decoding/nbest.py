"""Reranking n-best lists with a language model, and the word error rates that result."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from nnlm.backend.device import HostArray
from nnlm.decoding.weights import Costs, Weights, tune
from nnlm.errors import RunError
from nnlm.formats.nbest import Nbest
from nnlm.formats.text import split_words
from nnlm.lm.ngram import Ngram
from nnlm.lm.scoring import Scorer
from nnlm.metrics.figures import edit_errors

_RESAMPLES = 2000
_RATES = ("wer_before", "wer_after", "wer_oracle")


def rescore(
    scorer: Scorer, ngram: Ngram | None, nbest: Nbest, tuning: Nbest | None, given: Mapping[str, float]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Each utterance's best hypothesis, and the report. Weights not `given` are tuned, or the defaults."""
    weights, tuning_report = Weights(**given), None
    if tuning:
        costs, errors = _costs(scorer, ngram, tuning), _word_errors(tuning)
        weights = tune(costs, errors, given)
        tuning_report = _figures(tuning, costs.starts, costs.choose(weights), errors)
    costs = _costs(scorer, ngram, nbest)
    scorer.oovs.report(f"{nbest.path} (with {tuning.path})" if tuning else str(nbest.path))
    chosen = costs.choose(weights)
    ranks = (chosen - costs.starts).tolist()
    best = {key: each[rank].text for (key, each), rank in zip(nbest.lists.items(), ranks, strict=True)}
    report = _figures(nbest, costs.starts, chosen, _word_errors(nbest) if nbest.references else None)
    report |= weights._asdict() | {"ngram_weight": ngram and ngram.weight, "tune": tuning_report}
    return best, report


def _costs(scorer: Scorer, ngram: Ngram | None, nbest: Nbest) -> Costs:
    hypotheses = [hypothesis for each in nbest.lists.values() for hypothesis in each]
    scores = scorer.score((split_words(hypothesis.text) for hypothesis in hypotheses), ngram)
    progress = tqdm(hypotheses, nbest.path.name, unit=" hypotheses", leave=False, disable=None)
    rows = [
        (each.ac_cost, -scored.total, each.lm_cost, len(split_words(each.text)), scored.oov.sum())
        for each, scored in zip(progress, scores, strict=True)
    ]
    columns = np.array(rows).T.copy()
    if not np.isfinite(columns).all():
        raise RunError(f"some scores for {nbest.path} are not finite; check the model with `nnlm eval`")
    return Costs(columns[0], columns[1:], list(map(len, nbest.lists.values())))


def _word_errors(nbest: Nbest) -> HostArray:
    assert nbest.references
    errors = []
    for utterance, hypotheses in nbest.lists.items():
        reference = split_words(nbest.references[utterance])
        for words in (split_words(hypothesis.text) for hypothesis in hypotheses):
            errors.append(edit_errors(reference, words))
    return np.array(errors)


def _figures(nbest: Nbest, first: HostArray, chosen: HostArray, errors: HostArray | None) -> dict[str, Any]:
    report = {
        "data": str(nbest.path),
        "utterances": len(first),
        "hypotheses": sum(map(len, nbest.lists.values())),
        "changed": int((chosen != first).sum()),
    }
    if errors is None or nbest.references is None:
        return report | dict.fromkeys(_RATES)
    words = np.array([len(split_words(nbest.references[utterance])) for utterance in nbest.lists])
    stages = {"before": errors[first], "after": errors[chosen], "oracle": np.minimum.reduceat(errors, first)}
    report["words"] = int(words.sum())
    report |= {f"errors_{stage}": int(counts.sum()) for stage, counts in stages.items()}
    report |= {f"wer_{stage}": float(100 * counts.sum() / words.sum()) for stage, counts in stages.items()}
    saved = stages["before"] - stages["after"]
    return report | {
        "gain": float(100 * saved.sum() / words.sum()),
        "gain_interval": gain_interval(saved, words),
    }


def gain_interval(saved: HostArray, words: HostArray) -> list[float]:
    """The 95% bootstrap interval of the fall in WER, from each utterance's errors saved and words."""
    random = np.random.default_rng(0)
    samples = (random.integers(len(words), size=len(words)) for _ in range(_RESAMPLES))
    gains = [100 * saved[sample].sum() / max(words[sample].sum(), 1) for sample in samples]
    return list(map(float, np.percentile(gains, [2.5, 97.5])))


def summary(report: Mapping[str, Any]) -> str:
    """The weights, as the options that would repeat them, and then a line or two for each set."""
    lines = ["weights: " + " ".join(f"--{name.replace('_', '-')} {report[name]}" for name in Weights._fields)]
    for part in filter(None, (report["tune"], report)):
        role = "" if part is report else " (tuning set)"
        lines.append(
            f"{part['data']}{role}: {part['changed']:,} of {part['utterances']:,} utterances changed"
        )
        if "gain" in part:
            before, after, oracle = (part[name] for name in _RATES)
            low, high = part["gain_interval"]
            lines.append(
                f"  WER {before:.2f}% before, {after:.2f}% after, {oracle:.2f}% oracle "
                f"over {part['words']:,} words; "
                f"gain {part['gain']:.2f} (95% interval {low:.2f} to {high:.2f})"
            )
    return "\n".join(lines)
