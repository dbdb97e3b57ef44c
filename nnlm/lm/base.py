"""The one interface of language models. Scoring, lists, lattices and the beam search all go through it."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.units import Units
from nnlm.formats.text import END

_CACHED_SPELLINGS = 1 << 16


class Tree(NamedTuple):
    """Ways to go on from some states. A path through it is part of a sentence, or all of one with `</s>`.

    The first nodes are the roots. After them, each label has a node, which comes later than its parent.
    """

    roots: Sequence[Any]  # states
    parents: Sequence[int]  # the node before each label
    labels: Sequence[str]


class ScoredText(NamedTuple):
    """Sentences' symbols end to end, each sentence with its `</s>` last."""

    symbols: list[str]
    log_probs: HostArray
    oov: HostArray
    bounds: HostArray  # where each sentence starts, and where the last one ends
    ends: list[Any]  # the state after each sentence, if those were kept


def number_distinct(states: Iterable[Hashable]) -> tuple[list[Any], list[int]]:
    """The distinct states, and each given one's place among them."""
    places: dict[Hashable, int] = {}
    numbers = [places.setdefault(state, len(places)) for state in states]
    return list(places), numbers


def _sums(owners: HostArray, values: HostArray, count: int) -> HostArray:
    return np.bincount(owners, values, count).astype(float, copy=False)  # without values, it gives integers


class _Unstarted(NamedTuple):
    """The state after a sentence's first words, all of which were cleaned away."""

    state: Any


class _TreeBuilder:
    """It grows a tree in which paths that start alike share nodes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._parents, self._labels = roots, list[int](), list[str]()
        # By label and then by parent. Tuples as keys would keep Python's garbage collector busy.
        self._nodes = defaultdict[str, dict[int, int]](dict)
        self.path: list[int] = []  # the node of each symbol that was added

    def add(self, node: int, symbols: Iterable[str]) -> int:
        """Go on from a node, and return the last one."""
        nodes, path, first = self._nodes, self.path, len(self._roots)
        parents, labels = self._parents, self._labels
        for symbol in symbols:
            parent, unused = node, first + len(labels)
            path.append(node := nodes[symbol].setdefault(parent, unused))
            if node == unused:
                parents.append(parent)
                labels.append(symbol)
        return node

    def tree(self) -> Tree:
        return Tree(self._roots, self._parents, self._labels)


def sentence_tree(states: Sequence[Any], sentences: Iterable[Sequence[str]]) -> tuple[Tree, list[int]]:
    """The tree of sentences that go on from their states, and each symbol's node, end to end."""
    roots, starts = number_distinct(states)
    builder = _TreeBuilder(roots)
    for node, sentence in zip(starts, sentences, strict=True):
        builder.add(node, sentence)
    return builder.tree(), builder.path


class LanguageModel(ABC):
    """A model gives `start` and `score`, over its own symbols. The other methods bring words to those.

    A state is hashable and never changes. Equal states give equal scores, so a search may merge them.
    """

    name: str  # for messages
    symbols: frozenset[str]  # those that it predicts by name, with `</s>`; any other is its unknown word
    units = Units()  # how words become symbols
    backward = False  # whether it reads a sentence from its end
    size = math.inf  # the number of its n-grams, or of a network's training tokens, if that is known
    reads_on = False  # whether its state at `</s>` is the one for the next sentence, as `after` gives it

    @abstractmethod
    def start(self) -> Any:
        """The state before a recording's first sentence."""

    @abstractmethod
    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[Any]]:
        """Each label's natural log-probability after its parent, and the states at the nodes to `keep`."""

    def after(self, states: Sequence[Any], sentences: Sequence[Sequence[str]]) -> list[Any]:
        """The state for the next sentence of each recording. Most models start afresh."""
        return list(states)

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        """Each symbol's share of the training text, roughly. It is small for one that was never seen."""
        return np.ones(len(symbols))

    @property
    def lists_words(self) -> bool:
        """Whether its symbols are whole words. Otherwise they can spell any word."""
        return self.units.kind == "words"

    @property
    def cleans(self) -> bool:
        """Whether `clean` may change anything."""
        return self.units.cleans

    def clean(self, words: Sequence[str]) -> Sequence[str]:
        """The words as the model's text would have them, which may be more or fewer."""
        return self.units.clean(words)

    def knows(self, word: str) -> bool:
        symbols = self._spell_word(word, True)
        return self.symbols.issuperset(symbols) or not self.lacks(symbols).any()

    def lacks(self, symbols: Sequence[str]) -> HostArray:
        known = self.symbols
        if known.issuperset(symbols):  # as in most rounds of a beam search
            return np.zeros(len(symbols), bool)
        return np.array([symbol not in known for symbol in symbols], bool)

    def spell_sentence(self, words: Sequence[str]) -> list[str]:
        """Its symbols in the order of reading, and `</s>`."""
        symbols = self.units.symbols(self.clean(words))
        return [*(reversed(symbols) if self.backward else symbols), END]

    def score_sentences(
        self, states: Sequence[Any], sentences: Iterable[Sequence[str]], keep_ends: bool = False
    ) -> ScoredText:
        """Each sentence is a list of words, which goes on from its own state."""
        spelled = list(map(self.spell_sentence, sentences))
        tree, path = sentence_tree(states, spelled)
        places, bounds = np.array(path) - len(tree.roots), np.cumsum([0, *map(len, spelled)])
        if self.backward:  # turn each sentence to the order of writing, and keep its `</s>` last
            order = np.repeat(bounds[:-1] + bounds[1:] - 2, np.diff(bounds)) - np.arange(len(places))
            order[bounds[1:] - 1] = bounds[1:] - 1
            places = places[order]
        symbols = list(map(tree.labels.__getitem__, places.tolist()))
        log_probs, ends = self.score(
            tree, [path[stop - 1] for stop in bounds[1:].tolist()] if keep_ends else ()
        )
        return ScoredText(symbols, log_probs[places], self.lacks(tree.labels)[places], bounds, ends)

    def score_words(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int] = ()
    ) -> tuple[HostArray, HostArray, list[Any]]:
        """As `score`, for a tree of words, and between its results the number of each word's OOV symbols.

        `opens` says which roots are at a sentence's start, where a word needs no space before it.
        Each word is cleaned by itself, and may become none or several.
        """
        if not self.lists_words:
            return self._score_spelled(tree, opens, keep)
        if self.cleans:
            cleaned = [self._spell_word(word, False) for word in tree.labels]
            if not set(map(len, cleaned)) <= {1}:
                return self._score_spelled(tree, [False] * len(opens), keep)
            tree = tree._replace(labels=[word for (word,) in cleaned])
        log_probs, states = self.score(tree, keep)
        return log_probs, self.lacks(tree.labels), states

    def _score_spelled(
        self, tree: Tree, opens: Sequence[bool], keep: Sequence[int]
    ) -> tuple[HostArray, HostArray, list[Any]]:
        first, count, may_vanish = len(tree.roots), len(tree.labels), self.cleans
        if may_vanish:
            opens = [each or type(root) is _Unstarted for each, root in zip(opens, tree.roots, strict=True)]
            tree = tree._replace(
                roots=[each.state if type(each) is _Unstarted else each for each in tree.roots]
            )
        builder, last, lengths = _TreeBuilder(tree.roots), list(range(first)), []  # each word's last node
        for parent, word in zip(tree.parents, tree.labels, strict=True):
            before = last[parent]
            symbols = self._spell_word(word, before < first and opens[before])
            last.append(builder.add(before, symbols))
            lengths.append(len(symbols))
        spelled, kept = builder.tree(), [last[node] for node in keep]
        if not spelled.labels:
            log_probs, states = np.zeros(0), [tree.roots[node] for node in kept]
        else:
            log_probs, states = self.score(spelled, kept)
        if may_vanish:
            states = [
                _Unstarted(state) if node < first and opens[node] else state
                for node, state in zip(kept, states, strict=True)
            ]
        owners, places = np.arange(count).repeat(lengths), np.array(builder.path, np.int64) - first
        oovs = self.lacks(spelled.labels)[places]
        return _sums(owners, log_probs[places], count), _sums(owners, oovs, count), states

    @cached_property
    def _spell_word(self) -> Any:
        units = self.units

        @lru_cache(_CACHED_SPELLINGS)
        def spell(word: str, is_first: bool) -> Sequence[str]:
            if word == END:
                return [END]
            if is_first:
                return units.symbols(self.clean([word]))
            return [symbol for each in self.clean([word]) for symbol in units.split(each)]

        return spell
