"""Gradients by backpropagation through one chunk."""

from collections.abc import Callable, Mapping
from typing import Any, final

from nnlm.backend.device import Array
from nnlm.data.chunker import Chunk
from nnlm.network.network import Network


@final
class Bptt:
    """`update` asks for an optimizer's step, given [seed, step]. It is recorded into the same program."""

    def __init__(self, network: Network, status: Array, update: Callable[[Array], None]) -> None:
        self.network = network
        passes = network.forward, lambda: network.tally(status), network.backward, network.carry
        self._steps = {False: passes, True: (*passes, lambda: update(network.space.random))}
        self._programs = {True: network.program(*self._steps[True])}

    def run(self, chunk: Chunk, random: tuple[int, int], update: bool) -> None:
        self.network.load(chunk)
        self.network.ops.write(self.network.space.random, random)
        if update not in self._programs:
            self._programs[update] = self.network.program(*self._steps[update])
        self._programs[update]()

    def read_state(self) -> Mapping[str, Any]:
        return self.network.read_state()

    def write_state(self, state: Mapping[str, Any]) -> None:
        self.network.write_state(state)
