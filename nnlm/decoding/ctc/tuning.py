"""Finding a search's weights: decode, tune on all the lists so far, and decode again.

What is lowered is the expected number of errors, with each transcript as likely as its cost says. On a
small set, the errors of the best transcripts alone are a rough surface, whose lowest point is mostly chance.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.decoding.ctc.batch import search_all
from nnlm.decoding.ctc.beam import Search
from nnlm.decoding.ctc.tally import References
from nnlm.decoding.ctc.utterances import Utterance
from nnlm.decoding.weights import Weights
from nnlm.errors import InputError

_ROUNDS = 5
_LIST_SIZE = 30
# For each weight: its smallest step, and its range.
_AXES = {"lm_weight": (0.01, 0, 10), "word_penalty": (0.05, -20, 20), "oov_penalty": (0.25, -50, 50)}
_STRIDES = (32, 16, 8, 4, 2, 1)
_LEAST_GAIN = 1e-3  # in errors, for which a step is taken

_Row: TypeAlias = tuple[
    float, float, int, int, int
]  # the unweighted cost, each weight's term, and the errors


@final
class _Lists:
    def __init__(self, lists: Collection[Collection[_Row]]) -> None:
        rows = np.array([row for each in lists for row in each])
        self._costs, self._terms, self._errors = rows[:, 0], rows[:, 1:-1], rows[:, -1]
        self._sizes = np.array(list(map(len, lists)))
        self._starts = np.cumsum(self._sizes) - self._sizes

    def expected_errors(self, point: HostArray) -> float:
        costs = self._costs + self._terms @ point
        odds = np.exp(np.minimum.reduceat(costs, self._starts).repeat(self._sizes) - costs)
        weighted, total = (np.add.reduceat(each, self._starts) for each in (odds * self._errors, odds))
        return float((weighted / total).sum())

    def descend(self, point: HostArray, free: list[bool]) -> HostArray:
        """Step to the best neighbour on ever finer grids. Weights trade off, so diagonals count too."""
        steps, lowest, highest = np.array(list(_AXES.values())).T
        directions = sorted(
            itertools.product(*([0, -1, 1] if each else [0] for each in free)), key=np.count_nonzero
        )
        least = self.expected_errors(point)
        for stride in _STRIDES:
            centre = None
            while centre is not point:
                centre = point
                for direction in directions[1:]:
                    moved = np.clip(centre + stride * steps * direction, lowest, highest).round(2)
                    near = np.where(free, moved, centre)
                    if (errors := self.expected_errors(near)) < least - _LEAST_GAIN:
                        point, least = near, errors
        return point


def tuned_weights(
    search: Search,
    utterances: Callable[[], Iterable[Utterance]],
    references: References,
    fixed: Mapping[str, float],
) -> Weights:
    """Of the weights that were tried in a real search, those whose own lists were best."""
    pools: defaultdict[str, dict[str, _Row]] = defaultdict(dict)
    weights, tried = search.weights._replace(**fixed), dict[Weights, float]()
    while weights not in tried and len(tried) < _ROUNDS:
        lists = []
        for (key, _), (found, _) in search_all(search._replace(weights=weights), utterances(), _LIST_SIZE):
            errors = references.errors(key, [each.words for each in found])
            rows = {
                each.text: (each.ac_cost - each.boost, each.lm_cost, each.word_count, each.oovs, count)
                for each, count in zip(found, errors, strict=True)
            }
            pools[key] |= rows
            lists.append(rows.values())
        if not any(map(references.units, pools)):
            raise InputError(f"{references.source} has no words that count, so there is nothing to tune on")
        point = np.array([getattr(weights, name) for name in _AXES], np.float64)
        tried[weights] = _Lists(lists).expected_errors(point)
        point = _Lists([pool.values() for pool in pools.values()]).descend(
            point, [n not in fixed for n in _AXES]
        )
        weights = weights._replace(**dict(zip(_AXES, (point + 0.0).tolist(), strict=True)))
    return min(tried, key=tried.__getitem__)
