"""Signals in 16 bits, and histories that slide."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from case_data import chunks, schema, sentences
from cases import CASES, chunks_of, every_case, for_cases, is_whole, model
from cuda_twin import TwinDriver
from network_rig import assert_close, make_stepper, outcome, random_parameters, train

from nnlm.backend.cuda import CudaDevice
from nnlm.backend.device import BFLOAT16, COLLECTIVES, unrolled
from nnlm.backend.ops import Ops
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters

causal_cases = for_cases({name: case for name, case in CASES.items() if not is_whole(case)})
WIDE = (
    "name: e, type: embedding, size: 64",
    "name: b, type: bigram, size: 64, buckets: 97, from: tokens",
    "name: both, type: add, from: [e, b]",
    "name: z, type: rmsnorm",
    "name: f, type: fsmn, size: 64, order: 9, activation: gelu",
    "name: d, type: dropout",
    "name: l, type: lstm, size: 64",
    "name: thin, type: linear, size: 30",
    "name: odd, type: linear, size: 33",
    "name: last, type: linear, size: 64, activation: tanh",
    "name: out, type: nce, noise: 32, tie: e",
)
WIDE_DATA = chunks(sentences([37, 5, 62] * 16, 300), "streamed", frames=16, lanes=8)
WIDE_STEPS = {"batch_size": 8, "chunk_size": 16, "optimizer": "sgd"}


@pytest.fixture
def always_sliding(monkeypatch):
    monkeypatch.setattr("nnlm.layers.buffers.LEAST_TO_SLIDE", 1)


@pytest.fixture
def narrow_device(device):
    if not device.has("bfloat16"):
        pytest.skip("this device cannot multiply in bfloat16")
    return device


def wide_parameters(device):
    parameters = Parameters(Ops(device), Graph(model(*WIDE), schema(300)))
    parameters.initialize(0)
    return parameters


def narrow_names(stepper):
    return {name for name, value in stepper.network.space.values.items() if value.data.dtype == BFLOAT16}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@causal_cases
def test_a_sliding_history_gives_the_bits_of_a_copied_one(cpu, case, monkeypatch):
    """The room is used up once, and at the end the lanes stop at different frames."""
    data = chunks_of(case, (25, 2, 23, 7, 21, 1))
    copied = outcome(train(random_parameters(cpu, case), data, 0.01, optimizer="sgd"))
    monkeypatch.setattr("nnlm.layers.buffers.LEAST_TO_SLIDE", 1)
    assert_close(outcome(train(random_parameters(cpu, case), data, 0.01, optimizer="sgd")), copied, 0)


def test_a_sliding_history_is_copied_once_in_four_steps(device, always_sliding, monkeypatch):
    stepper = make_stepper(wide_parameters(device), **WIDE_STEPS)
    slider, z, places = stepper.engine.slider, stepper.network.space.values["z"], []
    carried = [
        call.arguments[0] for call in unrolled(stepper.engine.calls(WIDE_DATA[0])) if call.kernel == "carry"
    ]
    assert z.slides and carried and z.data not in carried  # the LSTM's one frame is not worth sliding
    for method in "allocate", "compile":
        monkeypatch.setattr(device, method, lambda *_, name=method: pytest.fail(f"a step called {name}"))
    for number, chunk in enumerate(WIDE_DATA[:9]):
        stepper.step(chunk, number, 0.05)
        places.append(stepper.network.space.slid)
    assert places == [16, 32, 48, 0, 16, 32, 48, 0, 16]
    assert slider.bytes_moved() == 2 * 9 * 8 * 64 * 4 // 4


def test_ranks_on_gpus_replay_the_same_graph_whichever_has_holes(always_sliding):
    """NCCL needs every rank to launch the graph that all of them captured together."""

    def graphs_that_exchange(rank, holes):
        device, numbers, replayed = CudaDevice(TwinDriver()), itertools.count(), []

        def compile_to_log(calls):
            exchanges = any(call.kernel in COLLECTIVES for call in unrolled(calls))
            return partial(replayed.append, next(numbers)) if exchanges else lambda: None

        device.compile, device.ranks.size, device.ranks.rank = compile_to_log, 2, rank
        stepper = make_stepper(wide_parameters(device), **WIDE_STEPS | {"batch_size": 16})
        for number, chunk in enumerate(WIDE_DATA[:4]):
            stepper.step(replace(chunk, advance=chunk.advance - holes * (number == 1)), number, 0.05)
        return replayed

    first, second = graphs_that_exchange(0, holes=0), graphs_that_exchange(1, holes=3)
    assert len(first) == 4 and first == second


def test_whole_sequences_carry_nothing(cpu):
    stepper = make_stepper(random_parameters(cpu, next(filter(is_whole, CASES.values()))))
    assert stepper.read_state()["carried"] == {}


def test_what_needs_float32_stays_so(narrow_device):
    stepper = make_stepper(wide_parameters(narrow_device), **WIDE_STEPS, precision="bfloat16")
    narrow, values = narrow_names(stepper), stepper.network.space.values
    assert narrow >= {"e", "b", "both", "z", "f.memory", "d", "last", "out:scores"}
    assert values.keys() - narrow >= {
        "b:codes",
        "b:pairs",
        "z:moments",
        "l:cell",
        "thin",
        "odd",
        "out:losses",
    }
    assert values["z"].errors.dtype == BFLOAT16 and values["l:cell"].errors.dtype == np.float32
    assert not narrow_names(make_stepper(wide_parameters(narrow_device), **WIDE_STEPS, precision="tf32"))


def test_a_sum_over_time_keeps_its_small_terms(narrow_device):
    """In bfloat16, 256 + 1 is 256."""
    layers = "name: e, type: embedding, size: 32", "name: sum, type: add, from: [e, sum@-1]", "type: softmax"
    parameters = Parameters(Ops(narrow_device), Graph(model(*layers), schema()))
    parameters.write({name: np.ones(spec.shape) for name, spec in parameters.graph.parameters.items()})
    data = chunks(sentences([320]), frames=80, lanes=1)
    stepper = train(parameters, data, 0, batch_size=1, chunk_size=80, precision="bfloat16")
    assert "e" in narrow_names(stepper) and (stepper.read_state()["carried"]["sum"] == 320).all()


def test_a_regression_is_not_limited_to_8_bits(narrow_device):
    """Rounding its hidden layer made the closed-loop forecast of a slow plant ten times worse."""
    case = "type: linear, size: 64, activation: tanh", "type: mse"
    exact, found = (
        train(random_parameters(narrow_device, case, np.float32), chunks_of(case), 0.01, precision=precision)
        for precision in ("float32", "bfloat16")
    )
    assert not narrow_names(found)
    if narrow_device.uses_host_memory:  # a GPU takes such thin products in TF32
        assert_close(outcome(found), outcome(exact), 0)


def test_narrow_steps_are_near_those_in_float32(narrow_device, always_sliding):
    """Each parameter alone, since the largest would hide the others. A bigram's rows must be the same."""

    def changes(precision):
        parameters = wide_parameters(narrow_device)
        before = parameters.read()
        train(parameters, WIDE_DATA[:6], 0.5, **WIDE_STEPS, precision=precision)
        return {name: after - before[name] for name, after in parameters.read().items()}

    exact, narrow = changes("float32"), changes("bfloat16")
    for name in exact:
        assert 1e-5 < distance(narrow[name], exact[name]) < 0.03, name


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_narrow_run_resumes_to_the_bit_from_any_place(cpu, always_sliding, stop):
    if not cpu.has("bfloat16"):
        pytest.skip("this processor cannot multiply in bfloat16")
    settings, parameters = WIDE_STEPS | {"precision": "bfloat16"}, wide_parameters(cpu)
    first, resumed = (
        train(parameters, WIDE_DATA[:stop], 0.5, **settings),
        make_stepper(parameters, **settings),
    )
    weights, outcomes = parameters.read(), []
    resumed.write_state(first.read_state())
    for stepper in first, resumed:
        parameters.write(weights)
        for number, chunk in enumerate(WIDE_DATA[stop:], stop):
            stepper.step(chunk, number, 0.5)
        outcomes.append(outcome(stepper))
    assert_close(*outcomes, 0)


@every_case
def test_every_layer_trains_on_narrow_signals(cuda, case, monkeypatch):
    """On the GPU's kernels, which need no compiling for each mix of types."""
    if not cuda.has("bfloat16"):
        pytest.skip("this device cannot multiply in bfloat16")
    monkeypatch.setattr("nnlm.network.storage.LEAST_NARROW_WIDTH", 3)

    def change(precision):
        parameters = random_parameters(cuda, case, np.float32)
        before = parameters.ops.read(parameters.flat)
        train(parameters, chunks_of(case)[:2], 0.01, optimizer="sgd", precision=precision)
        return parameters.ops.read(parameters.flat) - before

    assert distance(change("bfloat16"), change("float32")) < 0.1
