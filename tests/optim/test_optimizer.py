"""Updates against torch.optim and torch's clipping, both fed with the network's gradients."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from case_data import chunks, sentences
from cases import CASES
from network_rig import Rig, assert_close, make_stepper, random_parameters, train
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.ops import Ops
from nnlm.optim.optimizer import _orthogonalizers

RATE = 0.1
OPTIMIZERS = {
    "sgd": {"type": "sgd", "momentum": 0, "weight_decay": 0},
    "momentum": {"type": "sgd", "momentum": 0.8, "weight_decay": 0},
    "decay": {"type": "sgd", "momentum": 0, "weight_decay": 0.1},
    "momentum-decay": {"type": "sgd", "momentum": 0.8, "weight_decay": 0.1},
    "adam": {"type": "adamw", "betas": (0.8, 0.9), "epsilon": 1e-3, "weight_decay": 0},
    "adamw": {"type": "adamw", "betas": (0.8, 0.9), "epsilon": 1e-3, "weight_decay": 0.1},
    "muon": {
        "type": "muon",
        "betas": (0.8, 0.9),
        "epsilon": 1e-3,
        "weight_decay": 0.1,
        "matrix_momentum": 0.7,
    },
    "rprop": {"type": "rprop", "learning_rate": RATE, "increase": 1.3, "min_step": 0.03, "max_step": 0.15},
}
NORM = {"type": "norm", "threshold": 0.3}
VALUE = {"type": "value", "threshold": 0.02}
CLIPS = {
    "value": VALUE,
    "global": NORM,
    "tensor": NORM | {"scope": "tensor"},
    "never-reached": NORM | {"threshold": 1000},
}


def optimizers(*names):
    return pytest.mark.parametrize("optimizer", [OPTIMIZERS[name] for name in names], ids=names)


def layers(embedding="", fsmn="", block="", output="type: softmax"):
    return (
        f"name: e, type: embedding, size: 4, update: dense, {embedding}",
        f"name: f, type: fsmn, size: 4, order: 2, activation: tanh, {fsmn}",
        f"name: r, block: residual, {block}",
        output,
    )


class Muon(torch.optim.AdamW):
    """The groups marked `matrix` go by the singular values themselves, where nnlm iterates on the matrix."""

    def step(self):
        for group in self.param_groups:
            (weight,) = group["params"]
            if group["matrix"] and weight.grad is not None:
                momentum = group["matrix_momentum"]
                group["velocity"] = momentum * group.get("velocity", 0) + weight.grad
                u, s, v = torch.linalg.svd(weight.grad + momentum * group["velocity"], full_matrices=False)
                s = s / (s**4).sum() ** 0.25
                for _ in range(4):
                    s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
                direction = 0.2 * max(weight.shape) ** 0.5 * u * s @ v
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                weight.grad = None
        super().step()


def torch_optimizer(weights, optimizer, special):
    if optimizer["type"] == "rprop":
        steps = optimizer["min_step"], optimizer["max_step"]
        return torch.optim.Rprop(weights.values(), RATE, (0.5, optimizer["increase"]), steps)
    groups = []
    for name, values in weights.items():
        own = optimizer | special.get(name, {})
        decay = 0 if name.endswith((".bias", ".gain")) else own["weight_decay"]
        group = {"params": [values], "lr": RATE * own.get("scale", 1), "weight_decay": decay}
        if own["type"] == "sgd":
            groups.append(group | {"momentum": own["momentum"]})
        else:
            betas = own.get("momentum", own["betas"][0]), own["betas"][1]
            group["matrix"] = name.endswith((".weight", ".recurrent")) and not name.startswith("output")
            group["matrix_momentum"] = own.get("momentum", own.get("matrix_momentum"))
            groups.append(group | {"betas": betas, "eps": own["epsilon"]})
    return {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "muon": Muon}[optimizer["type"]](groups)


def torch_clip(tensors, clip):
    if clip["type"] == "value":
        clip_grad_value_(tensors, clip["threshold"])
    elif clip["type"] == "norm":
        for group in [[each] for each in tensors] if clip.get("scope") == "tensor" else [tensors]:
            clip_grad_norm_(group, clip["threshold"])


def torch_step(reference, tables):
    """In `tables`, rows without a gradient keep their values and moments."""
    before = [(t, t.clone(), {k: v.clone() for k, v in reference.state[t].items()}) for t in tables]
    reference.step()
    for table, values, state in before:
        idle = ~table.grad.any(dim=1)
        assert idle.any()
        table[idle] = values[idle]
        for key, moment in reference.state[table].items():
            if key != "step":
                moment[idle] = state[key][idle] if key in state else 0


def check_against_torch(device, case, optimizer, clip=None, special=None, rows=()):
    """`special` maps prefixes of parameter names to their own settings; a clip there joins all they match."""
    parameters = random_parameters(device, case)
    rig, weights = Rig(parameters), {name: torch.tensor(values) for name, values in parameters.read().items()}
    own, clipped = {}, {"": (clip or {"type": "none"}, [])}
    for name in weights:
        own[name], scope = {}, ""
        for prefix, settings in (special or {}).items():
            if name.startswith(prefix):
                own[name] |= settings
                scope = prefix if "clip" in settings else scope
        if not own[name].get("frozen"):
            clipped.setdefault(scope, (own[name].get("clip"), []))[1].append(weights[name])
    reference = torch_optimizer(weights, optimizer, own)
    for step, chunk in enumerate(chunks()):
        rig.run(chunk, step)
        for name, gradient in rig.gradients.take().items():
            weights[name].grad = (
                None if own[name].get("frozen") else torch.tensor(gradient / chunk.mask.sum())
            )
        for rule, tensors in clipped.values():
            torch_clip(tensors, rule)
        torch_step(reference, [weights[name] for name in rows])
        parameters.write({name: values.numpy() for name, values in weights.items()})

    trained = random_parameters(device, case)
    train(trained, chunks(), RATE, optimizer=optimizer, clip=clip)
    assert_close(trained.read(), parameters.read(), 1e-5 if clip or special else 1e-9)  # torch pads norms


@optimizers(*OPTIMIZERS)
def test_updates(device, optimizer):
    check_against_torch(device, layers(), optimizer)


@optimizers("muon")
def test_muon_takes_wide_and_recurrent_matrices_beside_row_updates(device, optimizer):
    case = "name: e, type: embedding, size: 3", "type: lstm, size: 4", "type: softmax"
    check_against_torch(device, case, optimizer, rows=["e.table"])


def test_muon_has_buffers_for_a_large_matrix_once_however_many_threads():
    held = []
    for threads in (1, 16):
        device = CpuDevice(threads)
        with patch.object(device, "allocate", wraps=device.allocate) as allocate:
            _orthogonalizers(Ops(device), [(16, 16), (256, 512), *[(32, 16)] * 6], 5)
        held.append(sum(call.args[0] for call in allocate.call_args_list))
    assert held[0] < held[1] < 1.1 * held[0]


@optimizers("momentum-decay", "adamw", "muon")
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping(device, optimizer, clip):
    check_against_torch(device, layers(), optimizer, clip)


OVERRIDES = {
    "layer": (
        layers(embedding="learning_rate_scale: 3, momentum: 0.5, weight_decay: 0.3"),
        {"e.": {"scale": 3, "momentum": 0.5, "weight_decay": 0.3}},
    ),
    "block": (
        layers(block="learning_rate_scale: 0.5, momentum: 0, weight_decay: 0"),
        {"r.": {"scale": 0.5, "momentum": 0, "weight_decay": 0}},
    ),
    "frozen": (layers(embedding="frozen: true", block="frozen: true"), {("e.", "r."): {"frozen": True}}),
    "clips": (
        layers("clip: {type: none}", f"clip: {VALUE}", "clip: {threshold: 0.01}"),
        {"e.": {"clip": {"type": "none"}}, "f.": {"clip": VALUE}, "r.": {"clip": NORM | {"threshold": 0.01}}},
    ),
    "filter": (
        layers(fsmn="learning_rate_scale: 2, momentum: 0.3, filter_updates: {learning_rate_scale: 0.1}"),
        {"f.": {"scale": 2, "momentum": 0.3}, "f.memory.": {"scale": 0.1}},
    ),
    "filter-alone": (
        layers(fsmn="frozen: true, filter_updates: {frozen: false, clip: {threshold: 0.01}}"),
        {"f.linear.": {"frozen": True}, "f.memory.": {"clip": NORM | {"threshold": 0.01}}},
    ),
}


@optimizers("momentum-decay", "adamw", "muon")
@pytest.mark.parametrize(("case", "special"), OVERRIDES.values(), ids=OVERRIDES)
def test_settings_of_a_layer_or_block(cpu, optimizer, case, special):
    check_against_torch(cpu, case, optimizer, NORM, special)


@pytest.mark.slow
@optimizers("momentum-decay", "adamw")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("nce", ["e.table", "output.weight", "output.bias"]),
        ("nce-tied", ["e.table", "output.bias"]),
        ("nce-tied-dense", ["output.bias"]),
        ("softmax-tied", []),
    ],
)
def test_row_updates_merge_before_the_norm_and_leave_other_rows(device, optimizer, name, rows):
    check_against_torch(device, CASES[name], optimizer, NORM, rows=rows)


def test_rows_and_dense_are_the_same_for_plain_sgd(device):
    def weights(update):
        case = f"type: embedding, size: 4, {update}", f"type: nce, noise: 5, tie: true, {update}"
        parameters = random_parameters(device, case)
        train(parameters, chunks(), RATE, optimizer="sgd", clip=NORM)
        return parameters.read()

    assert_close(weights("update: rows"), weights("update: dense"))


@pytest.mark.parametrize("accumulate", [3, "epoch"])
@pytest.mark.parametrize("name", ["nce-tied", "lstm-words"])
def test_accumulated_chunks_give_the_update_of_their_summed_gradient(device, name, accumulate):
    """There are more words than three chunks can use, so a table's gradient is smaller than the table."""
    trained, expected = (random_parameters(device, CASES[name], words=300) for _ in range(2))
    stepper, rig = make_stepper(trained, optimizer="sgd", clip=None, accumulate=accumulate), Rig(expected, 3)
    data = chunks(sentences((23, 5, 16, 21), 300))
    for number, group in enumerate((data[:3], data[3:])):
        for chunk in group[:-1]:
            stepper.accumulate(chunk, number)
        stepper.step(group[-1], number, RATE)
        for index, chunk in enumerate(group):
            rig.run(chunk, number, seed=index << 32)
        weights, rate = expected.read(), RATE / sum(chunk.mask.sum() for chunk in group)
        expected.write({key: weights[key] - rate * sums for key, sums in rig.gradients.take().items()})
        assert_close(trained.read(), expected.read())


def weights_and_moments(stepper):
    state = stepper.read_state()["optimizer"]
    status = state.pop("status")
    return {"weights": stepper.optimizer.parameters.read(), "updates": status["updates"], **state}


@optimizers("momentum-decay", "adamw", "muon")
def test_a_chunk_without_targets_skips_the_update(device, optimizer):
    first, second, *_ = chunks()
    stepper = train(random_parameters(device, CASES["nce-tied"]), [first], RATE, optimizer=optimizer)
    before = weights_and_moments(stepper)
    stepper.step(
        replace(second, streams=second.streams | {"next": np.full_like(second.position, -1)}), 1, RATE
    )
    assert_close(weights_and_moments(stepper), before, 0)
    stepper.step(second, 2, RATE)
    assert weights_and_moments(stepper)["updates"] == 2


@optimizers("momentum-decay", "adamw", "muon")
@pytest.mark.parametrize("name", ["nce-tied", "linear-relu"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_loss_stops_updates_for_good(device, optimizer, name, poison):
    parameters, data = random_parameters(device, CASES[name], np.float32), chunks()
    stepper = train(parameters, data[:1], RATE, optimizer=optimizer)
    before = weights_and_moments(stepper)
    table = before["weights"]["e.table"].copy()
    table[data[1].streams["tokens"][0, 0], 0] = poison
    parameters.write(before["weights"] | {"e.table": table})
    stepper.step(data[1], 1, RATE)
    after = parameters.read()
    np.testing.assert_array_equal(after["e.table"], table)
    parameters.write(after | {"e.table": before["weights"]["e.table"]})
    stepper.step(data[0], 2, RATE)
    assert stepper.read_state()["optimizer"]["status"]["failed_at"] == 2  # counted from 1
    assert_close(weights_and_moments(stepper), before, 0)


@optimizers("momentum-decay", "adamw", "muon", "rprop")
def test_reset_forgets_the_moments(cpu, optimizer):
    used = train(random_parameters(cpu, CASES["nce-tied"]), chunks(), RATE, optimizer=optimizer)
    used.optimizer.reset()
    fresh = make_stepper(random_parameters(cpu, CASES["nce-tied"]), optimizer=optimizer)
    fresh.optimizer.parameters.write(used.optimizer.parameters.read())
    for stepper in used, fresh:
        stepper.step(chunks()[0], 0, RATE)
    assert_close(weights_and_moments(used), weights_and_moments(fresh), 0)
