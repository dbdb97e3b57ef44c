"""A model on a device with random weights, and its passes as functions of a chunk."""

import numpy as np
from cases import FRAMES, LANES, WORDS, model, schema

from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.layers.buffers import Purpose
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.training.stepper import Stepper


def random_parameters(device, case, real=np.float64, words=WORDS):
    """Not the initial values, whose zero biases and unit gains would hide mistakes."""
    parameters = Parameters(Ops(device, real), Graph(model(*case), schema(words)))
    rng = np.random.default_rng(1)
    parameters.write({name: rng.normal(0, 0.6, s.shape) for name, s in parameters.graph.parameters.items()})
    return parameters


def make_stepper(parameters, **settings):
    return Stepper(parameters, TrainingSettings(**{"batch_size": LANES, "chunk_size": FRAMES} | settings))


def train(parameters, chunks, rate, **settings):
    stepper = make_stepper(parameters, **settings)
    for number, chunk in enumerate(chunks):
        stepper.step(chunk, number, rate)
    return stepper


def assert_close(found, expected, tolerance=1e-9):
    """Compares arrays, or trees of them. With a tolerance of 0, they must be equal."""

    def compare(a, b, path):
        if isinstance(b, dict):
            assert a.keys() == b.keys(), path
            for key in b:
                compare(a[key], b[key], f"{path}/{key}")
        else:
            np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=path)

    compare(found, expected, "")


class Rig:
    """Training passes without updates. Gradients add up over `chunks` of them, until they are taken."""

    def __init__(self, parameters, chunks=1, frames=FRAMES, lanes=LANES):
        self.ops = ops = parameters.ops
        self.gradients = Gradients(parameters, frames * lanes, chunks)
        self.network = network = Network(parameters, frames, lanes, Purpose.TRAIN, self.gradients)
        self.forward, self.backward, self.carry = map(
            ops.record, (network.forward, network.backward, network.carry)
        )

    def load(self, chunk, step, seed=0):
        self.network.load(chunk)
        self.ops.write(self.network.space.random, (seed, step))

    def losses(self):
        """Run forward. Each output's loss at each row."""
        self.forward()
        network = self.network
        return {
            name: self.ops.read(output.losses(network.wirings[name], network.span))
            for name, output in network.graph.outputs.items()
        }

    def run(self, chunk, step):
        self.load(chunk, step)
        losses = self.losses()
        self.backward()
        self.carry()
        return losses

    def draws(self):
        """What each random layer drew in the last pass, with a row a frame."""
        ops, space, drawn = self.ops, self.network.space, {}
        rows = space.frames * space.lanes
        for name, node in self.network.graph.nodes.items():
            io = self.network.wirings[name]
            if node.layer.type == "nce":
                drawn[name] = np.tile(ops.read(node.layer.noise_words(io)), (rows, 1))
            elif node.layer.type == "dropout":
                ones, kept = ops.array(np.ones((rows, node.width))), ops.zeros(rows, node.width)
                ops.dropout(ones, kept, False, node.layer.rate, space.random, io.salt, 0)
                drawn[name] = ops.read(kept) != 0
        return drawn


def unpack(chunks, found):
    """The real frames as plain sequences, each from a reset to the next.

    `found` holds, for each chunk, more streams with a row a frame. `chunk` tells which a frame came from.
    """
    frames, lanes = chunks[0].position.shape
    extended = [
        chunk.streams
        | {"chunk": np.full((frames, lanes), number), "position": chunk.position, "sequence": chunk.sequence}
        | {name: rows.reshape(frames, lanes, *rows.shape[1:]) for name, rows in more.items()}
        for number, (chunk, more) in enumerate(zip(chunks, found, strict=True))
    ]
    by_lane = {name: np.concatenate([each[name] for each in extended]).swapaxes(0, 1) for name in extended[0]}
    real = by_lane["position"] >= 0
    starts = np.flatnonzero(by_lane["position"][real] == 0)
    pieces = {name: np.split(values[real], starts[1:]) for name, values in by_lane.items()}
    return [{name: parts[index] for name, parts in pieces.items()} for index in range(len(starts))]
