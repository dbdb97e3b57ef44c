"""Finding the weights for lattices, through lists of their best paths."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.search.lattice.scoring import ScoredArcs
from nnlm.search.weights import Costs, Weights, spelling_penalty, tune, with_caution

_ROUNDS = 5
_SCALES, _SHARES, _PENALTIES = (0.5, 1.0, 2.0, 4.0), (0.3, 0.7, 1.0), (-1.0, 1.0)

Judge: TypeAlias = Callable[[int, Sequence[str]], int]  # an utterance's number and words give its errors


def untuned(given: Mapping[str, float], subtracts_ngram: bool) -> Weights:
    """The first pass's model makes as much room as the network takes: as an n-gram, or as the graph cost."""
    lm_weight = given.get("lm_weight", 0.5)
    graph_weight = 1.0 if subtracts_ngram else max(0.0, round(1 - lm_weight, 12))
    return Weights(lm_weight, graph_weight, 0.0, spelling_penalty(lm_weight))._replace(**given)


@final
class TuningSet:
    """Scored lattices, which wait in a file since they are searched several times."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def add(self, arcs: ScoredArcs, words: Sequence[str]) -> None:
        for array in (*arcs, np.frombuffer(json.dumps(words).encode(), np.uint8)):
            np.save(self._file, array, allow_pickle=False)
        self._count += 1

    def __iter__(self) -> Iterator[tuple[ScoredArcs, list[str]]]:
        self._file.seek(0)
        for _ in range(self._count):
            yield (
                ScoredArcs._make(np.load(self._file) for _ in ScoredArcs._fields),
                json.loads(np.load(self._file).tobytes()),
            )

    def tune(self, judge: Judge, given: Mapping[str, float], subtracts_ngram: bool) -> Weights:
        """List the paths that win under some weights, tune on the lists, add the new winners, and repeat."""
        lists: list[dict[tuple[float, ...], int]] = [{} for _ in range(self._count)]  # costs give errors
        errors_at: dict[Weights, int] = {}

        def search(tried: Sequence[Weights]) -> None:
            errors_at.update(dict.fromkeys(tried, 0))
            for utterance, (arcs, words) in enumerate(self):
                for weights in tried:
                    path = arcs.best(weights)
                    costs = (float(arcs.acoustic[path].sum()), *arcs.terms[:, path].sum(1).tolist())
                    errors = judge(utterance, [words[label] for label in arcs.label[path].tolist() if label])
                    lists[utterance].setdefault(costs, errors)
                    errors_at[weights] += errors

        safe = untuned(given, subtracts_ngram)
        starts = [safe, Weights(0.0, 1.0)] + [
            Weights(scale * share, scale * (1 if subtracts_ngram else 1 - share), scale * penalty, 0.0)
            for scale, share, penalty in itertools.product(_SCALES, _SHARES, _PENALTIES)
        ]
        search(
            list(dict.fromkeys(Weights(*(round(x, 4) for x in each))._replace(**given) for each in starts))
        )

        def pooled() -> tuple[Costs, HostArray]:
            columns = np.array(list(itertools.chain(*lists))).T.copy()
            errors = np.array([count for each in lists for count in each.values()])
            return Costs(columns[0], columns[1:], list(map(len, lists))), errors

        for _ in range(_ROUNDS):
            costs, errors = pooled()
            search([tune(costs, errors, given)])
            if sum(map(len, lists)) == len(errors):
                break
        best = min(reversed(errors_at), key=errors_at.__getitem__)
        return Weights(*with_caution(*pooled(), best, safe, given))
