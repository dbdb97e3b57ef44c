"""Finding a search's weights: decode, tune on all the lists so far, and decode again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from nnlm.decoding.ctc.batch import search_all
from nnlm.decoding.ctc.beam import Search, Transcript
from nnlm.decoding.ctc.tally import References
from nnlm.decoding.ctc.utterances import Utterance
from nnlm.decoding.weights import Costs, Weights, tune
from nnlm.errors import InputError

_ROUNDS = 5
_LIST_SIZE = 30


def tuned_weights(
    search: Search,
    utterances: Callable[[], Iterable[Utterance]],
    references: References,
    fixed: Mapping[str, float],
) -> Weights:
    """Of the weights that were tried in a real search, those with the fewest errors."""
    pools: defaultdict[str, dict[str, tuple[Transcript, int]]] = defaultdict(dict)
    weights, tried = search.weights._replace(**fixed), dict[Weights, int]()
    while weights not in tried and len(tried) < _ROUNDS:
        tried[weights] = 0
        for (key, _), (transcripts, _) in search_all(
            search._replace(weights=weights), utterances(), _LIST_SIZE
        ):
            errors = references.errors(key, [each.words for each in transcripts])
            tried[weights] += errors[0]
            pools[key] |= {each.text: (each, count) for each, count in zip(transcripts, errors, strict=True)}
        if not any(map(references.units, pools)):
            raise InputError(f"{references.source} has no words that count, so there is nothing to tune on")
        rows = [
            (each.ac_cost - each.boost, each.lm_cost, 0.0, each.word_count, each.oovs, count)
            for pool in pools.values()
            for each, count in pool.values()
        ]
        columns = np.array(rows).T.copy()
        weights = tune(Costs(columns[0], columns[1:-1], list(map(len, pools.values()))), columns[-1], fixed)
    return min(tried, key=tried.__getitem__)
