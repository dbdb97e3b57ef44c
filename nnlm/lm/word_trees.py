"""Scoring every word of a tree of word histories, a level at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.text.units import Units
from nnlm.formats.text import END
from nnlm.lm.ngram import Ngram
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.tree import ROOT, Chains

_LANES = 256


class WordTree(NamedTuple):
    """Node 0 is a sentence's start. Each other node is a word or `</s>`, and comes after its parent."""

    parents: HostArray
    labels: HostArray  # places in `words`
    words: Sequence[str]

    def levels(self) -> list[HostArray]:
        """The nodes at each depth from 1 on, sorted by parent."""
        depth, ancestor = (np.arange(len(self.parents)) > 0).astype(np.int64), self.parents
        while ancestor.any():  # each turn looks twice as far up
            depth, ancestor = depth + depth[ancestor], ancestor[ancestor]
        return np.split(np.lexsort((self.parents, depth)), np.cumsum(np.bincount(depth))[:-1])[1:]


def network_log_probs(runtime: Runtime, tree: WordTree, normalized: bool) -> tuple[HostArray, HostArray]:
    """Of each node's word given those before it, and how many of its symbols are scored as `<unk>`."""
    spec = runtime.graph.schema[TOKENS]
    if spec.units.kind == "words":
        return _symbol_log_probs(runtime, tree, normalized)
    symbols, owners, members = _spelled(tree, spec.units)
    log_probs, oovs = _symbol_log_probs(runtime, symbols, normalized)
    size = len(tree.parents)
    return np.bincount(owners, log_probs[members], size), np.bincount(owners, oovs[members], size)


def _spelled(tree: WordTree, units: Units) -> tuple[WordTree, HostArray, HostArray]:
    """The same tree in smaller units, and pairs of a word's node and the node of one of its symbols."""
    labels: dict[str, int] = {}

    def spell(word: str, is_first: bool) -> list[int]:
        symbols = [END] if word == END else units.encode([word]) if is_first else units.split(word)
        return [labels.setdefault(symbol, len(labels)) for symbol in symbols]

    first, later = ([spell(word, is_first) for word in tree.words] for is_first in (True, False))
    nodes = {(0, -1): 0}  # by parent and label
    last, owners, members = [0], [], []
    for owner, (parent, label) in enumerate(
        zip(tree.parents[1:].tolist(), tree.labels[1:].tolist(), strict=True), 1
    ):
        node = last[parent]
        for symbol in (later if parent else first)[label]:
            node = nodes.setdefault((node, symbol), len(nodes))
            owners.append(owner)
            members.append(node)
        last.append(node)
    parents, symbols = np.array(list(nodes)).T
    return WordTree(parents, symbols, list(labels)), np.array(owners, np.int64), np.array(members, np.int64)


def _symbol_log_probs(runtime: Runtime, tree: WordTree, normalized: bool) -> tuple[HostArray, HostArray]:
    """The network takes a step only for nodes that have children."""
    output, vocabulary = runtime.language_output(normalized), runtime.graph.schema[TOKENS].text_vocabulary
    ids = np.append(vocabulary.end, vocabulary.ids(tree.words)[tree.labels[1:]]).astype(np.int32)
    ids[ids < 0] = vocabulary.unknown
    log_probs = np.zeros(len(ids))
    goes_on_from = np.full(len(ids), ROOT, np.int32)  # the runtime's node for each node's parent
    with runtime.ops.lock:
        for depth, level in enumerate(tree.levels()):
            heads, starts, lane_of = np.unique(tree.parents[level], return_index=True, return_inverse=True)
            starts = np.append(starts, len(level))
            for first in range(0, len(heads), _LANES):
                block = heads[first : first + _LANES]
                done, following = starts[first], starts[first + len(block)]
                ones = np.ones_like(block)
                chains = Chains(goes_on_from[block], depth * ones, ones, {TOKENS: ids[None, block]})
                needed = np.concatenate([goes_on_from[heads[first:]], goes_on_from[level[:done]]])
                nodes, rows, outputs = runtime.extend(chains, also_held=needed)
                children, lanes = level[done:following], lane_of[done:following] - first
                goes_on_from[children] = nodes[0, lanes]
                log_probs[children] = outputs[output].log_probs(rows[0, lanes], ids[children], normalized)
    log_probs[1:] -= runtime.score_offset(normalized)  # the root has no symbol
    return log_probs, ids == vocabulary.unknown


def ngram_log_probs(ngram: Ngram, tree: WordTree) -> HostArray:
    """Of each node's word given those before it."""
    log_probs, states = np.zeros(len(tree.parents)), {0: ngram.state(at_start=True)}
    for level in tree.levels():
        before = [states[parent] for parent in tree.parents[level].tolist()]
        log_probs[level], after = ngram.follow(
            before, [tree.words[each] for each in tree.labels[level].tolist()]
        )
        states = dict(zip(level.tolist(), after, strict=True))
    return log_probs
