"""Scoring many sentences with one step of the network for each distinct prefix."""

from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.runtime.branching import Chains
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.tree import ROOT

_FEWEST_FRAMES = 4  # of a lane in a step: more would leave more holes, and fewer fetch more history
_FEWEST_ROWS = 32  # with few lanes each takes more frames, so that the weights are read less often


@final
class _Groups:
    """Finds all the items that belong to some owners."""

    def __init__(self, owner_of: HostArray, owners: int) -> None:
        self._items = np.argsort(owner_of, kind="stable")
        self._bounds = np.searchsorted(owner_of[self._items], np.arange(owners + 1))

    def items(self, owners: HostArray) -> tuple[HostArray, HostArray]:
        """The items, and for each its owner's place among `owners`."""
        starts = self._bounds[owners]
        counts = self._bounds[owners + 1] - starts
        places = np.arange(len(owners)).repeat(counts)
        shifts = starts - (np.cumsum(counts) - counts)
        return self._items[np.arange(len(places)) + shifts[places]], places


@final
class _Trie:
    """Prefix 0 is the opening `</s>`. The new prefixes of a sentence have consecutive numbers."""

    def __init__(self, ids: HostArray, lengths: Sequence[int]) -> None:
        tokens = ids.tolist()
        numbers = {(ROOT, tokens[-1]): 0}  # of each prefix, by its parent and its last symbol
        before: list[int] = []  # the prefix that each token follows
        for length in lengths:
            start, prefix = len(before), 0
            before.append(prefix)
            for symbol in tokens[start : start + length - 1]:
                prefix = numbers.setdefault((prefix, symbol), len(numbers))
                before.append(prefix)
        self.size = len(numbers)
        self.parents, self.symbols = np.array(list(numbers)).T
        self.children = _Groups(self.parents, self.size)
        self.following_tokens = _Groups(np.array(before), self.size)
        self.depths = np.empty(self.size, np.int64)
        self.depths[before] = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)

        # A run is consecutive prefixes of which each is the parent of the next.
        everyone = np.arange(self.size)
        run_ends = np.append(np.flatnonzero(self.parents != everyone - 1), self.size)
        self.left_in_run = run_ends[np.searchsorted(run_ends, everyone, side="right")] - everyone


def log_probs(
    runtime: Runtime, output: str, ids: HostArray, lengths: Sequence[int], normalized: bool, most_lanes: int
) -> HostArray:
    """Of each token, given those before it. `ids` has the sentences, each ending in `</s>`."""
    trie, result = _Trie(ids, lengths), np.empty(len(ids))
    node_of = np.full(trie.size + 1, ROOT, np.int32)  # the last entry is for the first prefix's parent
    ready = np.array([0])  # prefixes whose parent is done. The newest go first, so that few nodes are needed
    while len(ready):
        ready, heads = ready[:-most_lanes], ready[-most_lanes:]
        frames = max(_FEWEST_FRAMES, _FEWEST_ROWS >> (len(heads) - 1).bit_length())
        counts, time = np.minimum(trie.left_in_run[heads], frames), np.arange(frames)[:, None]
        real = time < counts
        prefixes = np.where(real, heads + time, 0)
        streams = {TOKENS: trie.symbols[prefixes]}
        chains = Chains(node_of[trie.parents[heads]], trie.depths[heads], counts, streams)
        nodes, rows, findings = runtime.extend(chains, frames, also_held=node_of[trie.parents[ready]])

        done = prefixes[real]
        node_of[done] = nodes[real]
        tokens, places = trie.following_tokens.items(done)
        result[tokens] = findings[output].log_probs(rows[real][places], ids[tokens], normalized)
        children, _ = trie.children.items(done)
        ready = np.concatenate([ready, children[node_of[children] == ROOT]])
    return result
