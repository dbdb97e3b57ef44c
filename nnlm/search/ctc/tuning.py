"""Finding a search's weights: decode, tune on all the lists so far, and decode again.

What is lowered is the expected number of errors, with each transcript as likely as its cost says. On a
small set, the errors of the best transcripts alone are a rough surface, whose lowest point is mostly chance.
Leaving the first weights counts as errors too, so a small set moves them little.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.search.ctc.batch import search_all
from nnlm.search.ctc.beam import Search
from nnlm.search.ctc.tally import References
from nnlm.search.ctc.utterances import Utterance
from nnlm.search.weights import Weights

_ROUNDS = 5
_LIST_SIZE = 30
# For each weight: its smallest step, its range, and how far it moves for about one error (the LM's in logs).
_AXES = {
    "lm_weight": (0.01, 0, 10, 0.55),
    "word_penalty": (0.05, -20, 20, 0.8),
    "oov_penalty": (0.25, -50, 50, 2.5),
}
_WORDS_TO_REWARD = 2000  # fewer cannot show that unknown words deserve a negative penalty
_FAINT = 0.05  # is added to LM weights, so that 0 has a log
_STRIDES = (32, 16, 8, 4, 2, 1)
_LEAST_GAIN = 1e-3  # in errors, for which a step is taken

_Row: TypeAlias = tuple[
    float, float, int, int, int
]  # the unweighted cost, each weight's term, and the errors


@final
class _Lists:
    def __init__(self, lists: Collection[Collection[_Row]], start: HostArray) -> None:
        self._start, self._reach = start, np.array([axis[-1] for axis in _AXES.values()])
        rows = np.array([row for each in lists for row in each])
        self._costs, self._terms, self._errors = rows[:, 0], rows[:, 1:-1], rows[:, -1]
        self._sizes = np.array(list(map(len, lists)))
        self._starts = np.cumsum(self._sizes) - self._sizes

    def risk(self, point: HostArray) -> float:
        """The expected errors, and those that the distance from the start counts as."""
        costs = self._costs + self._terms @ point
        odds = np.exp(np.minimum.reduceat(costs, self._starts).repeat(self._sizes) - costs)
        weighted, total = (np.add.reduceat(each, self._starts) for each in (odds * self._errors, odds))
        moved = point - self._start
        moved[0] = np.log((point[0] + _FAINT) / (self._start[0] + _FAINT))
        pull = 2 * (np.hypot(1, moved / self._reach) - 1)  # quadratic nearby, and linear far away
        return float((weighted / total).sum() + pull.sum())

    def descend(self, point: HostArray, free: list[bool], may_reward: bool) -> HostArray:
        """Step to the best neighbour on ever finer grids. Weights trade off, so diagonals count too."""
        steps, lowest, highest, _ = np.array(list(_AXES.values())).T
        if not may_reward:
            lowest[-1] = min(0, self._start[-1])
        directions = sorted(
            itertools.product(*([0, -1, 1] if each else [0] for each in free)), key=np.count_nonzero
        )
        least = self.risk(point)
        for stride in _STRIDES:
            centre = None
            while centre is not point:
                centre = point
                for direction in directions[1:]:
                    moved = np.clip(centre + stride * steps * direction, lowest, highest).round(2)
                    near = np.where(free, moved, centre)
                    if (errors := self.risk(near)) < least - _LEAST_GAIN:
                        point, least = near, errors
        return point


def _point(weights: Weights) -> HostArray:
    return np.array([getattr(weights, name) for name in _AXES], np.float64)


def tuned_weights(
    search: Search,
    utterances: Callable[[], Iterable[Utterance]],
    references: References,
    fixed: Mapping[str, float],
) -> Weights:
    """Of the weights that were tried in a real search, those whose own lists were best."""
    pools: defaultdict[str, dict[str, _Row]] = defaultdict(dict)
    weights, tried = search.weights._replace(**fixed), dict[Weights, float]()
    start, free = _point(weights), [name not in fixed for name in _AXES]
    while weights not in tried and len(tried) < _ROUNDS:
        lists, best = [], {}
        for (key, _), (found, _) in search_all(search._replace(weights=weights), utterances(), _LIST_SIZE):
            errors = references.errors(key, [each.words for each in found])
            rows = {
                each.text: (each.ac_cost - each.boost, each.lm_cost, each.word_count, each.oovs, count)
                for each, count in zip(found, errors, strict=True)
            }
            pools[key] |= rows
            lists.append(rows.values())
            best[key] = found[0].words
        if not (words := sum(len(references.units(key)) for key in pools)):
            raise InputError(f"{references.source} has no words that count, so there is nothing to tune on")
        if not tried:
            references.check(best, str(references.source))
        tried[weights] = _Lists(lists, start).risk(_point(weights))
        pooled = _Lists([pool.values() for pool in pools.values()], start)
        point = pooled.descend(_point(weights), free, words >= _WORDS_TO_REWARD)
        weights = weights._replace(**dict(zip(_AXES, (point + 0.0).tolist(), strict=True)))
    return min(tried, key=tried.__getitem__)
