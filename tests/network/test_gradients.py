"""Every case's losses and gradients, in float64."""

import numpy as np
from cases import chunks, every_case, model
from network_rig import Rig, assert_close, random_parameters, unpack
from oracle import Oracle

from nnlm.layers.buffers import Span


@every_case
def test_gradients_match_finite_differences(cpu, case):
    """Along a random direction in each parameter, with the carried history and the random draws fixed."""
    parameters = random_parameters(cpu, case)
    rig, weights, rng = Rig(parameters), parameters.read(), np.random.default_rng(2)

    def loss(name, change):
        parameters.write(weights | {name: weights[name] + change})
        return sum(losses.sum() for losses in rig.losses().values())

    for step, chunk in enumerate(chunks()):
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


@every_case
def test_losses_and_gradients_match_pytorch(cpu, case):
    parameters, data = random_parameters(cpu, case), chunks()
    rig, oracle = Rig(parameters, len(data)), Oracle(model(*case), parameters.graph, parameters.read())
    found = []
    for step, chunk in enumerate(data):
        losses = rig.run(chunk, step)
        assert not any(rows[~chunk.mask.ravel()].any() for rows in losses.values())
        found.append({f"{name} loss": rows for name, rows in losses.items()} | rig.draws())
    for sequence in unpack(data, found):
        for name in parameters.graph.outputs:
            expected = oracle.run(sequence, name, training=True)["loss"]
            assert_close(sequence[f"{name} loss"], expected.detach().numpy())
            expected.sum().backward()
    assert_close(rig.gradients.take(), {name: values.grad.numpy() for name, values in oracle.weights.items()})


@every_case
def test_dirty_buffers_change_nothing(device, case):
    parameters = random_parameters(device, case)
    clean, dirty, ops = Rig(parameters), Rig(parameters), parameters.ops
    # History from before the first reset is stale too.
    dirty.network.write_state({name: rows + 99 for name, rows in dirty.network.read_state().items()})
    for step, chunk in enumerate(chunks()):
        for value in dirty.network.space.values.values():
            for array in filter(None, (value[Span(0, len(chunk.position))], value.errors)):
                ops.write(array, np.full(array.shape, np.nan))
        assert_close(dirty.run(chunk, step), clean.run(chunk, step))
        assert_close(dirty.gradients.take(), clean.gradients.take())


@every_case
def test_a_second_pass_gives_the_same_and_adds_its_gradient(device, case):
    rig, (first, second, *_) = Rig(random_parameters(device, case)), chunks()
    rig.run(first, 0)
    rig.gradients.take()
    rig.load(second, 1)
    losses = rig.losses()
    rig.backward()
    once = rig.gradients.take()
    for _ in range(2):
        assert_close(rig.losses(), losses)
        rig.backward()
    assert all(gradient.any() for gradient in once.values())
    assert_close(rig.gradients.take(), {name: 2 * gradient for name, gradient in once.items()})
