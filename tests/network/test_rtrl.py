"""Real-time recurrent learning, against BPTT through whole sequences."""

import re

import numpy as np
import pytest
from case_data import chunks, recordings, sentences
from cases import CASES, CAUSAL_CASES, data_of, for_cases, model, schema_of
from network_rig import Rig, assert_close, make_stepper, random_parameters, train

from nnlm.backend.cpu.team import SCRATCH_BYTES
from nnlm.errors import InputError
from nnlm.network.nodes import flatten

LENGTHS = (11, 2, 1, 7, 3)
DETERMINISTIC = {
    name: case
    for name, case in CAUSAL_CASES.items()
    if not {"dropout", "nce", "specaugment"}
    & {placed.layer.type for placed in flatten(model(*case), schema_of(case))}
}


def check_against_bptt(device, case, mode="unordered"):
    parameters, data = random_parameters(device, case, dense=True), data_of(case, LENGTHS)
    if "next" in data[0]:
        data[0]["next"] = np.where(np.arange(LENGTHS[0]) % 3, data[0]["next"], -1)
    stepper, rig = make_stepper(parameters, gradient="rtrl", batch_size=2), Rig(parameters, 1, 14, 2)
    [whole] = chunks(data, mode, frames=14, lanes=2)
    loss = sum(rig.run(whole, 0).values()).sum()
    for chunk in chunks(data, mode, lanes=2):
        stepper.accumulate(chunk, 0)
    assert_close(stepper.optimizer.gradients.take(), rig.gradients.take(), 1e-8)
    assert_close(stepper.read_state()["optimizer"]["status"]["loss"], loss)


@pytest.mark.slow
@for_cases(DETERMINISTIC)
def test_the_gradient_is_that_of_untruncated_bptt(cpu, case):
    check_against_bptt(cpu, case)


@for_cases({name: CASES[name] for name in ("embedding-context", "lstm", "narx-with-gaps", "random-14")})
def test_the_gradient_on_cuda_and_streamed(cuda, case):
    check_against_bptt(cuda, case, "streamed")


@for_cases({name: CASES[name] for name in ("lstm-words", "nce-tied")})
def test_online_learning_changes_the_weights_at_every_frame(cpu, case):
    parameters = random_parameters(cpu, case, dense=True)
    stepper = make_stepper(parameters, gradient="rtrl", batch_size=1, chunk_size=1, optimizer="sgd")
    for number, chunk in enumerate(chunks(sentences((4, 3)), frames=1, lanes=1)):
        before = parameters.read()
        stepper.step(chunk, number, 0.1)
        assert all((parameters.read()[name] != before[name]).any() for name in ("e.table", "output.bias"))
    assert stepper.read_state()["optimizer"]["status"]["updates"] == 7


def test_updates_are_those_of_bptt_where_chunks_hold_whole_sequences(cpu):
    data = chunks(recordings([4] * 8))
    found, expected = (
        train(random_parameters(cpu, CASES["gru"]), data, 0.05, gradient=gradient).optimizer.parameters.read()
        for gradient in ("rtrl", "bptt")
    )
    assert_close(found, expected)


@for_cases({name: CASES[name] for name in ("lstm-words", "time-delay", "loop-without-weights")})
def test_saved_state_continues_with_the_same_bits(cpu, case):
    parameters, data = random_parameters(cpu, case, dense=True), chunks(data_of(case, LENGTHS), lanes=2)
    first = train(parameters, data[:1], 0.05, gradient="rtrl", batch_size=2)
    resumed, weights, outcomes = (
        make_stepper(parameters, gradient="rtrl", batch_size=2),
        parameters.read(),
        [],
    )
    resumed.write_state(first.read_state())
    for stepper in first, resumed:
        parameters.write(weights)
        stepper.step(data[1], 1, 0.05)
        outcomes.append(stepper.read_state() | {"weights": parameters.read()})
    assert_close(*outcomes, 0)


def test_a_model_too_large_is_refused_before_anything_large_is_allocated(device, monkeypatch):
    parameters = random_parameters(device, ("type: lstm, size: 100", "type: mse"), np.float32)
    allocate, sizes = device.allocate, []
    monkeypatch.setattr(device, "allocate", lambda size: sizes.append(size) or allocate(size))
    with pytest.raises(InputError, match="100,000 lanes x 400 state values x 41,802 weights") as refusal:
        make_stepper(parameters, gradient="rtrl", batch_size=100_000)
    needed = float(re.search(r"needs ([\d,.]+) GB", str(refusal.value))[1].replace(",", ""))
    assert 1 <= needed * 1e9 / (100_000 * 400 * 41_802 * 4) < 2.5
    scratch = 2 * SCRATCH_BYTES  # of the CPU's threads, unless an earlier program still holds it
    assert sum(sizes) < 10 * parameters.flat.nbytes + scratch


@for_cases({name: CASES[name] for name in ("lookahead", "bidirectional", "ctc-and-labels")})
def test_a_model_that_needs_whole_sequences_is_refused(cpu, case):
    parameters = random_parameters(cpu, case)
    with pytest.raises(InputError, match="needs a causal model"):
        make_stepper(parameters, gradient="rtrl")
