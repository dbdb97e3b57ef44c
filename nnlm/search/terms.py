"""The terms of a hypothesis's cost. The one with the lowest weighted sum wins.

A term has the name of its weight. `Language` gives those that depend on the words alone, and a search adds
those of its recognizer. Costs are negated natural logs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.errors import InputError, RunError
from nnlm.formats.text import END
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.open_vocabulary import parts_of

ACOUSTIC = "ac_cost"  # the recognizer's own cost, whose weight is always 1
FIRST_PASS = "lm_cost_weight"  # the cost that the recognizer's own language model gave
LM, WORDS, OOVS, CACHE = "lm_weight", "word_penalty", "oov_penalty", "cache_weight"
LETTERS = "letter_penalty"  # of the beam search alone
SUBTRACT = "subtract_weight"  # the log-probability under a model of the recognizer's own transcripts
ALSO = "also_weight"  # the terms of further models are also_weight_1, also_weight_2 and so on
OUTSIDE = "outside:"  # and a name: a further score that came with a list

END_TO_END_LM_WEIGHT = 0.3  # suits a recognizer whose cost is a sum of log-posteriors
_OOV_COST = 5.0  # beyond its spelling, since a word that a large vocabulary lacks is usually misheard
_SUBTRACTED_SHARE = 0.3  # of the models' weight

_ENOUGH_WORDS, _LEAST_KNOWN = 50, 0.02
_RECORDINGS_AT_ONCE = 64

Weights: TypeAlias = dict[str, float]
Costs: TypeAlias = dict[str, HostArray]  # by term, an entry for each hypothesis or word
Context: TypeAlias = tuple[Any, ...]  # each model's state


def total_cost(costs: Costs, weights: Weights) -> HostArray:
    total = costs[ACOUSTIC].copy()
    for name, weight in weights.items():
        total += weight * costs[name]  # a matrix product might round equal hypotheses differently
    return total


@final
class Language:
    """`models` has the model of each term, `LM` first. Their OOVs and the words are two more terms.

    `extras` are the cache and the recognizer's internal model, whose OOVs do not count. `subtracted` is the
    first pass's model, whose cost is taken off that of each of the `models`.
    """

    def __init__(
        self,
        models: Mapping[str, LanguageModel],
        extras: Mapping[str, LanguageModel] = {},
        subtracted: LanguageModel | None = None,
    ) -> None:
        self.models, self.subtracted, self._extras = models, subtracted, extras
        self._all = [*models.values(), *extras.values(), *([subtracted] if subtracted else [])]
        self._scored_terms = [*models, *extras]
        self.terms = list(dict.fromkeys([LM, WORDS, OOVS, *models, *extras]))

    def untuned(self, given: Weights, models_weight: float) -> Weights:
        """Fill in the weights not given. The models share `models_weight`, but a weak one gets less.

        The other weights are in proportion to that of the models together.
        """
        share = models_weight / max(1, len(self.models))
        weights = {LM: given.get(LM, share)}
        for name, model in self.models.items():
            trust = max((part.trust for part in parts_of(model)), default=1.0)
            weights[name] = given.get(name, share if trust == 1 else round(share * trust, 3))
        together = self.models_weight(weights)
        coverage = max((part.coverage for part in parts_of(self.models.get(LM))), default=0.0)
        shares = {WORDS: 0.0, OOVS: round(_OOV_COST * coverage), CACHE: 1.0, SUBTRACT: _SUBTRACTED_SHARE}
        weights |= {name: round(share * together, 6) + 0.0 for name, share in shares.items()}
        return {name: float(given.get(name, weights[name])) for name in self.terms}

    def models_weight(self, weights: Weights) -> float:
        """The sum of the models' weights, or 0 if that is negative."""
        return max(round(sum(weights[name] for name in self.models), 12), 0.0)

    def start(self) -> Context:
        return tuple(model.start() for model in self._all)

    def after(
        self, contexts: Sequence[Context], sentences: Sequence[Sequence[str]], ends: Sequence[Context] = ()
    ) -> list[Context]:
        """Each recording's context after one more sentence. The `ends` from its scoring spare some work."""
        states = [
            [end[at] for end in ends]
            if ends and model.reads_on
            else model.after([each[at] for each in contexts], sentences)
            for at, model in enumerate(self._all)
        ]
        return _contexts(states, len(contexts))

    def sentence_costs(
        self, contexts: Sequence[Context], sentences: Sequence[Sequence[str]], keep_ends: bool
    ) -> tuple[Costs, list[Context]]:
        """The costs of whole sentences, each after its own context, and their ends for `after`."""
        log_probs, oovs, ends = [], [], []
        for at, model in enumerate(self._all):
            scored = model.score_sentences(
                [each[at] for each in contexts], sentences, keep_ends and model.reads_on
            )
            log_probs.append(np.add.reduceat(scored.log_probs, scored.bounds[:-1]))
            oovs.append(np.add.reduceat(scored.oov, scored.bounds[:-1], dtype=float))
            ends.append(scored.ends or [None] * len(sentences))
        words = np.array(list(map(len, sentences)), float)
        return self._costs(log_probs, oovs, words), _contexts(ends, len(sentences))

    def word_costs(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int] = ()
    ) -> tuple[Costs, list[Context]]:
        """The costs of a tree's words, whose roots are contexts, and the contexts at the nodes to `keep`."""
        log_probs, oovs, states = [], [], []
        for model, roots in zip(self._all, zip(*tree.roots, strict=True), strict=True):
            scores, lacking, kept = model.score_words(Tree(roots, tree.parents, tree.labels), opens, keep)
            log_probs.append(scores)
            oovs.append(lacking)
            states.append(kept)
        words = np.array([word != END for word in tree.labels], float)
        return self._costs(log_probs, oovs, words), _contexts(states, len(keep))

    def _costs(self, log_probs: Sequence[HostArray], oovs: Sequence[HostArray], words: HostArray) -> Costs:
        """The first two have an array for each model. The one with the most OOVs gives their number."""
        costs = {WORDS: words} if self.models else {WORDS: words, LM: 0 * words, OOVS: 0 * words}
        for at, name in enumerate(self._scored_terms):
            if not math.isfinite(log_probs[at].sum()):
                raise RunError(
                    f"some scores of {self._all[at].name} are not finite; check it with `nnlm eval`"
                )
            costs[name] = log_probs[at] if name == SUBTRACT else -log_probs[at]
            if name in self.models:
                costs[OOVS] = np.maximum(costs[OOVS], oovs[at]) if at else oovs[at]
                if self.subtracted:
                    costs[name] += log_probs[-1]
        return costs

    def refuse_foreign_words(
        self, words: Counter[str], where: object, fix: str = "give words, not ids, in its language and units"
    ) -> None:
        """A model that lacks nearly all the hypotheses' words would only choose the shortest hypothesis."""
        for model in [*self.models.values(), *filter(None, [self._extras.get(SUBTRACT)])]:
            unknown = Counter({word: times for word, times in words.items() if not model.knows(word)})
            if words.total() >= _ENOUGH_WORDS and unknown.total() > (1 - _LEAST_KNOWN) * words.total():
                raise InputError(
                    f"{where}: {model.name} lacks {unknown.total() / words.total():.0%} of the words, like "
                    f"{unknown.most_common(1)[0][0]!r:.100}; {fix}"
                )


def _contexts(states: Sequence[Sequence[Any]], count: int) -> list[Context]:
    """From a list of states for each model, if there is any."""
    return list(zip(*states, strict=True)) if states else [()] * count


def search_in_context(
    language: Language,
    recordings: Iterable[Sequence[str]],
    search: Callable[[list[str], list[Context]], Iterable[tuple[Sequence[str], Context | None]]],
    at_once: int = _RECORDINGS_AT_ONCE,
) -> None:
    """Search each recording's utterances in order, each after the words that were chosen before it.

    `search` takes the keys and contexts of several recordings' next utterances, so that a network has work
    for many lanes. It gives the words that it chose for each, and their end if it has that at hand.
    """
    waiting, start = sorted(recordings, key=len), language.start()
    active: list[tuple[Sequence[str], Context]] = []  # the utterances still to come, and their context
    while waiting or active:
        while waiting and len(active) < at_once:
            active.append((waiting.pop(), start))
        found = search([keys[0] for keys, _ in active], [context for _, context in active])
        going = [
            (keys[1:], context, *chosen)
            for (keys, context), chosen in zip(active, found, strict=True)
            if keys[1:]
        ]
        active = []
        if going:
            rests, contexts, sentences, ends = zip(*going, strict=True)
            after = language.after(contexts, sentences, () if None in ends else ends)
            active = list(zip(rests, after, strict=True))
