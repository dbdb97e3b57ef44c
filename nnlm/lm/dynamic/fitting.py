"""Choosing the rate and decay. Each trial is a pass over the text, so there are few."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from nnlm.lm.dynamic.evaluator import DynamicEvaluator
from nnlm.lm.dynamic.settings import Dynamic

FIT_TOKENS = 20_000
# Round numbers, so that the printed options give exactly the same figure.
_RATES = [0.0, *(float(f"{digits}e{power}") for power in range(-6, -1) for digits in (1, 1.5, 2, 3, 5, 7))]
_DECAYS = [0.0, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
_LEAST_GAIN = 1e-4  # in log-probability a token; less is not worth another pass


def _climb(ladder: list[float], start: float, score: Callable[[float], float]) -> float:
    """Move a rung at a time for as long as the score rises. From a start without a score, move down."""
    at = ladder.index(start)
    while at and score(ladder[at]) == -math.inf:
        at -= 1
    for direction in (1, -1):
        first = at
        while 0 <= at + direction < len(ladder):
            if score(ladder[at + direction]) <= score(ladder[at]) + _LEAST_GAIN:
                break
            at += direction
        if at != first:
            break
    return ladder[at]


def fit_dynamic(dynamic: Dynamic, evaluator: DynamicEvaluator) -> None:
    """From the defaults, improve the rate and the decay in turns until neither moves."""

    @cache
    def score(rate: float, decay: float) -> float:
        total, tokens = evaluator.total(replace(dynamic, rate=rate, decay=decay), FIT_TOKENS)
        return total / tokens if math.isfinite(total) else -math.inf

    def improved(rate: float, decay: float) -> tuple[float, float]:
        rate = _climb(_RATES, rate, lambda each: score(each, decay))
        return rate, _climb(_DECAYS, decay, lambda each: score(rate, each))

    best = Dynamic.rate, Dynamic.decay
    while (better := improved(*best)) != best:
        best = better
    dynamic.rate, dynamic.decay = best
