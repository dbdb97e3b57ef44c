"""Finding any search's weights: search, pool the hypotheses, fit the weights to the pool, and search again.

The fit lowers the expected errors, with each hypothesis as likely as its cost says. The errors of the best
hypotheses alone are a rough surface, whose lowest point is mostly chance. Leaving the untuned weights counts
as errors too, so a small set moves them little.
"""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import final

import numpy as np
from scipy.optimize import minimize

from nnlm.backend.device import HostArray
from nnlm.search.tally import Search, SetReport, Tally
from nnlm.search.terms import ACOUSTIC, CACHE, LETTERS, OOVS, WORDS, Weights, total_cost

log = logging.getLogger(__name__)

_ROUNDS = 5
_ENOUGH_WORDS = 2000  # fewer cannot show that unknown words deserve a negative penalty
_HOPELESS = 100  # times the usual distance from a list's lowest cost

# A move of one stride counts as about one error. Penalties are in units of the LM weights' sum, since the
# best ones grow with it. All other weights move in logs, and are never negative.
_PENALTY_STRIDES, _LOG_STRIDE = {WORDS: 2.3, LETTERS: 2.3, OOVS: 7.0}, 0.55
_FAINT = 1 / 6  # of the untuned LM weights' sum. It is added to a weight, so that 0 has a log
_MOST_STRIDES = 20
_SHARPNESS = 1, 300  # the limits of how far the terms spread a list's log-probabilities
_SHARPER = 2, 6  # than the probabilities that fit best, since only the winner counts in the end


def tune(search: Search, given: Weights) -> tuple[Weights, SetReport]:
    """The weights, of which the `given` ones stay, and the set's figures with them."""
    references, weights = search.references, search.untuned(given)
    assert references
    terms = [ACOUSTIC, *weights]
    pool: dict[str, dict[str, tuple[HostArray, int]]] = {}  # by key and words: the costs, and the errors
    for round_number in range(1, _ROUNDS + 1):
        tally, new_winners = Tally(search), 0
        for found in search.countable_outcomes(weights, tuning=True):
            listed = pool.setdefault(found.key, {})
            # Of spellings that count as the same words only the cheapest can win, so only that one is kept.
            said = [" ".join(references.rules.units([text], "word")) for text in found.texts]
            new_winners += said[found.best] not in listed
            fresh = {each: text for each, text in zip(said, found.texts, strict=True) if each not in listed}
            counted = dict(zip(fresh, references.errors(found.key, fresh.values()), strict=True))
            errors = [counted[each] if each in counted else listed[each][1] for each in said]
            rows = np.column_stack([found.costs[name] for name in terms])
            for at in np.argsort(-total_cost(found.costs, weights)).tolist():  # the cheapest comes last
                listed[said[at]] = rows[at], errors[at]
            tally.add(found, errors)
        report = tally.report()
        words = (report.words or 0) - (report.missing_words or 0)
        if not new_winners or round_number == _ROUNDS:  # the pool foretold this search
            break
        costs, counts = zip(*(each for listed in pool.values() for each in listed.values()), strict=True)
        lists = Lists(terms, np.array(costs).T, np.array(counts), list(map(len, pool.values())))
        fitted = fit(lists, search.untuned, given, may_reward_oovs=words >= _ENOUGH_WORDS)
        if fitted == weights:
            break
        weights = fitted
    if words < _ENOUGH_WORDS:
        log.info(
            "the tuning set has under %d words, which draws the weights to the untuned ones", _ENOUGH_WORDS
        )
    return weights, report


@final
class Lists:
    """All utterances' hypotheses end to end. `costs` is [terms, hypotheses], and `sizes` are the lists'."""

    def __init__(
        self, terms: Sequence[str], costs: HostArray, errors: HostArray, sizes: Sequence[int]
    ) -> None:
        self._set_sizes(np.array(sizes))
        # A recognizer's stand-in for log 0, such as 1e10, would set the scale of its whole term.
        kept = np.ones(len(errors), bool)
        for row in costs:
            behind = row - self._each_list(np.minimum, np.where(kept, row, np.inf))
            if (behind > 0).any():
                kept &= behind <= _HOPELESS * max(np.median(behind[behind > 0]), 1)
        self._set_sizes(np.add.reduceat(kept.astype(int), self._starts))
        costs, errors = costs[:, kept], errors[kept]

        # Only the differences within a list matter.
        differs = (costs != self._each_list(np.minimum, costs)).any(axis=1)
        self.terms, self.informative = (
            terms,
            {name for name, each in zip(terms, differs, strict=True) if each},
        )
        self._costs = costs - self._each_list(np.add, costs) / self._sizes.repeat(self._sizes)
        self._spreads = self._costs.std(axis=1)
        self._excess = errors - self._each_list(np.minimum, errors)
        self._best_shares = (self._excess == 0) / self._each_list(np.add, 1.0 * (self._excess == 0))

    def _set_sizes(self, sizes: HostArray) -> None:
        self._sizes, self._starts = sizes, np.cumsum(sizes) - sizes

    def _each_list(self, reduce: np.ufunc, values: HostArray) -> HostArray:
        """Each list's sum or minimum, in the place of each of its hypotheses."""
        return np.repeat(reduce.reduceat(values, self._starts, axis=-1), self._sizes, axis=-1)

    def _log_probs(self, weights: Weights, sharpness: float) -> HostArray:
        """The weights are scaled to a fixed size, or larger ones would win by sharpening alone."""
        vector = np.array([weights.get(name, 1.0) for name in self.terms])
        vector *= sharpness / (math.hypot(*(vector * self._spreads)) + 1e-12)
        totals = np.einsum("t,th->h", vector, self._costs)
        scores = self._each_list(np.minimum, totals) - totals
        return np.asarray(scores - np.log(np.add.reduceat(np.exp(scores), self._starts)).repeat(self._sizes))

    def surprise(self, weights: Weights, sharpness: float) -> float:
        """The negated log-likelihood of the hypotheses with the fewest errors."""
        return -float((self._best_shares * self._log_probs(weights, sharpness)).sum())

    def expected_errors(self, weights: Weights, sharpness: float) -> float:
        return float((self._excess * np.exp(self._log_probs(weights, sharpness))).sum())


def fit(
    lists: Lists, untuned: Callable[[Weights], Weights], given: Weights, may_reward_oovs: bool
) -> Weights:
    """A term that never differs within a list gets the untuned weight that suits the others."""
    moves = _Moves(untuned(given), lists.informative - given.keys(), may_reward_oovs)
    if not moves.names:
        return untuned(given)

    def pull(point: HostArray) -> float:
        """It is quadratic nearby and linear far away, so that clear evidence can move a weight far."""
        return float(2 * (np.hypot(1, point) - 1).sum())

    def unlikelihood(point: HostArray) -> float:
        return lists.surprise(moves.weights(point[:-1]), np.exp(point[-1])) + pull(point[:-1])

    def risk(point: HostArray, sharpness: float) -> float:
        return lists.expected_errors(moves.weights(point), sharpness) + pull(point)

    # The likelihood is smooth, and gives a start and a sharpness. It is flat where the scale is far off.
    bounds, unmoved = [*moves.bounds, np.log(_SHARPNESS)], [0.0] * len(moves.names)
    scale = min(range(-16, 17, 4), key=lambda scale: unlikelihood(np.array([*unmoved, scale, 1.0])))
    *point, log_sharpness = minimize(unlikelihood, [*unmoved, scale, 0.0], method="L-BFGS-B", bounds=bounds).x
    for factor in _SHARPER:
        sharpness = factor * np.exp(log_sharpness)
        point = minimize(risk, point, (sharpness,), method="L-BFGS-B", bounds=moves.bounds).x
    found = moves.weights(np.array(point))
    decimals = 2 - math.floor(math.log10(_lm_weights(found) or 1))  # three digits of the LM weights
    return untuned(given | {name: round(found[name], decimals) + 0.0 for name in moves.names})


@final
class _Moves:
    """A point has the strides that each free weight has moved from the `start`, and then their common scale.

    With two free weights, [1, 0, 0] raises the first by a stride, and [0, 0, 1] raises both.
    The scale makes up for acoustic costs in other units than the untuned weights assume.
    """

    def __init__(self, start: Weights, free: Collection[str], may_reward_oovs: bool) -> None:
        # Lists may state a negative weight, which has no log and so stays.
        self.names = [
            name for name in start if name in free and (name in _PENALTY_STRIDES or start[name] >= 0)
        ]
        self._start = start
        self._faint = _FAINT * (_lm_weights(start) or 1)
        self._unit = self._faint + _lm_weights(start)
        lowest = [*(self._lowest(name, may_reward_oovs) for name in self.names), -_MOST_STRIDES]
        self.bounds = [(each, _MOST_STRIDES) for each in lowest]

    def _lowest(self, name: str, may_reward_oovs: bool) -> float:
        if name not in _PENALTY_STRIDES:
            return math.log(self._faint / (self._start[name] + self._faint)) / _LOG_STRIDE
        if name == OOVS and not may_reward_oovs:
            return -self._start[name] / self._unit / _PENALTY_STRIDES[name]
        return -_MOST_STRIDES

    def weights(self, point: HostArray) -> Weights:
        strides, weights = dict(zip(self.names, point[:-1].tolist(), strict=True)), dict(self._start)
        scale = math.exp(_LOG_STRIDE * point[-1])
        for name in strides.keys() - _PENALTY_STRIDES:
            moved = (weights[name] + self._faint) * math.exp(_LOG_STRIDE * strides[name]) - self._faint
            weights[name] = scale * round(moved, 14)
        unit = scale * self._faint + _lm_weights(weights)
        for name in strides.keys() & _PENALTY_STRIDES:
            weights[name] = unit * round(
                weights[name] / self._unit + _PENALTY_STRIDES[name] * strides[name], 14
            )
        return weights


def _lm_weights(weights: Weights) -> float:
    return sum(abs(weight) for name, weight in weights.items() if name not in (*_PENALTY_STRIDES, CACHE))
