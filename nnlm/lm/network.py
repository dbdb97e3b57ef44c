"""A network as a language model. It takes one step for each node of a tree that has children."""

from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError
from nnlm.lm.base import LanguageModel, Tree, sentence_tree
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.tree import ROOT, Chains, Prefix

_LANES = 128  # of a step that takes several frames a lane. A step of one frame has twice as many
_FEWEST_FRAMES = 4  # of such a step: more would leave more holes, and fewer fetch more history
_FEWEST_ROWS = 32  # with few lanes each takes more frames, so that the weights are read less often
_LEAST_MEAN_RUN = 2.2  # of those frames; with fewer real ones, a step of one frame is cheaper
_UNSEEN_COUNT = 0.5


@final
class _State:
    """Some symbols. The last is run only when a next one is scored, which for most never happens."""

    __slots__ = "before", "ln_z", "position", "symbol"

    def __init__(self, before: Prefix | None, symbol: int, position: int) -> None:
        self.before, self.symbol, self.position = before, symbol, position
        self.ln_z = np.nan  # of what follows, once it is known. It costs far more than the rest of a step


@final
class NetworkModel(LanguageModel):
    """A `streamed` network was trained to read across sentence ends. No score depends on `lanes`."""

    def __init__(
        self, runtime: Runtime, name: str, normalized: bool, streamed: bool, lanes: int | None = None
    ) -> None:
        try:
            self.runtime, self.output, self.name = runtime, runtime.language_output(normalized), name
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if runtime.graph.latency != 0:
            raise InputError(f"{name} looks ahead, so it cannot score a word from those before it")
        self._normalized, self.reads_on, self._lanes = normalized, streamed, lanes or _LANES
        self.spec = spec = runtime.graph.schema[TOKENS]
        self._vocabulary, self.units, self.backward = spec.text_vocabulary, spec.units, spec.backward
        self.symbols = frozenset(self._vocabulary.words) - {self.units.unknown}
        self.size = self.size if spec.counts is None else int(spec.counts.sum())

    def start(self) -> _State:
        return _State(None, self._vocabulary.end, 0)

    def score(self, tree: Tree, keep: Sequence[int] = ()) -> tuple[HostArray, list[_State]]:
        with self.runtime.ops.lock:
            return self._walk(tree, keep, None if self._normalized else self.runtime.score_offset(False))

    def after(self, states: Sequence[_State], sentences: Sequence[Sequence[str]]) -> list[_State]:
        if not self.reads_on:
            return list(states)
        spelled = list(map(self.spell_sentence, sentences))
        tree, path = sentence_tree(states, spelled)
        ends = [path[stop - 1] for stop in np.cumsum(list(map(len, spelled))).tolist()]
        with self.runtime.ops.lock:
            return self._walk(tree, ends, assumed_ln_z=0.0)[1]  # the scores are not used

    def frequencies(self, symbols: Sequence[str]) -> HostArray:
        counts = np.ones(len(self._vocabulary)) if self.spec.counts is None else self.spec.counts
        ids = self._vocabulary.ids(symbols)
        return np.asarray((np.where(ids < 0, 0, counts[ids]) + _UNSEEN_COUNT) / counts.sum())

    def _walk(
        self, tree: Tree, keep: Sequence[int], assumed_ln_z: float | None
    ) -> tuple[HostArray, list[_State]]:
        ids = self._vocabulary.ids(tree.labels)
        ids[ids < 0] = self._vocabulary.unknown
        walk = _Walk(self.runtime, self.output, tree, ids, keep, assumed_ln_z)
        walk.run(self._lanes)
        return walk.log_probs[len(tree.roots) :], [walk.states[node] for node in keep]


@final
class _Walk:
    """One pass through a tree. The arrays have an entry for each of its nodes."""

    def __init__(
        self,
        runtime: Runtime,
        output: str,
        tree: Tree,
        ids: HostArray,
        keep: Sequence[int],
        assumed_ln_z: float | None,
    ) -> None:
        self._runtime, self._output, self._roots = runtime, output, tree.roots
        roots, size = len(tree.roots), len(tree.roots) + len(ids)
        self.states: dict[int, _State] = dict(enumerate(tree.roots))
        self.log_probs = np.zeros(size)
        self._is_kept = np.zeros(size, bool)
        self._is_kept[list(keep)] = True

        # A node's step reads its symbol at its position, and goes on from a node of the runtime's own tree.
        self._symbols, self._positions, self._sources = np.zeros((3, size), np.int32)
        self._symbols[:roots], self._symbols[roots:] = [root.symbol for root in tree.roots], ids
        self._positions[:roots] = [root.position for root in tree.roots]
        self._sources[:roots] = [ROOT if root.before is None else root.before.node for root in tree.roots]
        self._ln_z = np.full(size, np.nan if assumed_ln_z is None else assumed_ln_z)
        self._is_normalized = assumed_ln_z is None
        if self._is_normalized:
            self._ln_z[:roots] = [root.ln_z for root in tree.roots]

        # A node's children lie side by side in `_children`.
        parents = np.asarray(tree.parents, np.int64)
        self._children = roots + parents.argsort(kind="stable")
        self._child_counts = np.bincount(parents, minlength=size)
        self._first_child = self._child_counts.cumsum() - self._child_counts
        self._needs_step = self._child_counts > 0

        # A run is consecutive nodes that need a step, of which each is the parent of the next.
        nodes, goes_on = np.arange(size), np.zeros(size + 1, bool)
        goes_on[roots:size] = (parents == nodes[roots - 1 : -1]) & self._needs_step[roots:]
        (starts,) = (~goes_on).nonzero()
        self._left_in_run = starts[starts.searchsorted(nodes, side="right")] - nodes

    def run(self, lanes: int) -> None:
        """`ready` has the nodes whose parent is done. The newest go first, so that few states are held."""
        (ready,) = self._needs_step[: len(self._roots)].nonzero()
        has_ln_z = ~np.isnan(self._ln_z[ready]) & self._is_normalized
        ready, cheap = ready[~has_ln_z], ready[has_ln_z]
        for first in range(0, len(cheap), 2 * lanes):  # apart, or they would pay for the others' ln Z
            ready = np.concatenate([ready, self._step(cheap[first : first + 2 * lanes], 1, ready)])
        while len(ready):
            heads = ready[-lanes:]
            frames = max(_FEWEST_FRAMES, _FEWEST_ROWS >> (len(heads) - 1).bit_length())
            if np.minimum(self._left_in_run[heads], _FEWEST_FRAMES).sum() < _LEAST_MEAN_RUN * len(heads):
                heads, frames = ready[-2 * lanes :], 1
            ready = ready[: -len(heads)]
            ready = np.concatenate([ready, self._step(heads, frames, ready)])
        if self._is_normalized:
            for root, ln_z in zip(self._roots, self._ln_z.tolist(), strict=False):
                root.ln_z = ln_z

    def _step(self, heads: HostArray, frames: int, waiting: HostArray) -> HostArray:
        """Run up to `frames` nodes from each head on, and return the nodes that are ready because of it."""
        # 1. The network reads the nodes' symbols, [frames, lanes].
        counts, time = np.minimum(self._left_in_run[heads], frames), np.arange(frames)[:, None]
        real = time < counts
        nodes = np.where(real, heads + time, 0)
        chains = Chains(self._sources[heads], self._positions[heads], counts, {TOKENS: self._symbols[nodes]})
        stored, rows, outputs = self._runtime.extend(chains, frames, also_held=self._sources[waiting])
        done, stored, rows, output = nodes[real], stored[real], rows[real], outputs[self._output]
        self._needs_step[done] = False
        if self._is_normalized and np.isnan(self._ln_z[done]).any():
            self._ln_z[done] = output.ln_z[rows]

        # 2. Their children get their scores, and what their own steps will go on from.
        starts, sizes = self._first_child[done], self._child_counts[done]
        owners = np.arange(len(done)).repeat(sizes)  # each child's parent, as a place in `done`
        children = self._children[np.arange(len(owners)) + (starts - (sizes.cumsum() - sizes))[owners]]
        scores = output.log_probs(rows[owners], self._symbols[children], normalized=False)
        self.log_probs[children] = scores - self._ln_z[done][owners]
        self._sources[children] = stored[owners]
        self._positions[children] = (self._positions[heads] + time + 1)[real][owners]

        # 3. A kept child holds its parent's frame. Its siblings share that hold.
        kept = children[self._is_kept[children]]
        sources = self._sources[kept].tolist()
        held = {source: Prefix(self._runtime.tree, source) for source in set(sources)}
        symbols, positions = self._symbols[kept].tolist(), self._positions[kept].tolist()
        self.states.update(
            zip(kept.tolist(), map(_State, map(held.get, sources), symbols, positions), strict=True)
        )
        return np.asarray(children[self._needs_step[children]])
