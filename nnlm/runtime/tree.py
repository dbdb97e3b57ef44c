"""The state of many hypotheses, as a tree on the device.

A node is one frame of one hypothesis. It holds that frame of each signal that the model looks back on, and
its parent. So the history of a hypothesis is its ancestors, and hypotheses share what they have in common.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.errors import InputError

ROOT = -1  # the parent of a sequence's first frame
_FIRST_CAPACITY = 2048


@final
class PrefixTree:
    """`shapes` has each signal's frames of history and its width.

    When room runs out, the nodes that no held one looks back on are used again. If those are few, it grows.
    """

    def __init__(self, ops: Ops, shapes: Mapping[str, tuple[int, int]]) -> None:
        self._ops, self.shapes = ops, shapes
        self.depth = max([1, *(frames for frames, _ in shapes.values())])
        self.held: set[int] = set()
        self.stores = {name: ops.zeros(0, width) for name, (_, width) in shapes.items()}  # a row a node
        self._parents = np.empty(0, np.int32)  # the host's copy of parent_of
        self._free = np.empty(0, np.int32)
        self.parent_of = ops.zeros(0, dtype=np.int32)

    @property
    def capacity(self) -> int:
        """When it changes, `stores` and `parent_of` are new arrays."""
        return len(self._parents)

    def add_chains(
        self, parents: HostArray, real: HostArray, also_held: HostArray | None = None
    ) -> HostArray:
        """New nodes where `real` [frames, lanes] is true, each lane's hanging from its parent; elsewhere -1.

        Only the host knows of them yet: `link_nodes` tells the device.
        """
        count = int(np.count_nonzero(real))
        if count > len(self._free):
            self._make_room(count, parents if also_held is None else np.concatenate([parents, also_held]))
        nodes = np.full(real.shape, -1, np.int32)
        nodes[real], self._free = self._free[:count], self._free[count:]
        self._parents[nodes[real]] = np.concatenate([parents[None], nodes[:-1]])[real]
        return nodes

    def _make_room(self, count: int, in_use: HostArray) -> None:
        live = np.zeros(self.capacity + 1, bool)
        live[ROOT] = True
        generation = np.concatenate([in_use, np.array(list(self.held), np.int32)])
        for _ in range(self.depth):
            generation = generation[~live[generation]]
            if not len(generation):
                break
            live[generation] = True
            generation = self._parents[generation]
        live = live[:ROOT]
        needed = int(np.count_nonzero(live)) + count
        if needed > 0.75 * self.capacity:  # or the next search would come too soon
            self._grow(max(_FIRST_CAPACITY, 2 * needed))
        self._free = np.flatnonzero(~np.pad(live, (0, self.capacity - len(live)))).astype(np.int32)

    def _grow(self, capacity: int) -> None:
        ops, stores = self._ops, {}
        for name, old in self.stores.items():
            stores[name] = ops.zeros(capacity, old.shape[1])
            ops.total(old, None, stores[name][: len(old)], add=False)
        parents = np.pad(self._parents, (0, capacity - self.capacity))
        self.stores, self.parent_of, self._parents = stores, ops.array(parents, np.int32), parents

    def read_history(self, node: int, name: str) -> HostArray:
        """[frames, width] of a signal, ending with this node's; zero before the sequence's start."""
        frames, width = self.shapes[name]
        line = [node]
        while len(line) < frames:
            line.append(ROOT if line[-1] == ROOT else int(self._parents[line[-1]]))
        with self._ops.lock:  # any thread may pickle a state
            history = self._ops.zeros(frames, width)
            self._ops.gather_rows(self.stores[name], self._ops.array(line[::-1], np.int32), 1.0, history)
            return self._ops.read(history)

    def adopt(self, history: Mapping[str, HostArray]) -> "Prefix":
        """The same history in this tree. One that was pickled, or is another `Model`'s, is copied in."""
        if type(history) is Prefix and history.tree is self:
            return history
        history, ops = dict(history), self._ops
        if {name: np.shape(frames) for name, frames in history.items()} != self.shapes:
            raise InputError("this state is from a model with other layers; start from None")
        chain = self.add_chains(np.array([ROOT], np.int32), np.ones((self.depth, 1), bool)).ravel()
        nodes, root = ops.array(chain, np.int32), ops.array([ROOT], np.int32)
        ops.link_nodes(nodes, root, self.parent_of, ops.zeros(1, 1, dtype=np.int32))
        for name, frames in history.items():
            ops.store_frames(ops.array(frames), nodes[self.depth - len(frames) :], self.stores[name])
        return Prefix(self, int(chain[-1]))


@final
class Prefix(Mapping[str, HostArray]):
    """Holds a new node for as long as it lives. As a mapping, it copies each signal's history to the host."""

    __slots__ = "node", "tree"

    def __init__(self, tree: PrefixTree, node: int) -> None:
        self.tree, self.node = tree, node
        tree.held.add(node)

    def __del__(self) -> None:
        self.tree.held.discard(self.node)

    def __getitem__(self, name: str) -> HostArray:
        return self.tree.read_history(self.node, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tree.shapes)

    def __len__(self) -> int:
        return len(self.tree.shapes)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A copy or a pickle is a plain dictionary, which any process can use."""
        return dict, (dict(self),)
