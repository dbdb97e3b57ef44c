"""The state of many hypotheses, as a tree on the device, and running a network from its nodes.

A node is one frame of one hypothesis. It holds that frame of each signal that the model looks back on, and
its parent. So the history of a hypothesis is its ancestors, and hypotheses share what they have in common.

The layers see an ordinary chunk. Before them, the frames of history that they read are fetched from the tree,
and after them the new frames are stored in it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import Array, HostArray, Program
from nnlm.backend.ops import Ops
from nnlm.data.batching.chunker import MAX_POSITION, Chunk
from nnlm.errors import InputError
from nnlm.layers.buffers import Value
from nnlm.network.network import Network
from nnlm.runtime.outputs import OutputReader, Outputs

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


class Chains(NamedTuple):
    """Some next frames for each of n hypotheses."""

    parents: HostArray  # [n]: the node that each goes on from
    starts: HostArray  # [n]: the frames that each has had so far
    lengths: HostArray  # [n]: the frames that it gains
    streams: Mapping[str, HostArray]  # [frames, n] or [frames, n, width]
    lookahead: int = 0  # further frames of every chain that are only looked at


class Extension(NamedTuple):
    """The first two are [frames, n], for the frames that chains gained."""

    nodes: HostArray  # -1 past a chain's end. They last until the next extension, unless they are held
    rows: HostArray  # where each frame is in the outputs
    outputs: Mapping[str, Outputs]


def history_shapes(network: Network) -> dict[str, tuple[int, int]]:
    network.ops.collect(network.forward)  # layers make their own signals on first use
    return {name: (value.history, value.width) for name, value in network.stateful().items()}


def _lags_read(value: Value, frames: int) -> list[int]:
    """The frames of history that a chunk reads, counted back from its start."""
    wanted = np.zeros(value.history + 1, bool)
    for lag in value.lags:
        wanted[max(1, lag - frames + 1) : lag + 1] = True
    return list(map(int, np.flatnonzero(wanted)))


def _widened(values: HostArray, lanes: int, filler: int) -> HostArray:
    """[frames, n, ...] with further lanes."""
    if values.shape[1] == lanes:
        return values
    wide = np.full((len(values), lanes, *values.shape[2:]), filler, values.dtype)
    wide[:, : values.shape[1]] = values
    return wide


@final
class Brancher:
    """Extends as many chains at once as its network has lanes."""

    def __init__(self, network: Network, tree: PrefixTree) -> None:
        ops, space = network.ops, network.space
        self._network, self._tree = network, tree
        self._readers = {name: OutputReader(network, name) for name in network.graph.outputs}
        self._nodes = space.new_value("nodes", dtype=np.int32)
        self._parents = ops.zeros(space.lanes, dtype=np.int32)
        self._ancestors = ops.zeros(tree.depth, space.lanes, dtype=np.int32)
        self._signals: dict[str, tuple[Value, Array]] = {}
        for name in history_shapes(network):
            value = space.values[name]
            self._signals[name] = value, ops.array(_lags_read(value, space.frames), np.int32)
        self._programs: dict[int, Program] = {}  # for the tree's present capacity, and so its present arrays

    def _ask_for_step(self) -> None:
        network, ops, tree = self._network, self._network.ops, self._tree
        nodes = self._nodes[network.span]
        ops.link_nodes(nodes, self._parents, tree.parent_of, self._ancestors)
        for name, (value, lags) in self._signals.items():
            ops.recall_frames(tree.stores[name], self._ancestors, lags, value[value.past])
        network.forward()
        for name, (value, _) in self._signals.items():
            ops.store_frames(value[network.span], nodes, tree.stores[name])

    def extend(self, chains: Chains, also_held: HostArray | None) -> Extension:
        network, lanes, count = self._network, self._network.space.lanes, len(chains.parents)
        time = np.arange(len(next(iter(chains.streams.values()))))[:, None]
        nodes = self._tree.add_chains(chains.parents, time < chains.lengths, also_held)

        seen = time < chains.lengths + chains.lookahead
        position = _widened(np.where(seen, np.minimum(chains.starts + time, MAX_POSITION), -1), lanes, -1)
        streams = {name: _widened(values, lanes, 0) for name, values in chains.streams.items()}
        advance = _widened(chains.lengths[None], lanes, 0)[0]
        network.load(Chunk(position, np.zeros_like(position), advance, streams))
        network.ops.write(self._nodes[network.span], _widened(nodes, lanes, -1))
        network.ops.write(self._parents, _widened(chains.parents[None], lanes, ROOT))

        if self._tree.capacity not in self._programs:
            self._programs = {self._tree.capacity: network.program(self._ask_for_step)}
        self._programs[self._tree.capacity]()

        gained = len(time) - chains.lookahead
        rows = time[:gained] * lanes + np.arange(count)
        outputs = {name: Outputs(reader, int(rows[-1, -1]) + 1) for name, reader in self._readers.items()}
        return Extension(nodes[:gained], rows, outputs)
