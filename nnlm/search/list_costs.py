"""The terms of each n-best hypothesis's cost, from one model or several, alone or in context."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import RunError
from nnlm.formats.nbest import Hypothesis, Nbest
from nnlm.formats.text import split_words
from nnlm.lm.ngram import Ngram
from nnlm.lm.scoring import Scored, Scorer, has_symbols, refuse_foreign_words
from nnlm.lm.seen_words import SeenWords
from nnlm.metrics.errors import ErrorRules
from nnlm.progress import ProgressBar
from nnlm.runtime.stepping import State
from nnlm.search.weights import Costs

_HYPOTHESES_AT_ONCE = 2000  # recordings go side by side, so that a step has work for many lanes
_CHECKED_LISTS = 200


class ListModel(NamedTuple):
    scorer: Scorer
    ngram: Ngram | None = None  # mixed into its probabilities
    streamed: bool = False  # it was trained to read across sentence ends

    def score(self, states: list[State], sentences: list[list[str]]) -> tuple[list[Scored], list[State]]:
        if self.streamed:
            return self.scorer.score_after(states, sentences, self.ngram)
        return list(self.scorer.score(sentences, self.ngram)), states

    def knows(self, word: str) -> bool:
        return has_symbols(self.scorer.spec, word) or bool(self.ngram and word in self.ngram.words)

    def oovs(self, scored: Scored) -> int:
        """Those that no part of the model knows. A literal `<unk>` counts, or it would beat them all."""
        known = self.ngram.words if self.ngram else ()
        unknown = sum(symbol not in known for symbol in compress(scored.symbols, scored.oov.tolist()))
        return unknown + scored.symbols.count(self.scorer.units.unknown)


class _Recording(NamedTuple):
    utterances: list[str]  # those still to come, the last first
    states: list[State]  # of each model
    seen: SeenWords


@final
class ListScorer:
    """The terms are those of `Weights`, each further model's cost, and in context the cache's cost."""

    def __init__(self, models: Sequence[ListModel], rules: ErrorRules) -> None:
        self.models, self._rules = models, rules

    def check_words(self, nbest: Nbest) -> None:
        first_hypotheses = (listed[0] for listed in islice(nbest.lists.values(), _CHECKED_LISTS))
        words = Counter(chain(*map(self._words, first_hypotheses)))
        for number, model in enumerate(self.models, 1):
            name = f"model {number}" if self.models[1:] else "the model"
            refuse_foreign_words(words, model.knows, name, nbest.path)

    def costs(self, nbest: Nbest, weights: Sequence[float] | None) -> Costs:
        """If the lists have recordings, `weights` choose each one's history; None takes first hypotheses."""
        hypotheses = list(chain(*nbest.lists.values()))
        with ProgressBar(
            desc=nbest.path.name, total=len(hypotheses), unit=" hypotheses", leave=False, disable=None
        ) as progress:
            if nbest.recordings is None:
                scores = [each.scorer.score(map(self._words, hypotheses), each.ngram) for each in self.models]
                rows = []
                for hypothesis, *scored in zip(hypotheses, *scores, strict=True):
                    rows.append(self._row(hypothesis, scored))
                    progress.update()
            else:
                found = {}
                for utterance, listed in self._in_context(nbest, nbest.recordings, weights):
                    found[utterance] = listed
                    progress.update(len(listed))
                rows = [row for utterance in nbest.lists for row in found[utterance]]
        return _as_costs(nbest, rows, list(map(len, nbest.lists.values())))

    def _words(self, hypothesis: Hypothesis) -> list[str]:
        return self._rules.spoken(split_words(hypothesis.text))

    def _row(self, hypothesis: Hypothesis, scored: Sequence[Scored]) -> list[float]:
        first, *further = (-each.total for each in scored)
        words, oovs = len(self._words(hypothesis)), max(map(ListModel.oovs, self.models, scored))
        return [hypothesis.ac_cost, first, hypothesis.lm_cost, words, oovs, *further]

    def _in_context(
        self, nbest: Nbest, recordings: list[list[str]], weights: Sequence[float] | None
    ) -> Iterator[tuple[str, list[list[float]]]]:
        """Each utterance with its rows. A round scores the next utterance of several recordings."""
        waiting, active = sorted(recordings, key=len), list[_Recording]()
        most = max(1, _HYPOTHESES_AT_ONCE // max(map(len, nbest.lists.values())))
        while waiting or active:
            while waiting and len(active) < most:
                seen = SeenWords(self.models[0].scorer.spec)
                active.append(_Recording(waiting.pop()[::-1], [State()] * len(self.models), seen))
            utterances = [recording.utterances.pop() for recording in active]
            lists = [nbest.lists[utterance] for utterance in utterances]
            owners = [recording for recording, each in zip(active, lists, strict=True) for _ in each]
            sentences = list(map(self._words, chain(*lists)))
            results = [
                model.score([owner.states[number] for owner in owners], sentences)
                for number, model in enumerate(self.models)
            ]
            symbols = [each.symbols[:-1] for each in results[0][0]]
            rows = [
                [*self._row(each, [scored[at] for scored, _ in results]), -owners[at].seen.bonus(symbols[at])]
                for at, each in enumerate(chain(*lists))
            ]
            costs = _as_costs(nbest, rows, list(map(len, lists)))
            for chosen in costs.starts if weights is None else costs.choose(weights):
                owners[chosen].states[:] = [states[chosen] for _, states in results]
                owners[chosen].seen.add(symbols[chosen])
            for utterance, start, size in zip(utterances, costs.starts, costs.sizes, strict=True):
                yield utterance, rows[start : start + size]
            active = [recording for recording in active if recording.utterances]


def _as_costs(nbest: Nbest, rows: list[list[float]], sizes: list[int]) -> Costs:
    columns: HostArray = np.array(rows).T.copy()
    if not np.isfinite(columns).all():
        raise RunError(f"some scores for {nbest.path} are not finite; check the model with `nnlm eval`")
    return Costs(columns[0], columns[1:], sizes)
