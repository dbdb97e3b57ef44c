"""Every case's ONNX model against nnlm's own network. The comparison is the one that export itself makes."""

import json
import logging
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from case_data import REAL_SCHEMA, WORDS
from cases import CASES, TEXT_CASES, every_case, for_cases, model, schema_of

from nnlm.config.run import Config
from nnlm.errors import InputError, RunError
from nnlm.export.onnx.model import OnnxJob, export_onnx
from nnlm.export.sherpa import export_offline_lm, export_online_lm
from nnlm.layers import OnnxIO
from nnlm.layers.base import Layer
from nnlm.layers.fsmn import Memory
from nnlm.layers.glue import Dropout
from nnlm.layers.registry import is_built_in, layer_types
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.graph import Graph
from nnlm.requests.inference import ExportRequest

_AHEAD = "name: m, type: memory, order: 1, lookahead: 2, stride: 2"
_DFSMN = "type: dfsmn, size: 5, projection: 3, order: 2, lookahead: 1"
ACOUSTIC = {
    "dfsmn-ctc": ("type: specaugment", _DFSMN, f"{_DFSMN}, filter: scalar", "type: ctc, target: labels"),
    "late-cells": (
        _AHEAD,
        *(f"type: {cell}, size: 2" for cell in ("lstm", "gru", "rnn")),
        "type: fofe",
        "type: mse",
    ),
    "late-loop": (
        "warmup: 2",
        "initial: {h: 0.5, m: [[1], [2]], targets: [2, -3]}",
        _AHEAD,
        "name: h, type: linear, size: 3, activation: tanh, from: [m@-3, levels@-1, h@-2, targets@-1, y@-1]",
        "name: y, type: mse",
    ),
    "outputs-apart": (
        "type: mse",
        "name: e, type: embedding, size: 2, from: symbols",
        f"{_AHEAD}, from: [e, features]",
        "type: nce, target: labels",
    ),
    "bidirectional": (
        _AHEAD,
        "type: lstm, size: 3, projection: 2, bidirectional: true",
        "type: gru, size: 2, bidirectional: true",
        "type: memory, order: 1, lookahead: 1",
        "type: attention, heads: 2, order: 19, lookahead: 3",  # in one call, its queries make two blocks
        "type: ctc, target: labels",
    ),
    "causal": ("type: lstm, size: 2", "type: mse"),
}
UNUSUAL = {
    "tagger": ("type: embedding, size: 3, from: symbols", _AHEAD, "type: softmax, target: labels"),
    "only-past-targets": (
        "type: linear, size: 2, activation: tanh, from: [targets@-1, targets@-2]",
        "type: mse",
    ),
    "no-state": ("type: linear, size: 2", "type: mse"),
}


def checkpoint_of(case, schema=None):
    schema = dict(schema or schema_of(case))
    if "tokens" in schema:
        schema["tokens"] = replace(schema["tokens"], vocabulary=[*map(str, range(WORDS - 1)), "</s>"])
    graph, rng = Graph(model(*case), schema), np.random.default_rng(1)
    values = {name: np.float32(rng.normal(0, 0.6, spec.shape)) for name, spec in graph.parameters.items()}
    return Checkpoint(Config(model=graph.model, data={"train": "none"}, output="none"), graph, values)


def with_features(**changes):
    return REAL_SCHEMA | {"features": replace(REAL_SCHEMA["features"], **changes)}


@pytest.fixture
def export(tmp_path, caplog):
    def run(checkpoint, write=export_onnx):
        with caplog.at_level(logging.INFO, "nnlm"):
            write(OnnxJob(checkpoint, ExportRequest(tmp_path / "model.onnx")))
        written = onnx.load(tmp_path / "model.onnx")
        onnx.checker.check_model(written, full_check=True)
        return written

    return run


def metadata(written):
    return {each.key: each.value for each in written.metadata_props}


def kinds(written):
    return {node.op_type for node in written.graph.node}


def subclasses(base=Layer):
    return {kind for child in base.__subclasses__() for kind in (child, *subclasses(child))}


def test_every_layer_type_has_a_form():
    concrete = {kind for kind in subclasses() if is_built_in(kind) and not kind.__abstractmethods__}
    assert concrete > {kind for kind in layer_types() if is_built_in(kind) and issubclass(kind, Layer)}
    assert [kind for kind in concrete if kind.onnx is Layer.onnx] == []


@every_case
def test_a_case_agrees_and_declares_its_state(export, case):
    written = export(checkpoint_of(case))
    shapes = {each.name: each.type.tensor_type.shape.dim for each in written.graph.input}
    states = {
        name: [size.dim_value for size in shape[1:]] for name, shape in shapes.items() if "state_" in name
    }
    assert json.loads(metadata(written)["state_shapes"]) == states


@for_cases(ACOUSTIC)
@pytest.mark.parametrize("framing", [(0, 0, 1), (2, 1, 1), (1, 1, 3), (0, 5, 2), (0, 0, 2)], ids=str)
def test_an_acoustic_model_agrees(export, case, framing):
    left, right, every = framing
    checkpoint = checkpoint_of(case, with_features(splice_left=left, splice_right=right, subsample=every))
    facts = metadata(export(checkpoint))
    assert json.loads(facts["latency"]) == checkpoint.graph.latency
    assert int(facts["delay"]) == (checkpoint.graph.latency or 0) // every
    assert (facts["state_shapes"] == "{}") == (checkpoint.graph.latency is None)


@for_cases(UNUSUAL)
def test_an_unusual_model_agrees(export, case):
    inputs = [each.name for each in export(checkpoint_of(case, REAL_SCHEMA)).graph.input]
    assert ("state_0" in inputs) == (case != UNUSUAL["no-state"])


def test_a_large_offset_costs_no_precision(export):
    schema = with_features(shift=np.full(3, 1e6 + 0.03), scale=np.ones(3))
    assert "LSTM" in kinds(export(checkpoint_of(ACOUSTIC["causal"], schema)))


@for_cases(
    {name: TEXT_CASES[name] for name in ("nce-tied", "lstm-words", "two-outputs", "loop-across-blocks")}
)
def test_sherpa_signature(export, case):
    graph = export(checkpoint_of(case), export_offline_lm).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["x", "x_lens", "nll"]
    graph = export(checkpoint_of(case), export_online_lm).graph
    assert [each.name for each in (*graph.input, *graph.output)] == [
        "x",
        "h",
        "c",
        "log_probs",
        "next_h",
        "next_c",
    ]


def test_sherpa_refuses_other_models(export):
    with pytest.raises(InputError, match="language model"):
        export(checkpoint_of(CASES["gru"]), export_offline_lm)


def test_a_tied_table_is_stored_once(export):
    constants = export(checkpoint_of(CASES["nce-tied"])).graph.initializer
    assert [sorted(each.dims) for each in constants].count([4, WORDS]) == 1


def test_cells_need_no_scan(export):
    used = kinds(export(checkpoint_of(CASES["lstm-words"])))
    assert used & {"LSTM", "GRU", "Scan"} == {"LSTM", "GRU"}


def test_a_chunk_must_be_a_multiple_of_the_subsampling(export):
    written = export(checkpoint_of(UNUSUAL["no-state"], with_features(subsample=3)))
    session = onnxruntime.InferenceSession(written.SerializeToString())
    with pytest.raises(Exception, match="give a multiple of 3 frames"):
        session.run(None, {"features": np.zeros((3, 10, 3), np.float32)})


def test_clashing_names_are_refused(export):
    with pytest.raises(InputError, match="rename"):
        export(checkpoint_of(("type: mse", "name: outputs, type: mae")))


@pytest.mark.parametrize("write", [export_onnx, export_offline_lm, export_online_lm])
@pytest.mark.parametrize("wrong", [lambda at: at.scope.op("Mul", at.input, 1.02), lambda at: "nothing"])
def test_the_check_catches_a_wrong_graph(export, tmp_path, monkeypatch, write, wrong):
    monkeypatch.setattr(Dropout, "onnx", lambda _, at: wrong(at))
    with pytest.raises(RunError, match="failed its check"):
        export(checkpoint_of(CASES["dropout"]), write)
    assert list(tmp_path.iterdir()) == []


def test_the_check_catches_a_wrong_flush(export, monkeypatch):
    right = Memory.onnx

    def reading_past_the_end(layer, at):
        spoiled = at.scope.op("Where", at.streams.is_frame(0), at.input, 1.0)
        return right(layer, replace(at, inputs=[spoiled]))

    monkeypatch.setattr(Memory, "onnx", reading_past_the_end)
    monkeypatch.setattr(OnnxIO, "masked", lambda at, x, first=0: x)
    with pytest.raises(RunError, match="differs"):
        export(checkpoint_of((_AHEAD, "type: mse")))
