"""A model on a device with random weights, and its passes as functions of a chunk."""

import numpy as np
from case_data import FRAMES, LANES, LENGTHS, schema
from cases import model, schema_of
from oracle import Oracle

from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.layers.buffers import Span
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.training.step import TrainingStep


def random_parameters(device, case, real=np.float64, words=None, dense=False):
    """Not the initial values, whose zero biases and unit gains would hide mistakes."""
    graph = Graph(model(*case), schema(words) if words else schema_of(case), dense=dense)
    parameters = Parameters(Ops(device, real), graph)
    rng = np.random.default_rng(1)
    parameters.write({name: rng.normal(0, 0.6, s.shape) for name, s in graph.parameters.items()})
    return parameters


def chunk_size(graph):
    return max(LENGTHS) if graph.trains_on_whole_sequences else FRAMES


def make_stepper(parameters, **settings):
    shape = {"batch_size": LANES, "chunk_size": chunk_size(parameters.graph)}
    return TrainingStep(parameters, TrainingSettings(**shape | settings))


def train(parameters, chunks, rate, **settings):
    stepper = make_stepper(parameters, **settings)
    for number, chunk in enumerate(chunks):
        stepper.step(chunk, number, rate)
    return stepper


def outcome(stepper):
    return {"weights": stepper.optimizer.parameters.read(), **stepper.read_state()}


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

    def __init__(self, parameters, chunks=1, frames=None, lanes=LANES, **options):
        self.ops, frames = parameters.ops, frames or chunk_size(parameters.graph)
        self.gradients = Gradients(parameters, frames * lanes, chunks)
        self.network = network = Network(parameters, frames, lanes, self.gradients, **options)
        self.forward, self.backward, self.carry = map(
            network.program, (network.forward, network.backward, network.carry)
        )

    def load(self, chunk, step, seed=0):
        self.network.load(chunk)
        self.ops.write(self.network.space.random, (seed, step))

    def losses(self):
        """Run forward. Each output's loss at each row."""
        self.forward()
        network = self.network
        found = {name: network.ios[name].signal("losses")[network.span] for name in network.graph.outputs}
        return {name: self.ops.read(rows).reshape(len(rows), -1).sum(1) for name, rows in found.items()}

    def run(self, chunk, step, seed=0):
        self.load(chunk, step, seed)
        losses = self.losses()
        self.backward()
        self.carry()
        return losses

    def draws(self):
        """What each random layer drew in the last pass, with a row a frame."""
        ops, space, drawn = self.ops, self.network.space, {}
        rows = self.network.span.stop * space.lanes
        for name, node in self.network.graph.nodes.items():
            io = self.network.ios[name]
            if node.layer.type == "nce":
                drawn[name] = np.tile(ops.read(node.layer.noise_words(io)), (rows, 1))
            elif node.layer.type == "dropout":
                ones, kept = ops.array(np.ones((rows, node.width))), ops.zeros(rows, node.width)
                ops.dropout(ones, kept, False, node.layer.rate, space.random, io.salt, 0)
                drawn[name] = ops.read(kept) != 0
            elif node.layer.type == "specaugment":
                kept = ops.array(np.ones((rows, node.width)))
                for frame in range(self.network.span.stop):  # the masks must not depend on how a chunk is cut
                    rows_of_frame = kept[frame * space.lanes : (frame + 1) * space.lanes]
                    node.layer._mask(io, Span(frame, frame + 1), rows_of_frame)
                drawn[name] = ops.read(kept) != 0
        return drawn


def check_finite_differences(parameters, data):
    """Along a random direction in each parameter, with the carried history and the random draws fixed."""
    rig, weights, rng = Rig(parameters), parameters.read(), np.random.default_rng(2)

    def loss(name, change):
        parameters.write(weights | {name: weights[name] + change})
        return sum(losses.sum() for losses in rig.losses().values())

    for step, chunk in enumerate(data):
        rig.load(chunk, step)
        rig.forward()
        rig.backward()
        for name, gradient in rig.gradients.take().items():
            direction = rng.standard_normal(gradient.shape)
            slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
            assert_close({name: np.vdot(gradient, direction)}, {name: slope}, 1e-6)
        parameters.write(weights)
        rig.forward()
        rig.carry()


def check_against_oracle(parameters, data, error_clip=None, input_errors=False):
    """Losses, the weights' gradients and perhaps the inputs'. Returns the weights'."""
    graph, shape = parameters.graph, max(chunk.mask.shape for chunk in data)
    rig = Rig(parameters, len(data), *shape, error_clip=error_clip, input_errors=input_errors)
    inputs = [name for name in graph.needs.inputs if input_errors and not graph.schema[name].symbolic]
    oracle, network, found = Oracle(graph, parameters.read(), error_clip=error_clip), rig.network, []
    for step, chunk in enumerate(data):
        rows = {f"{name} loss": losses for name, losses in rig.run(chunk, step).items()}
        rows |= {
            f"{name} error": rig.ops.read(network.space.streams[name].error(network.span)) for name in inputs
        }
        assert not any(each[~chunk.mask.ravel()].any() for each in rows.values())
        found.append(rows | rig.draws())
    for sequence in unpack(data, found):
        expected, streams = oracle.run(sequence, training=True)
        for (name, _), losses in expected.items():
            assert_close(sequence[f"{name} loss"], losses.detach().numpy())
        if (total := sum(expected.values()).sum()).requires_grad:
            total.backward()
        for name in inputs:
            assert_close(sequence[f"{name} error"], 0 if streams[name].grad is None else streams[name].grad)
    gradients = rig.gradients.take()
    assert_close(gradients, {name: values.grad.numpy() for name, values in oracle.weights.items()})
    return gradients


def unpack(chunks, found):
    """The real frames as plain sequences, each from a reset to the next.

    `found` holds, for each chunk, more streams with a row a frame. `chunk` tells which a frame came from.
    """
    extended = [
        chunk.streams
        | {"chunk": np.full(chunk.mask.shape, number), "position": chunk.position, "sequence": chunk.sequence}
        | {name: rows.reshape(*chunk.mask.shape, *rows.shape[1:]) for name, rows in more.items()}
        for number, (chunk, more) in enumerate(zip(chunks, found, strict=True))
    ]
    by_lane = {name: np.concatenate([each[name] for each in extended]).swapaxes(0, 1) for name in extended[0]}
    real = by_lane["position"] >= 0
    starts = np.flatnonzero(by_lane["position"][real] == 0)
    pieces = {name: np.split(values[real], starts[1:]) for name, values in by_lane.items()}
    return [{name: parts[index] for name, parts in pieces.items()} for index in range(len(starts))]
