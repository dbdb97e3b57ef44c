"""Choosing hypotheses by a weighted sum of costs, and finding the weights that make the fewest errors."""

import itertools
import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray

log = logging.getLogger(__name__)

# `<unk>` stands for all unknown words, so one of them costs this much more.
# Lists of LibriSpeech's dev sets do best from 5 to 8. The beam search, which makes up words, charges more.
SPELLING_COST = 8.0


def spelling_penalty(lm_weight: float) -> float:
    """The OOV penalty at which an unknown word pays for its spelling, as part of the model's cost."""
    return round(SPELLING_COST * max(lm_weight, 0.0), 6)


class Weights(NamedTuple):
    """Of the model's cost, the list's own lm_cost, the words and the OOVs. The acoustic cost has weight 1."""

    lm_weight: float = 0.3
    lm_cost_weight: float = 0.0
    word_penalty: float = 0.0
    oov_penalty: float = 0.0


@final
class Costs:
    """All lists end to end. `terms` is [weights, hypotheses], and `sizes` has each list's length."""

    def __init__(self, acoustic: HostArray, terms: HostArray, sizes: Sequence[int]) -> None:
        self._acoustic, self.terms, self.sizes = acoustic, terms, np.array(sizes)
        self.starts: HostArray = np.cumsum(self.sizes) - self.sizes

    def total(self, weights: Iterable[float]) -> HostArray:
        total = self._acoustic.copy()
        for weight, term in zip(weights, self.terms, strict=True):
            total += weight * term  # a matrix product might round equal hypotheses differently
        return total

    def choose(self, weights: Iterable[float]) -> HostArray:
        """The index of each list's cheapest hypothesis; of equals, the first."""
        total = self.total(weights)
        cheapest = np.flatnonzero(total == np.minimum.reduceat(total, self.starts).repeat(self.sizes))
        return cheapest[np.searchsorted(cheapest, self.starts)]

    def only(self, kept: HostArray) -> "Costs":
        """Those of the hypotheses where `kept` is true, which it must be in every list."""
        sizes = np.add.reduceat(kept.astype(int), self.starts)
        return Costs(self._acoustic[kept], self.terms[:, kept], sizes.tolist())

    def usual_gap(self, weights: Iterable[float]) -> float:
        """The median distance of a hypothesis from the cheapest of its list."""
        total = self.total(weights)
        behind = total - np.minimum.reduceat(total, self.starts).repeat(self.sizes)
        return float(np.median(behind[behind > 0])) if behind.any() else 1.0

    def informative(self) -> HostArray:
        """For each weight, whether its term differs within any list."""
        return np.asarray((self.terms != self.terms[:, self.starts].repeat(self.sizes, 1)).any(1))


# The search is over a lattice. LM weights rise by 6% a step, to span scaled and unscaled acoustic costs.
# Penalties are in units of the LM weights' sum, since the best ones grow with it.
_LM_WEIGHTS = [0.0, *(float(f"{weight:.3g}") for weight in np.geomspace(0.01, 100, 160))]
_AXES = [_LM_WEIGHTS, _LM_WEIGHTS, np.linspace(-10, 10, 161).tolist(), np.linspace(-20, 20, 161).tolist()]
_LAST, _MIDDLE = 160, 80
_COARSE = [range(0, 161, 10), range(0, 161, 10), range(32, 129, 16), (_MIDDLE, 96)]
_DIAGONALS = [(1, 1, 0, 0), (1, -1, 0, 0)]  # two LMs scale together, and trade off against each other
_STARTS, _ROUNDS = 4, 6

_Point = tuple[int, ...]


def tune(costs: Costs, errors: HostArray, fixed: Mapping[str, float]) -> Weights:
    """Line searches from the best points of a coarse grid. `errors` has each hypothesis's word errors."""
    idle = {name: 0.0 for name, used in zip(Weights._fields, costs.informative(), strict=True) if not used}
    fixed = idle | dict(fixed)
    free = np.array([name not in fixed for name in Weights._fields])

    def weights_at(point: _Point) -> Weights:
        lm, lm_cost, word, oov = (axis[index] for axis, index in zip(_AXES, point, strict=True))
        unit = abs(fixed.get("lm_weight", lm)) + abs(fixed.get("lm_cost_weight", lm_cost)) or 1.0
        return Weights(lm, lm_cost, round(word * unit, 4), round(oov * unit, 4))._replace(**fixed)

    @cache
    def errors_at(point: _Point) -> int:
        return int(errors[costs.choose(weights_at(point))].sum())

    def descend(point: _Point) -> _Point:
        directions = [*(_DIAGONALS if free[:2].all() else []), *np.eye(len(free), dtype=int)[free]]
        for direction in directions * _ROUNDS:
            points = point + np.outer(np.arange(-_LAST, _LAST + 1), direction)
            line = list(map(tuple, points[((points >= 0) & (points <= _LAST)).all(1)].tolist()))
            point = line[_middle_of_lowest(list(map(errors_at, line)))]
        return point

    grid = itertools.product(*(axis if used else [0] for axis, used in zip(_COARSE, free, strict=True)))
    # Of equally good starts, take the smallest penalties.
    starts = sorted(grid, key=lambda point: (errors_at(point), sum(abs(i - _MIDDLE) for i in point[2:])))
    return weights_at(min(map(descend, starts[:_STARTS]), key=errors_at))


def _middle_of_lowest(values: Sequence[int]) -> int:
    """The middle of the widest run of minima: at its edge, other data would tip the other way."""
    edges = np.flatnonzero(np.diff(np.equal(values, min(values)), prepend=False, append=False))
    start, stop = max(edges.reshape(-1, 2).tolist(), key=lambda run: run[1] - run[0])
    return int(start + stop - 1) // 2


_ENOUGH_ERRORS = 100  # that some other choice would avoid
_SURE_GAIN = 3  # standard errors
_OOV = Weights._fields.index("oov_penalty")


def with_caution(
    costs: Costs, errors: HostArray, tuned: Sequence[float], untuned: Sequence[float], given: Container[str]
) -> list[float]:
    """Go from the untuned weights as far towards the tuned ones as these lists can justify.

    Both start with those of `Weights`, and agree in the `given` ones.
    """
    safe, informative = np.array(untuned), costs.informative()
    weights = np.where(informative, tuned, safe)
    safe_errors = errors[costs.choose(safe)]
    avoidable = int((safe_errors - np.minimum.reduceat(errors, costs.starts)).sum())
    if "oov_penalty" not in given:
        if not informative[_OOV]:
            weights[_OOV] = spelling_penalty(weights[0])
        elif avoidable < _ENOUGH_ERRORS:  # a few rare names would make every misspelling win
            weights[_OOV] = max(weights[_OOV], 0.0)
    saved = safe_errors - errors[costs.choose(weights)]
    is_sure = avoidable >= _ENOUGH_ERRORS or saved.sum() > _SURE_GAIN * np.linalg.norm(saved)
    if is_sure or np.array_equal(weights, safe):
        return list(map(float, weights))

    log.info(
        "the tuning set has %d errors that other weights could avoid; below %d, the weights stay "
        "nearer to the untuned ones",
        *(avoidable, _ENOUGH_ERRORS),
    )
    # The totals are mixed at equal spread, or huge weights would prevail with any share.
    trust = avoidable / _ENOUGH_ERRORS
    share = trust / (trust + (1 - trust) * costs.usual_gap(weights) / costs.usual_gap(safe))
    return [
        float(old if new == old else f"{old + share * (new - old):.3g}")
        for old, new in zip(safe, weights, strict=True)
    ]
