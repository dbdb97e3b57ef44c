"""Fused cells: the same as PyTorch's and as one wired from basic layers."""

from collections import Counter

import numpy as np
import pytest
import torch
from case_data import LANES, chunks, recordings
from cases import CASES
from network_rig import Rig, assert_close, random_parameters
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from nnlm.backend.device import unrolled

TORCH_NAMES = {
    "c.weight": "weight_ih_l0",
    "c.recurrent": "weight_hh_l0",
    "c.projection": "weight_hr_l0",
    "c.bias": "bias_ih_l0",
    "c.recurrent_bias": "bias_hh_l0",
}
CELLS = {
    "rnn, size: 4": (torch.nn.RNN, {}),
    "rnn, size: 4, activation: relu": (torch.nn.RNN, {"nonlinearity": "relu"}),
    "gru, size: 4": (torch.nn.GRU, {}),
    "lstm, size: 4": (torch.nn.LSTM, {}),
    "lstm, size: 4, projection: 2, bias: false": (torch.nn.LSTM, {"proj_size": 2, "bias": False}),
}
GATES = {"i": "sigmoid", "f": "sigmoid", "g": "tanh", "o": "sigmoid"}
WIRED_LSTM = (
    *(
        f"name: {name}, type: linear, size: 3, activation: {f}, from: [input, h@-1]"
        for name, f in GATES.items()
    ),
    "name: kept, type: multiply, from: [f, cell@-1]",
    "name: new, type: multiply, from: [i, g]",
    "name: cell, type: add, from: [kept, new]",
    "name: squashed, type: linear, size: 3, activation: tanh, bias: false",
    "name: h, type: multiply, from: [o, squashed]",
    "type: mse",
)


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_equals_pytorchs(device, cell):
    parameters = random_parameters(device, (f"name: c, type: {cell}", "type: mse, target: levels"))
    weights, (kind, options) = parameters.read(), CELLS[cell]
    names = {ours: theirs for ours, theirs in TORCH_NAMES.items() if ours in weights}
    module = kind(3, 4, dtype=torch.float64, **options)
    zeros = {name: 0 * values for name, values in module.state_dict().items()}
    module.load_state_dict(zeros | {theirs: torch.tensor(weights[ours].T) for ours, theirs in names.items()})

    rig, [chunk] = Rig(parameters, frames=7, input_errors=True), chunks(recordings([7] * LANES), frames=7)
    del chunk.streams["train"]
    rig.run(chunk, 0)
    x = torch.tensor(chunk.streams["features"], requires_grad=True)
    hidden, _ = module(x)
    y = hidden @ torch.tensor(weights["output.weight"]) + torch.tensor(weights["output.bias"])
    (y - torch.tensor(chunk.streams["levels"])).square().sum().backward()

    space, gradients = rig.network.space, rig.gradients.take()
    assert_close(rig.ops.read(space.values["c"][rig.network.span]), hidden.detach().flatten(0, 1).numpy())
    assert_close(rig.ops.read(space.streams["features"].errors), x.grad.flatten(0, 1).numpy())
    for ours, theirs in names.items():
        assert_close({ours: gradients[ours].T}, {ours: module.get_parameter(theirs).grad.numpy()})


@pytest.mark.parametrize("cell", CELLS)
def test_a_bidirectional_cell_equals_pytorchs_on_packed_sequences(device, cell):
    case = f"name: c, type: {cell}, bidirectional: true", "type: mse, target: levels"
    parameters, (kind, options) = random_parameters(device, case), CELLS[cell]
    weights, module = parameters.read(), kind(3, 4, dtype=torch.float64, bidirectional=True, **options)
    names = {
        name: theirs + suffix
        for ours, theirs in TORCH_NAMES.items()
        for direction, suffix in {"forward": "", "backward": "_reverse"}.items()
        if (name := ours.replace(".", f".{direction}.")) in weights
    }
    zeros = {name: 0 * values for name, values in module.state_dict().items()}
    module.load_state_dict(zeros | {theirs: torch.tensor(weights[ours].T) for ours, theirs in names.items()})

    rig, [chunk] = Rig(parameters), chunks(recordings([1, 7, 4]), frames=None)
    del chunk.streams["train"]
    rig.run(chunk, 0)
    x = pack_padded_sequence(torch.tensor(chunk.streams["features"]), chunk.advance, enforce_sorted=False)
    hidden = pad_packed_sequence(module(x)[0])[0][chunk.mask]
    y = hidden @ torch.tensor(weights["output.weight"]) + torch.tensor(weights["output.bias"])
    (y - torch.tensor(chunk.streams["levels"][chunk.mask])).square().sum().backward()

    found, gradients = (
        rig.ops.read(rig.network.space.values["c.both"][rig.network.span]),
        rig.gradients.take(),
    )
    assert_close(found[chunk.mask.ravel()], hidden.detach().numpy())
    for ours, theirs in names.items():
        assert_close({ours: gradients[ours].T}, {ours: module.get_parameter(theirs).grad.numpy()})


def as_fused(wired):
    weight, recurrent = np.vsplit(np.hstack([wired[f"{gate}.weight"] for gate in GATES]), 2)
    bias = np.concatenate([wired[f"{gate}.bias"] for gate in GATES])
    output = {name: values for name, values in wired.items() if name.startswith("output.")}
    return {"c.weight": weight, "c.recurrent": recurrent, "c.bias": bias} | output


def test_an_lstm_wired_from_basic_layers_equals_the_fused_one(device):
    wired = random_parameters(device, WIRED_LSTM)
    wired.write(wired.read() | {"squashed.weight": np.eye(3)})
    fused = random_parameters(device, ("name: c, type: lstm, size: 3", "type: mse"))
    fused.write(as_fused(wired.read()))
    wired, fused = Rig(wired), Rig(fused)
    for chunk in chunks(recordings()):
        assert_close(wired.run(chunk, 0), fused.run(chunk, 0))
        assert_close(as_fused(wired.gradients.take()), fused.gradients.take())


def products(cpu, case, monkeypatch):
    """How many of a step's matrix products read each parameter, and how many write its gradient."""
    parameters, calls = random_parameters(cpu, case), []
    monkeypatch.setattr(
        cpu,
        "compile",
        lambda recording: calls.extend(member for call in unrolled(recording) for member in call.unfused()),
    )
    rig = Rig(parameters, frames=10)
    used = Counter(array.address for call in calls if call.kernel == "gemm" for array in call.arguments[:3])
    return {name: (used[p.value.address], used[p.gradient.address]) for name, p in rig.gradients.of.items()}


@pytest.mark.parametrize("cell", CELLS)
def test_a_cells_input_product_and_weight_gradients_are_done_once_a_chunk(cpu, cell, monkeypatch):
    found = products(cpu, ("type: linear, size: 3", f"name: c, type: {cell}", "type: mse"), monkeypatch)
    assert found["c.weight"] == (2, 1)
    assert found["c.recurrent"] == (10 + 9, 1)  # no error is passed back to the carried frame
    assert found.get("c.projection", (20, 1)) == (20, 1)


def test_only_a_loop_runs_frame_by_frame(cpu, monkeypatch):
    case = *CASES["softmax-tied"][:2], "name: h, type: linear, size: 3, from: [a, h@-1]", "type: softmax"
    found = products(cpu, case, monkeypatch)
    assert [found[f"{name}.weight"] for name in ("a", "h", "output")] == [(2, 1), (20, 1), (2, 1)]
