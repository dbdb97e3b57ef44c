"""Giving each arc of expanded lattices its language-model cost, several lattices at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, RunError
from nnlm.formats.lattice import FINAL
from nnlm.formats.text import END
from nnlm.lm.ngram import Ngram
from nnlm.lm.scoring import has_symbols, refuse_foreign_words
from nnlm.lm.word_trees import WordTree, network_log_probs, ngram_log_probs
from nnlm.metrics.oov import OovCounter
from nnlm.runtime.runtime import Runtime
from nnlm.search.lattice.expansion import Expansion
from nnlm.search.lattice.paths import best_path
from nnlm.search.weights import Weights

_ARCS_AT_ONCE, _LATTICES_AT_ONCE = 300_000, 64


class ScoredArcs(NamedTuple):
    """Of an ordered lattice."""

    source: HostArray
    target: HostArray
    label: HostArray
    acoustic: HostArray  # scaled
    terms: HostArray  # [weights, arcs]

    def language_cost(self, weights: Weights) -> HostArray:
        """All but the acoustic cost."""
        return np.einsum("w,wa->a", weights, self.terms)  # type: ignore[no-any-return]

    def best(self, weights: Weights) -> HostArray:
        """The arcs of the cheapest path."""
        return best_path(self.source, self.target, self.acoustic + self.language_cost(weights))[0]


@final
class LatticeScorer:
    """`ngram` is the first pass's model, whose cost is taken off the network's."""

    def __init__(self, runtime: Runtime, normalized: bool, ngram: Ngram | None) -> None:
        runtime.language_output(normalized)
        runtime.refuse_backward("the search of a lattice")
        self._runtime, self._normalized, self._ngram = runtime, normalized, ngram
        self._spec = runtime.graph.schema[TOKENS]
        self.oovs = OovCounter(self._spec)  # on the first pass's best paths
        self._checked_words = False

    def count_oovs(self, words: Sequence[str]) -> None:
        symbols = self._spec.units.encode(words)
        self.oovs.words += len(symbols)
        self.oovs.unknown.update(np.array(symbols, object)[self._spec.text_vocabulary.ids(symbols) < 0])

    def terms(self, group: Sequence[Expansion]) -> Iterator[HostArray]:
        """For each lattice, what the weights multiply: [weights, arcs]."""
        tree, offsets = _joined(group)
        self._check_words(tree, group[0].lattice.where)
        log_probs, oovs = network_log_probs(self._runtime, tree, self._normalized)
        if not np.isfinite(log_probs).all():
            raise RunError(
                f"some scores near {group[0].lattice.where} are not finite; check the model with `nnlm eval`"
            )
        if self._ngram:
            log_probs -= ngram_log_probs(self._ngram, tree)
        for expansion, offset in zip(group, offsets, strict=True):
            arcs, has_word = expansion.lattice.arcs, expansion.ends > 0
            nodes = np.where(has_word, expansion.ends + offset, 0)
            yield np.stack([-log_probs[nodes], arcs.graph, has_word & (arcs.target != FINAL), oovs[nodes]])

    def _check_words(self, tree: WordTree, where: str) -> None:
        times = np.bincount(tree.labels[1:], minlength=len(tree.words)).tolist()
        words = +Counter(dict(zip(tree.words, times, strict=True)) | {END: 0})
        ngram = self._ngram
        if words and not self._checked_words:
            self._checked_words = True
            refuse_foreign_words(words, partial(has_symbols, self._spec), "the model", where)
            if ngram:
                refuse_foreign_words(words, ngram.words.__contains__, str(ngram.path), where)
        if ngram and (
            unknown := [word for word in words if word not in ngram.words and word.lower() != "<unk>"]
        ):
            raise InputError(  # taking off a cost that the first pass never charged would make that word win
                f"{ngram.path} lacks the lattices' word {unknown[0]!r:.100}; "
                "give the first pass's model as --ngram, and --ignore what is no word"
            )


def in_groups(expansions: Iterable[Expansion]) -> Iterator[list[Expansion]]:
    """Large enough to fill the network's lanes, and no larger."""
    group, arcs = [], 0
    for expansion in expansions:
        group.append(expansion)
        arcs += len(expansion.ends)
        if arcs >= _ARCS_AT_ONCE or len(group) == _LATTICES_AT_ONCE:
            yield group
            group, arcs = [], 0
    if group:
        yield group


def _joined(group: Sequence[Expansion]) -> tuple[WordTree, list[int]]:
    """All histories under one start, and what is added to each lattice's numbers for them."""
    places: dict[str, int] = {}
    parents, labels, offsets = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)], [0]
    for each in group:
        place = np.array([places.setdefault(word, len(places)) for word in (*each.lattice.words, END)])
        parents.append(np.where(each.parents[1:], each.parents[1:] + offsets[-1], 0))
        labels.append(place[each.labels[1:]])
        offsets.append(offsets[-1] + len(each.parents) - 1)
    return WordTree(np.concatenate(parents), np.concatenate(labels), list(places)), offsets[:-1]
