"""Whole training steps: the same on every device and in every run, and free of waits."""

import numpy as np
import pytest
from cases import CASES, chunks, every_case, model, schema, sentences
from network_rig import assert_close, make_stepper, random_parameters, train

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.ops import Ops
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters

OPTIMIZERS = {
    "sgd": {"type": "sgd", "momentum": 0.9, "weight_decay": 0.01},
    "adamw": {"type": "adamw", "epsilon": 1e-3},  # a tiny one would magnify the rounding of tiny gradients
}
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def outcome(stepper):
    return {"weights": stepper.optimizer.parameters.read(), **stepper.read_state()}


@every_optimizer
@every_case
def test_cuda_trains_like_the_cpu(cpu, cuda, case, optimizer):
    case = *case[:-1], "type: dropout, rate: 0.2", case[-1]
    found, expected = (
        outcome(train(random_parameters(device, case, np.float32), chunks(), 0.05, optimizer=optimizer))
        for device in (cuda, cpu)
    )
    assert expected["optimizer"]["status"]["updates"] == len(chunks())
    assert_close(found, expected, 2e-5)


@every_case
def test_saved_state_continues_with_the_same_bits(cpu, case):
    data = chunks()
    whole = train(random_parameters(cpu, case, np.float32), data, 0.05)
    stopped = train(random_parameters(cpu, case, np.float32), data[:2], 0.05)
    resumed = make_stepper(stopped.optimizer.parameters)
    resumed.write_state(stopped.read_state())
    for number, chunk in enumerate(data[2:], 2):
        resumed.step(chunk, number, 0.05)
    assert_close(outcome(resumed), outcome(whole), 0)


@pytest.mark.parametrize("output", ["softmax", "nce, noise: 64, tie: true"])
def test_threads_give_the_same_bits_twice_and_agree_with_one_thread(output):
    """Wide enough for every kernel and product to be cut into parts."""
    layers = model(
        "type: embedding, size: 64, context: 2",
        "type: layernorm",
        "name: f, type: fsmn, size: 64, order: 5, activation: gelu",
        "name: m, type: memory, order: 3, filter: scalar",
        "name: p, type: multiply, from: [f, m]",
        "type: add, from: [f, p]",
        "type: fofe",
        "type: dropout",
        f"type: {output}",
    )
    data = chunks(sequences=sentences([37, 5, 22] * 16, 300), frames=16, lanes=16)

    def run(threads):
        parameters = Parameters(Ops(CpuDevice(threads)), Graph(layers, schema(300)))
        parameters.initialize(0)
        return outcome(
            train(parameters, data, 0.1, optimizer=OPTIMIZERS["sgd"], batch_size=16, chunk_size=16)
        )

    first = run(2)
    assert_close(run(2), first, 0)
    assert_close(run(1), first, 1e-4)


@every_case
def test_a_step_neither_allocates_nor_reads(device, case, monkeypatch):
    parameters = random_parameters(device, case, np.float32)
    stepper = make_stepper(parameters)
    with monkeypatch.context() as patch:
        for method in ("allocate", "read", "compile"):
            patch.setattr(device, method, lambda *_, name=method: pytest.fail(f"a step called {name}"))
        for number, chunk in enumerate(chunks()[:3]):
            stepper.step(chunk, number, 0.05)
    assert stepper.read_state()["optimizer"]["status"]["updates"] == 3


def test_the_seed_changes_the_steps(cpu):
    first, second = (
        outcome(train(random_parameters(cpu, CASES["dropout"], np.float32), chunks(), 0.05, seed=seed))
        for seed in (0, 1)
    )
    assert not np.allclose(first["weights"]["e.table"], second["weights"]["e.table"])
