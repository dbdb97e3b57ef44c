"""Gradients by backpropagation through one chunk."""

from collections.abc import Callable, Mapping
from typing import Any, final

import numpy as np

from nnlm.backend.device import Array, Call, Program, unrolled
from nnlm.data.batching.chunker import Chunk
from nnlm.network.network import Network


@final
class Bptt:
    """`update` asks for an optimizer's step, given [seed, step]. It is recorded into the same program."""

    def __init__(self, network: Network, status: Array, update: Callable[[Array], None]) -> None:
        self.network = network
        passes = network.forward, lambda: network.tally(status), network.backward, network.carry
        self._steps = {False: passes, True: (*passes, lambda: update(network.space.random))}
        self._programs: dict[tuple[int, ...], Program] = {}
        self._program(update=True)  # which makes the buffers

    def _program(self, update: bool) -> Program:
        """For the lanes in use."""
        space = self.network.space
        key = update, space.lanes, space.first_lane, space.all_lanes
        if key not in self._programs:
            self._programs[key] = self.network.program(
                *self._steps[update], temporary=self.network.within_a_step
            )
        return self._programs[key]

    def run(self, chunk: Chunk, random: tuple[int, int], update: bool) -> None:
        self.network.load(chunk)
        self.network.ops.write(self.network.space.random, random)
        self._program(update)()

    def calls(self, chunk: Chunk) -> list[Call]:
        """What a step on this chunk consists of."""
        self.network.load(chunk)
        return list(unrolled(self.network.ops.plan(*self._steps[True], temporary=self.network.within_a_step)))

    def read_state(self) -> Mapping[str, Any]:
        """On the leader, that of all ranks' lanes, as one rank would have it."""
        space = self.network.space
        own = {
            name: rows.reshape(-1, space.lanes, rows.shape[1])
            for name, rows in self.network.read_state().items()
        }
        parts = space.ops.device.ranks.gather(own)
        return {
            name: np.concatenate([part[name] for part in parts], 1).reshape(-1, own[name].shape[2])
            for name in own
        }

    def write_state(self, state: Mapping[str, Any]) -> None:
        space = self.network.space
        own = slice(space.first_lane, space.first_lane + space.lanes)
        self.network.write_state(
            {name: rows.reshape(-1, space.all_lanes, rows.shape[1])[:, own] for name, rows in state.items()}
        )
