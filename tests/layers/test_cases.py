"""The table of cases, and its data, must reach everything that the generic tests are meant to check."""

from typing import get_args

import numpy as np
import pytest
from case_data import chunks
from cases import CASES, WHOLE_CASES, graph_of, is_whole, model

from nnlm.config.model import BlockUse
from nnlm.layers.base import Entry
from nnlm.layers.registry import is_built_in, layer_types

BUILT_IN = [kind for kind in layer_types() if is_built_in(kind) and kind is not BlockUse]
USED = [entry for case in CASES.values() for entry in model(*case).layers]
NOT_IN_THE_PASSES = {*Entry.model_fields, "init_mean", "init_std", "init_decay", "filter_updates"} - {"type"}
NOT_IN_THE_PASSES.add("auxiliary")  # it is left out of inference; test_gradients.py has its tests
REFUSED = {"Ctc": {"tie"}, "MaxPool": {"tie"}}


@pytest.mark.parametrize("kind", BUILT_IN, ids=lambda kind: kind.__name__)
def test_every_type_and_option_has_a_case(kind):
    entries = [entry for entry in USED if isinstance(entry, kind)]
    assert entries, "add a case to tests/support/cases.py"
    for option in kind.model_fields.keys() - NOT_IN_THE_PASSES - REFUSED.get(kind.__name__, set()):
        field, values = kind.model_fields[option], [getattr(entry, option) for entry in entries]
        choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
        if option == "type" or (choices and kind.__name__ != "Fsmn"):  # which hands its choices on
            assert set(values) == set(choices), option
        else:
            assert any(value != field.default for value in values), option


def test_the_random_graphs_put_every_kind_of_layer_on_a_loop():
    graphs = [graph_of(case) for name, case in CASES.items() if "random" in name]
    looped = {node.layer.type for g in graphs for stage in g.stages if stage.loop for node in stage.nodes}
    assert looped >= {"linear", "rnn", "gru", "lstm", "memory", "fofe", "add", "multiply", "mse", "teacher"}


def test_the_cases_for_whole_sequences_are_listed_apart():
    assert {name for name, case in CASES.items() if is_whole(case)} == set(WHOLE_CASES)


def test_the_data_has_resets_carried_history_holes_and_an_idle_lane():
    position = np.stack([chunk.position for chunk in chunks()])
    assert (position[:, 1:] == 0).any()
    assert (position[:, 0] > 6).any()
    assert ((position[:, 0] >= 0) & (position[:, -1] < 0)).any()
    assert (position[:, 0] < 0).any()
