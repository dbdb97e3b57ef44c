"""Scoring many sentences with one step of the network for each distinct prefix."""

from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State, last_node
from nnlm.runtime.tree import ROOT, Chains, Prefix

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
    """Each origin's opening `</s>` comes first. The new prefixes of a sentence have consecutive numbers.

    The parent of origin k's opening is -1 - k.
    """

    def __init__(self, ids: HostArray, lengths: Sequence[int], origins: Sequence[int]) -> None:
        tokens = ids.tolist()
        self.openings = np.arange(max(origins) + 1)
        # The number of each prefix, by its parent and its last symbol.
        numbers = {(-1 - origin, tokens[-1]): origin for origin in self.openings.tolist()}
        before: list[int] = []  # the prefix that each token follows
        for length, prefix in zip(lengths, origins, strict=True):
            start = len(before)
            before.append(prefix)
            for symbol in tokens[start : start + length - 1]:
                prefix = numbers.setdefault((prefix, symbol), len(numbers))
                before.append(prefix)
        self.size, self.before = len(numbers), np.array(before)
        self.parents, self.symbols = np.array(list(numbers)).T
        self.children = _Groups(self.parents, self.size)
        self.following_tokens = _Groups(self.before, self.size)

        # A run is consecutive prefixes of which each is the parent of the next.
        everyone = np.arange(self.size)
        run_ends = np.append(np.flatnonzero(self.parents != everyone - 1), self.size)
        self.left_in_run = run_ends[np.searchsorted(run_ends, everyone, side="right")] - everyone


def log_probs(
    runtime: Runtime,
    output: str,
    ids: HostArray,
    lengths: Sequence[int],
    normalized: bool,
    most_lanes: int,
    states: Sequence[State] | None = None,
) -> tuple[HostArray, list[State]]:
    """Of each token, given those before it. `ids` has the sentences, each ending in `</s>`.

    With `states`, each sentence goes on from its own, and the states after their last words are returned.
    """
    starts = states or [State()] * len(lengths)
    distinct = {id(state): state for state in starts}
    numbers = {key: number for number, key in enumerate(distinct)}
    trie, result = _Trie(ids, lengths, [numbers[id(state)] for state in starts]), np.empty(len(ids))
    stops, depths = np.cumsum(lengths), np.empty(trie.size, np.int64)
    skipped = stops - lengths - [state.answered for state in starts]
    depths[trie.before] = np.arange(len(ids)) - skipped.repeat(lengths)
    origins = [last_node(runtime, state) for state in distinct.values()]
    node_of = np.full(trie.size + len(origins), ROOT, np.int32)  # the origins count back from the end
    node_of[-1 - trie.openings] = [ROOT if origin is None else origin.node for origin in origins]
    lasts, is_last = trie.before[stops - 1] if states else stops[:0], np.zeros(trie.size, bool)
    is_last[lasts] = True
    ends: dict[int, State] = {}

    ready = trie.openings  # prefixes whose parent is done. The newest go first, so that few nodes are needed
    while len(ready):
        ready, heads = ready[:-most_lanes], ready[-most_lanes:]
        frames = max(_FEWEST_FRAMES, _FEWEST_ROWS >> (len(heads) - 1).bit_length())
        counts, time = np.minimum(trie.left_in_run[heads], frames), np.arange(frames)[:, None]
        real = time < counts
        prefixes = np.where(real, heads + time, 0)
        streams = {TOKENS: trie.symbols[prefixes]}
        chains = Chains(node_of[trie.parents[heads]], depths[heads], counts, streams)
        nodes, rows, outputs = runtime.extend(chains, frames, also_held=node_of[trie.parents[ready]])

        done = prefixes[real]
        node_of[done] = nodes[real]
        for last in done[is_last[done]].tolist():
            read = int(depths[last]) + 1
            ends[last] = State(read, read, Prefix(runtime.tree, int(node_of[last])))
        tokens, places = trie.following_tokens.items(done)
        result[tokens] = outputs[output].log_probs(rows[real][places], ids[tokens], normalized)
        children, _ = trie.children.items(done)
        ready = np.concatenate([ready, children[node_of[children] == ROOT]])
    return result - runtime.score_offset(normalized), [ends[last] for last in lasts.tolist()]
