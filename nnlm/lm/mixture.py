"""Mixing language models' probabilities, by symbol or by word. All are natural logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.cuts import units_of


class Component(NamedTuple):
    """A model's unknown word stands for all that it lacks. Each of those pays its `unknown_cost` too."""

    model: LanguageModel
    share: float
    unknown_cost: Callable[[str], float]
    spellings: Mapping[str, str] = {}  # the model's own, where they differ from the mixture's

    def respelled(self, symbols: Sequence[str]) -> Sequence[str]:
        return list(map(self.spellings.get, symbols, symbols)) if self.spellings else symbols

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        own = tree._replace(labels=self.respelled(tree.labels))
        log_probs, states = self.model.score(own, keep)
        for at in np.flatnonzero(self.model.lacks(own.labels)).tolist():
            log_probs[at] -= self.unknown_cost(tree.labels[at])
        return log_probs, states


@final
class Mixture(LanguageModel):
    """Models of the first one's units, mixed symbol by symbol. A state has each one's own."""

    def __init__(self, components: Sequence[Component]) -> None:
        self._first, self._components = components[0].model, [each for each in components if each.share]
        self.name, self.units = " with ".join(each.model.name for each in components), self._first.units
        self.size = max(each.model.size for each in self._components)
        self.symbols = frozenset[str]().union(*(each.model.symbols for each in components))

    def start(self) -> tuple[Any, ...]:
        return tuple(each.model.start() for each in self._components)

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        all_log_probs, kept = [], []
        for component, roots in zip(self._components, zip(*tree.roots, strict=True), strict=True):
            log_probs, states = component.score(tree._replace(roots=roots), keep)
            all_log_probs.append(log_probs + math.log(component.share))
            kept.append(states)
        return reduce(np.logaddexp, all_log_probs), list(zip(*kept, strict=True))

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        before = zip(self._components, zip(*states, strict=True), strict=True)
        return list(zip(*(each.model.after(own, sentences) for each, own in before), strict=True))

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        return self._first.frequencies(symbols)


@final
class WordMixture(LanguageModel):
    """Models of any units, mixed word by word. A state has each one's own. An OOV is one for them all."""

    def __init__(self, shares: Mapping[LanguageModel, float]) -> None:
        self.models, self._log_shares = list(shares), list(map(math.log, shares.values()))
        self.name, self.symbols = " with ".join(each.name for each in shares), self.models[0].symbols

    def start(self) -> tuple[Any, ...]:
        return tuple(model.start() for model in self.models)

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        log_probs, _, states = self.score_words(tree, [False] * len(tree.roots), keep)
        return log_probs, states

    def score_words(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int] = ()
    ) -> tuple[HostArray, HostArray, list[Any]]:
        if "".join(tree.labels).isascii():
            return self._mixed(tree, opens, keep)
        # Unspaced text is mixed character by character, however it was cut into words.
        first, parents, units = len(tree.roots), list[int](), list[str]()
        last, starts = list(range(first)), list[int]()  # each word's last node, and its first unit
        for parent, word in zip(tree.parents, tree.labels, strict=True):
            own = units_of(word) or [word]
            starts.append(len(units))
            parents += [last[parent], *range(first + len(units), first + len(units) + len(own) - 1)]
            units += own
            last.append(first + len(units) - 1)
        log_probs, oovs, states = self._mixed(
            Tree(tree.roots, parents, units), opens, [last[n] for n in keep]
        )
        return np.add.reduceat(log_probs, starts), np.add.reduceat(oovs, starts, dtype=float), states

    def _mixed(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int]
    ) -> tuple[HostArray, HostArray, list[Any]]:
        scored = (
            model.score_words(tree._replace(roots=roots), opens, keep)
            for model, roots in zip(self.models, zip(*tree.roots, strict=True), strict=True)
        )
        log_probs, oovs, states = zip(*scored, strict=True)
        listed = [each for each, model in zip(oovs, self.models, strict=True) if model.lists_words]
        mixed = reduce(np.logaddexp, map(np.add, log_probs, self._log_shares))
        return mixed, reduce(np.minimum, listed or oovs), list(zip(*states, strict=True))

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        before = zip(self.models, zip(*states, strict=True), strict=True)
        return list(zip(*(model.after(own, sentences) for model, own in before), strict=True))

    def knows(self, word: str) -> bool:
        return any(model.knows(word) for model in self.models)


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
