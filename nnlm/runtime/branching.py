"""Running a network on frames that go on from nodes of a prefix tree.

The layers see an ordinary chunk. Before them, the frames of history that they read are fetched from the tree,
and after them the new frames are stored in it.
"""

from collections.abc import Mapping
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import Array, HostArray, Program
from nnlm.data.batching.chunker import MAX_POSITION, Chunk
from nnlm.layers.buffers import Span, Value
from nnlm.network.network import Network
from nnlm.runtime.findings import Findings, OutputReader
from nnlm.runtime.tree import ROOT, PrefixTree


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
    rows: HostArray  # where each frame is in the findings
    findings: Mapping[str, Findings]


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
        self._program: Program | None = None
        self._recorded_capacity = 0

    def _ask_for_step(self) -> None:
        network, ops, tree = self._network, self._network.ops, self._tree
        nodes = self._nodes[network.span]
        ops.link_nodes(nodes, self._parents, tree.parent_of, self._ancestors)
        for name, (value, lags) in self._signals.items():
            ops.recall_frames(tree.stores[name], self._ancestors, lags, value[Span(-value.history, 0)])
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

        if self._program is None or self._recorded_capacity != self._tree.capacity:
            self._program = network.program(self._ask_for_step)
            self._recorded_capacity = self._tree.capacity
        self._program()

        gained = len(time) - chains.lookahead
        rows = time[:gained] * lanes + np.arange(count)
        findings = {name: Findings(reader, int(rows[-1, -1]) + 1) for name, reader in self._readers.items()}
        return Extension(nodes[:gained], rows, findings)
