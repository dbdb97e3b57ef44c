"""The attention layer as a whole: its projections, what it carries, its settings and its checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch
from case_data import REAL_SCHEMA, chunks, schema, sentences, utterances
from cases import model
from network_rig import Rig, assert_close, random_parameters
from pydantic import ValidationError

from nnlm.config.load import load_config
from nnlm.errors import InputError
from nnlm.network.graph import Graph
from nnlm.network.parameters import initial_values
from nnlm.runtime.runtime import Runtime

CONFIGS = Path(__file__).parents[2] / "configs"
WIDE, OUT = "name: x, type: linear, size: 6", "type: mse"


def test_it_is_pytorchs_multihead_attention_with_a_bias_by_distance(cpu):
    case = WIDE, "name: a, type: attention, heads: 2, order: 4, lookahead: 2", OUT
    parameters, [chunk] = random_parameters(cpu, case), chunks(utterances([9]), frames=None, lanes=1)
    rig = Rig(parameters, frames=len(chunk.position), lanes=1)
    rig.run(chunk, 0)
    x, found = (rig.ops.read(rig.network.space.values[name].data)[:9] for name in ("x", "a.projection"))

    w = {name.removeprefix("a."): torch.tensor(values) for name, values in parameters.read().items()}
    rival = torch.nn.MultiheadAttention(6, 2, dtype=torch.float64)
    rival.load_state_dict(
        {
            "in_proj_weight": torch.cat([w[f"{name}.weight"].T for name in ("query", "key", "value")]),
            "in_proj_bias": torch.cat([w["query.bias"], torch.ones(6), w["value.bias"]]),  # any key bias
            "out_proj.weight": w["projection.weight"].T,
            "out_proj.bias": w["projection.bias"],
        }
    )
    mask = torch.full((2, 9, 9), -torch.inf, dtype=torch.float64)
    for distance in range(-2, 5):
        mask.diagonal(-distance, 1, 2)[:] = w["heads.bias"][:, 2 + distance, None]
    assert_close(found, rival(*[torch.tensor(x)] * 3, attn_mask=mask)[0].detach().numpy())


def test_a_hypothesis_holds_only_keys_and_values(cpu):
    case = (
        "type: embedding, size: 4",
        "name: a, type: attention, heads: 2, order: 5, size: 6",
        "type: softmax",
    )
    assert Runtime(random_parameters(cpu, case)).tree.shapes == {"a.key": (5, 6), "a.value": (5, 6)}


def test_the_first_head_starts_nearby_and_the_last_far():
    graph = Graph(
        model(WIDE, "name: a, type: attention, heads: 2, order: 13, lookahead: 2", OUT), REAL_SCHEMA
    )
    distances = np.r_[2, 1, 0:14]
    assert_close(dict(initial_values(graph, 0))["a.heads.bias"], [-distances / 2, -distances / 8], 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("heads: 4, order: 1", "'a.heads': its width, 6, does not divide by 4 heads; change 'heads'"),
        ("heads: 3, order: 1, size: 8", "its width, 8, does not divide by 3 heads"),
        ("heads: 2, order: 1, size: 8194", "a head is 4097 wide, and the most is 4096; raise 'heads'"),
        ("heads: 1, order: 1, from: [x, a@-1]", "nothing on its loop sets a width"),
        ("heads: 1, order: 1, size: 2, lookahead: 1, from: [x, a@-1]", "feedback loop cannot look ahead"),
        ("heads: 0, order: 1", "heads\n.*greater than or equal to 1"),
        ("heads: 1, order: 4097", "order\n.*less than or equal to 4096"),
        ("heads: 1, order: 1, lookahead: 4097", "lookahead\n.*less than or equal to 4096"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((InputError, ValidationError), match=message):
        Graph(model(WIDE, f"name: a, type: attention, {settings}", OUT), REAL_SCHEMA)


def test_a_pointer_gives_the_words_that_followed_frames_like_this_one(cpu):
    case = "name: e, type: embedding, size: 4", "name: p, type: pointer, order: 5, words: e", "type: softmax"
    parameters, [chunk] = random_parameters(cpu, case), chunks(sentences([9]), frames=None, lanes=1)
    rig = Rig(parameters, frames=len(chunk.position), lanes=1)
    rig.run(chunk, 0)
    x, found = (
        rig.ops.read(rig.network.space.values[name].data)[-len(chunk.position) :] for name in ("e", "p.gated")
    )

    w = {name.removeprefix("p."): values for name, values in parameters.read().items()}
    match, gate = (x @ w[f"{name}.weight"] + w[f"{name}.bias"] for name in ("match", "gate"))
    lags = np.arange(6)
    shares = np.exp(match[7 - lags - 1] @ match[7] / 2 + w["heads.bias"][0])
    np.testing.assert_allclose(found[7], shares @ x[7 - lags] / shares.sum() / (1 + np.exp(-gate[7])), 1e-9)


def test_a_pointer_needs_words_as_wide_as_its_input():
    case = (
        "name: e, type: embedding, size: 4",
        WIDE,
        "name: p, type: pointer, order: 5, words: e",
        "type: softmax",
    )
    with pytest.raises(InputError, match=r"'p\.heads': its input is 6 wide, and what it attends to 4"):
        Graph(model(*case), schema())


ATTENTION = {"type": "attention", "heads": 1, "order": 2}


def test_the_transformer_config_is_a_fair_rival_of_the_fast_one():
    fast, transformer = (load_config(CONFIGS / f"ptb-{name}.yaml") for name in ("fast", "transformer"))
    assert (transformer.data, transformer.training) == (fast.data, fast.training)
    costs = [Graph(each.model, schema(10_000)).multiply_adds for each in (fast, transformer)]
    assert costs == [662_208] * 2
