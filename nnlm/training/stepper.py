"""One training step, recorded once and replayed."""

from typing import final

from nnlm.config.run import TrainingSettings
from nnlm.data.chunker import Chunk
from nnlm.layers.buffers import Purpose
from nnlm.network.checkpoint import Tree
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.training.optimizer import Optimizer


@final
class Stepper:
    def __init__(self, parameters: Parameters, settings: TrainingSettings) -> None:
        self._seed = settings.seed
        gradients = Gradients(parameters, settings.chunk_size * settings.batch_size)
        self.network = network = Network(
            parameters, settings.chunk_size, settings.batch_size, Purpose.TRAIN, gradients
        )
        self.optimizer = optimizer = Optimizer(parameters, gradients, settings)
        self._program = parameters.ops.record(
            network.forward,
            lambda: network.tally(optimizer.status),
            network.backward,
            network.carry,
            lambda: optimizer.update(network.space.random),
        )

    def step(self, chunk: Chunk, number: int, learning_rate: float) -> None:
        """Steps count from 0. This neither allocates on the device nor waits for it."""
        self.network.load(chunk)
        self.network.ops.write(self.network.space.random, (self._seed, number))
        self.optimizer.set_rate(learning_rate)
        self._program()

    def read_state(self) -> Tree:
        return {"optimizer": self.optimizer.read_state(), "carried": self.network.read_state()}

    def write_state(self, state: Tree) -> None:
        self.optimizer.write_state(state["optimizer"])
        self.network.write_state(state["carried"])
