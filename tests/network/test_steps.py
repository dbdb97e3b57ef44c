"""Whole training steps: the same on every device and in every run, and free of waits."""

import numpy as np
import pytest
from case_data import chunks, schema, sentences
from cases import CASES, chunks_of, every_case, is_whole, model
from cuda_twin import TwinDriver
from network_rig import assert_close, make_stepper, outcome, random_parameters, train

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.cuda import CudaDevice
from nnlm.backend.ops import Ops
from nnlm.config.run import TrainingSettings
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.training.step import TrainingStep

OPTIMIZERS = {
    "sgd": {"type": "sgd", "momentum": 0.9, "weight_decay": 0.01},
    "adamw": {"type": "adamw", "epsilon": 1e-3},  # a tiny one would magnify the rounding of tiny gradients
}


@every_case
def test_cuda_trains_like_the_cpu_and_neither_allocates_nor_reads(cpu, cuda, case, monkeypatch):
    data, outcomes = chunks_of(case, (11, 2, 1, 7, 9)), []
    forbidden = ["allocate", "read"]
    if not is_whole(case):  # there, each new length is recorded
        forbidden.append("compile")
    for device in cuda, cpu:
        stepper = make_stepper(random_parameters(device, case, np.float32), optimizer=OPTIMIZERS["adamw"])
        with monkeypatch.context() as patch:
            for method in forbidden:
                patch.setattr(device, method, lambda *_, name=method: pytest.fail(f"a step called {name}"))
            for number, chunk in enumerate(data):
                stepper.step(chunk, number, 0.05)
        outcomes.append(outcome(stepper))
    assert outcomes[1]["optimizer"]["status"]["updates"] == len(data)
    assert_close(*outcomes, 2e-5)


@every_case
def test_steps_are_the_same_without_fusion(cpu, case, monkeypatch):
    outcomes = []
    for switch in "10":
        monkeypatch.setenv("NNLM_FUSION", switch)
        outcomes.append(outcome(train(random_parameters(cpu, case), chunks_of(case), 0.05, optimizer="sgd")))
    assert_close(*outcomes)


def test_steps_that_the_cpu_shares_among_threads_allocate_only_when_first_recorded(monkeypatch):
    """Each thread sums a gradient into a copy of its own, which is allocated when the step is recorded."""
    sizes, allocate = [], CpuDevice.allocate
    monkeypatch.setattr(CpuDevice, "allocate", lambda self, size: sizes.append(size) or allocate(self, size))
    layers = model("type: embedding, size: 64", "type: memory, order: 3", "type: softmax")

    def allocations(stepper, length):
        before = len(sizes)
        (chunk,) = chunks(sentences([length] * 8, 64), frames=None, lanes=8)
        stepper.step(chunk, 0, 0.05)
        return len(sizes) - before

    parameters = Parameters(Ops(CpuDevice(4)), Graph(layers, schema(64)))
    parameters.initialize(0)
    stepper = TrainingStep(parameters, TrainingSettings(batch_size=8, chunk_size=None), frames=128)
    assert allocations(stepper, 127) == 0  # the greatest length is recorded when the step is built
    shorter = 23, 11, 7, 5
    assert sum(allocations(stepper, length) for length in shorter) > 0  # cut into other numbers of parts
    assert not any(allocations(stepper, length) for length in (127, *shorter))


@every_case
def test_saved_state_continues_with_the_same_bits(cpu, case):
    data, parameters = chunks_of(case), random_parameters(cpu, case, np.float32)
    first, resumed = train(parameters, data[:2], 0.05), make_stepper(parameters)
    weights, outcomes = parameters.read(), []
    resumed.write_state(first.read_state())
    for stepper in first, resumed:
        parameters.write(weights)
        for number, chunk in enumerate(data[2:], 2):
            stepper.step(chunk, number, 0.05)
        outcomes.append(outcome(stepper))
    assert_close(*outcomes, 0)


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
        "type: lstm, size: 128, projection: 64",
        "type: gru, size: 128",
        "type: rnn, size: 64",
        "type: dropout",
        f"type: {output}",
    )
    data = chunks(sentences([37, 5, 22] * 16, 300), frames=16, lanes=16)

    def run(threads):
        parameters = Parameters(Ops(CpuDevice(threads)), Graph(layers, schema(300)))
        parameters.initialize(0)
        return outcome(
            train(parameters, data, 0.1, optimizer=OPTIMIZERS["sgd"], batch_size=16, chunk_size=16)
        )

    first = run(2)
    assert_close(run(2), first, 0)
    assert_close(run(1), first, 1e-4)


def test_the_seed_changes_the_steps(cpu):
    first, second = (
        outcome(train(random_parameters(cpu, CASES["dropout"], np.float32), chunks(), 0.05, seed=seed))
        for seed in (0, 1)
    )
    assert not np.allclose(first["weights"]["e.table"], second["weights"]["e.table"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", [CASES[name] for name in ("blocks", "nce-tied")])
def test_a_step_is_one_graph_that_gives_the_eager_result_on_new_data(case, precision):
    """The twin runs a graph's branches as far out of order as their waits allow."""
    data, outcomes = chunks(), []
    for graphs in (True, False):
        device = CudaDevice(TwinDriver(), graphs)
        stepper = make_stepper(random_parameters(device, case, np.float32), precision=precision)
        for number, chunk in enumerate(data):
            stepper.step(chunk, number, 0.05 / (1 + number))
        assert device.driver.graph_launches == graphs * (len(data) - 1)
        outcomes.append(outcome(stepper))
    assert_close(*outcomes, 0)


@pytest.mark.slow
def test_lower_precision_rounds_training_products_only(cuda):
    """Wide enough for cuBLAS to use the tensor cores, which it may leave out for small products."""
    layers = model("type: embedding, size: 256", "type: linear, size: 256, activation: tanh", "type: softmax")
    data = chunks(sentences([16] * 16, 256), frames=16, lanes=16)[:1]

    def change(precision):
        parameters = Parameters(Ops(cuda), Graph(layers, schema(256)))
        parameters.initialize(0)
        before = parameters.ops.read(parameters.flat)
        train(parameters, data, 10, optimizer="sgd", precision=precision, batch_size=16, chunk_size=16)
        assert parameters.ops.precision == "float32" and parameters.flat.dtype == np.float32
        return parameters.ops.read(parameters.flat) - before

    exact = change("float32")
    again, tf32, bfloat16 = (
        np.linalg.norm(change(name) - exact) / np.linalg.norm(exact)
        for name in ("float32", "tf32", "bfloat16")
    )
    assert again < 1e-5 < tf32 < bfloat16 / 3 < 3e-3  # their units of rounding are 2^-24, 2^-11 and 2^-8
