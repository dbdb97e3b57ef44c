"""Mixing language models' probabilities, symbol by symbol. All are natural logs."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import reduce
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.units import Units
from nnlm.lm.base import LanguageModel, Tree


class Component(NamedTuple):
    """A model's unknown word stands for all that it lacks. Each of those pays its `unknown_cost` too."""

    model: LanguageModel
    share: float
    unknown_cost: Callable[[str], float]
    spellings: Mapping[str, str] = {}  # the model's own, where they differ from the mixture's
    cleans: bool = False  # whether the model cleans the mixture's words for itself

    def respelled(self, symbols: Sequence[str]) -> Sequence[str]:
        return list(map(self.spellings.get, symbols, symbols)) if self.spellings else symbols

    def unknown_costs(self, symbols: Sequence[str]) -> list[float]:
        known, cost, own = self.model.symbols, self.unknown_cost, self.respelled(symbols)
        return [0.0 if own[at] in known else cost(symbol) for at, symbol in enumerate(symbols)]

    def score_words(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int]
    ) -> tuple[HostArray, list[Any]]:
        log_probs, oovs, states = self.model.score_words(tree, opens, keep)
        if self.model.lists_words:
            for at in np.flatnonzero(oovs).tolist():
                log_probs[at] -= self.unknown_cost(tree.labels[at])
        return log_probs, states

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        own = tree._replace(labels=self.respelled(tree.labels)) if self.spellings else tree
        log_probs, states = self.model.score(own, keep)
        if not self.model.symbols.issuperset(own.labels):
            log_probs -= self.unknown_costs(tree.labels)
        return log_probs, states


@final
class Mixture(LanguageModel):
    """Its symbols are in `units`. Where those are words, a component of smaller units spells them out.

    A state says whether it is at a sentence's start, and then holds each component's state.
    """

    def __init__(
        self, components: Sequence[Component], units: Units, also_known: Set[str] = frozenset()
    ) -> None:
        self._components, self.units = [each for each in components if each.share], units  # those that run
        self.name = " with ".join(each.model.name for each in components)
        self._log_shares = [math.log(each.share) for each in self._components]
        self._listing = [each for each in components if not self._spells_out(each.model)]
        self.cleaning = [each.model for each in self._listing if each.cleans]
        self.symbols = frozenset(also_known).union(
            *(each.spellings if each.cleans else each.model.symbols for each in self._listing)
        )

    def lacks(self, symbols: Sequence[str]) -> HostArray:
        lacking = super().lacks(symbols)
        for at in np.flatnonzero(lacking).tolist() if self.cleaning else ():
            lacking[at] = not any(model.knows(symbols[at]) for model in self.cleaning)
        return lacking

    def _spells_out(self, model: LanguageModel) -> bool:
        return self.lists_words and not model.lists_words

    def start(self) -> tuple[Any, ...]:
        return True, *(each.model.start() for each in self._components)

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        opens, *all_roots = zip(*tree.roots, strict=True)
        all_log_probs, kept = [], [[node < len(opens) and opens[node] for node in keep]]
        for component, log_share, roots in zip(self._components, self._log_shares, all_roots, strict=True):
            own = Tree(roots, tree.parents, tree.labels)
            if component.cleans or self._spells_out(component.model):
                log_probs, states = component.score_words(own, opens, keep)
            else:
                log_probs, states = component.score(own, keep)
            all_log_probs.append(log_probs + log_share if log_share else log_probs)
            kept.append(states)
        return reduce(np.logaddexp, all_log_probs), list(zip(*kept, strict=True))

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        opens, *before = zip(*states, strict=True)
        after = (each.model.after(own, sentences) for each, own in zip(self._components, before, strict=True))
        return list(zip(opens, *after, strict=True))

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        return self._listing[0].model.frequencies(symbols)

    def least_costs(self, symbols: Sequence[str]) -> HostArray:
        """A guess at each symbol's cost without any context, by the component that likes it best."""
        costs = []
        for each in self._listing:
            respelled = each.respelled(symbols)
            own = -np.log(each.model.frequencies([*respelled, each.model.units.unknown]))
            for at in np.flatnonzero(each.model.lacks(respelled)).tolist():
                own[at] = own[-1] + each.unknown_cost(symbols[at])
            costs.append(own[:-1])
        return np.asarray(np.min(costs, axis=0))


def mix(neural: HostArray, other: HostArray, weight: float) -> HostArray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.logaddexp(np.log1p(-weight) + neural, np.log(weight) + other))


def best_weight(neural: HostArray, other: HostArray) -> float:
    """The other's share that makes these tokens likeliest. The log-likelihood is concave in it."""
    share = np.exp(other - np.logaddexp(neural, other))
    low, high = 0.0, 1.0
    for _ in range(30):
        weight = (low + high) / 2
        slope = np.sum((2 * share - 1) / (weight * share + (1 - weight) * (1 - share)))
        low, high = (weight, high) if slope > 0 else (low, weight)
    return weight
