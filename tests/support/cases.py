"""Small models that between them use every layer type and option."""

import functools

import pytest
import yaml
from case_data import FRAMES, REAL_SCHEMA, chunks, recordings, schema, sentences, utterances
from random_graphs import random_graph

from nnlm.config.model import ModelSettings
from nnlm.network.graph import Graph

_BLOCKS = """
blocks:
  gate:
    - {name: g, type: linear, size: 4, activation: sigmoid}
    - {type: multiply, from: [input, g]}
  residual:
    - {type: rmsnorm}
    - {type: memory, order: 2}
    - {name: gated, block: gate, repeat: 2}
    - {name: dropped, type: dropout}
    - {type: add, from: [input, dropped]}
  elman:
    - {name: h, type: linear, size: 3, activation: tanh, from: [input, input@-1, h@-1]}
  deep:
    - {type: dfsmn, size: 4, projection: 2, order: 1, lookahead: 1, dropout: 0.2}
    - {type: dropout}
  san-m:
    - {name: a, type: attention, size: 4, heads: 2, order: 3, lookahead: 2}
    - {name: m, type: memory, order: 2, lookahead: 1, from: a.value}
    - {type: add, from: [a, a.value, m]}
  fed-back:
    - {block: elman, repeat: 2, from: [input, top@-2]}
"""


@functools.cache
def model(*lines):
    """Each line is the inside of a layer's YAML mapping, or else the model's `initial` or `warmup`."""
    lines = [line if line.startswith(("initial", "warmup")) else f"  - {{{line}}}" for line in lines]
    ordered = "\n".join(sorted(lines, key=lambda line: not line.startswith(" ")))
    return ModelSettings.model_validate(yaml.safe_load(f"{_BLOCKS}layers:\n{ordered}"))


def is_text(case):
    """Cases for text start with their embedding."""
    return "embedding" in case[0]


def schema_of(case):
    return schema() if is_text(case) else REAL_SCHEMA


@functools.cache
def graph_of(case):
    return Graph(model(*case), schema_of(case))


def is_whole(case):
    return graph_of(case).trains_on_whole_sequences


def data_of(case, *lengths):
    return (sentences if is_text(case) else utterances if is_whole(case) else recordings)(*lengths)


def chunks_of(case, *lengths, **options):
    """As training would cut them."""
    return chunks(data_of(case, *lengths), frames=None if is_whole(case) else FRAMES, **options)


def modes_of(case):
    graph = graph_of(case)
    return ["unordered"] if graph.latency is None or graph.needs.transcripts else ["unordered", "streamed"]


_E = "name: e, type: embedding, size: 4"
_A = "name: a, type: linear, size: 4, activation: tanh"


def _around(*layers):
    return _E, *layers, "type: softmax"


TEXT_CASES = {
    "embedding-context": (f"{_E}, context: 3, scale: 1.5", "type: softmax"),
    "embedding-long-context": (f"{_E}, context: 6, update: dense", "type: softmax"),
    "embedding-two": _around(
        "name: f, type: embedding, size: 3, from: tokens, scale: 2", "type: linear, size: 4, from: [e, f]"
    ),
    "bigram": _around(
        "name: b, type: bigram, size: 4, buckets: 7, scale: 2, from: tokens", "type: add, from: [e, b]"
    ),
    "fofe": _around("type: fofe", "type: fofe, alpha: [0, 0.5, 0.9]"),
    "linear-relu": _around("type: linear, size: 5, activation: relu"),
    "linear-smooth": _around(
        *(f"type: linear, size: 5, activation: {name}" for name in ("none", "gelu", "tanh", "sigmoid"))
    ),
    "linear-no-bias": _around(
        "type: linear, size: 5, bias: false", "type: linear, size: 3, bias: false, activation: gelu"
    ),
    "memory-long": _around("type: memory, filter: scalar, order: 6", "type: memory, order: 0"),
    "memory-strided": _around("type: memory, filter: vector, order: 2, stride: 3"),
    "fsmn-long": _around("type: fsmn, size: 5, order: 6"),
    "fsmn-strided": _around("type: fsmn, size: 5, filter: scalar, order: 2, stride: 3"),
    "fsmn-stack": _around(
        "type: fsmn, size: 5, order: 1, activation: tanh, bias: false", "type: fsmn, size: 3, order: 3"
    ),
    "attention": _around(
        "type: attention, heads: 2, order: 6", "type: attention, heads: 1, order: 2, size: 3, bias: false"
    ),
    "pointer": _around(_A, "name: p, type: pointer, order: 6, words: e", "type: add, from: [a, p]"),
    "gated-fsmn": _around(
        "type: gated-fsmn, size: 4, hidden: 3, order: 2, dropout: 0.2, repeat: 2",
        "type: topic, size: 4, order: 1, words: e, dropout: 0.1, repeat: 2",
    ),
    "norms": _around("type: rmsnorm, epsilon: 0.1", "type: layernorm"),
    "dropout": _around("type: dropout, rate: 0.4", "type: memory, order: 3", "type: dropout, rate: 0"),
    **{
        kind: _around(_A, f"name: b, type: {kind}, from: [e, a]", f"type: {kind}, from: [b, a, e, b]")
        for kind in ("add", "multiply")
    },
    "fan-out": _around(
        _A,
        "name: m, type: memory, order: 2, from: a",
        "name: z, type: fofe, from: a",
        "name: n, type: layernorm, from: a",
        "name: d, type: dropout, from: a",
        "type: add, from: [m, z, n, d, a]",
    ),
    "concatenation": _around(
        "name: a, type: linear, size: 3",
        "name: n, type: rmsnorm, from: [a, e]",
        "name: f, type: fsmn, size: 2, order: 2, from: [e, a]",
        "type: linear, size: 4, from: [n, f, n]",
    ),
    "delays": _around(
        _A, "name: s, type: add, from: [a@-1, e]", "type: linear, size: 4, from: [s, e@-2, a@-5]"
    ),
    "blocks": _around("block: residual, repeat: 2"),
    "softmax-tied": (_E, _A, "type: softmax, tie: true, weight: 0.5, error_weights: by_frame"),
    "nce": (_E, "type: nce, noise: 5, error_weights: by_frame"),
    "nce-dense": (_E, "type: nce, noise: 60, update: dense, power: 0, weight: 2, draw: even"),
    "nce-ln-z": (_E, "type: nce, noise: 1, ln_z: 3, power: 1"),
    "nce-tied": (_E, _A, "type: nce, noise: 5, tie: true"),
    "nce-tied-dense": (f"{_E}, update: dense", _A, "type: nce, noise: 5, tie: e"),
    "two-outputs": (_E, "type: nce, noise: 5, tie: true, weight: 0.3", f"{_A}, from: e", "type: softmax"),
    "lstm-words": _around("type: lstm, size: 3, forget_bias: 1", "type: dropout", "type: gru, size: 3"),
    "loop-across-blocks": _around("block: fed-back", "name: top, type: linear, size: 2"),
}

_H, _Y = "name: h, type: linear, size: 3, activation: tanh", "name: y, type: mse"

REAL_CASES = {
    "rnn": ("type: rnn, size: 3, activation: tanh", "type: rnn, size: 2, activation: relu", _Y),
    "rnn-no-bias": (
        "name: a, type: rnn, size: 2, activation: sigmoid, bias: false",
        "type: rnn, size: 1, activation: none, from: [a, features]",
        "type: mae, bias: false",
    ),
    "gru": ("name: a, type: gru, size: 2", "type: gru, size: 3, bias: false, from: [features, a]", _Y),
    "lstm": (
        "name: a, type: lstm, size: 4, projection: 2",
        "type: lstm, size: 2, bias: false, from: [a, features]",
        "type: softmax, target: labels",
    ),
    "time-delay": (
        "initial: {features: [[1, 2, 3], [-1, 0, 4]], h: 0.5}",
        f"{_H}, from: [input, input@-1, input@-5]",
        "type: mae, error_scale: range, error_weights: by_element, from: [h, h@-2]",
    ),
    "filtered-inputs": (
        "name: m, type: memory, order: 2",
        "name: z, type: fofe, from: features",
        "name: n, type: rmsnorm, from: features",
        "name: p, type: multiply, from: [features, n, z@-1]",
        "type: mse, target: levels, error_scale: none, from: [features, m, z, p]",
    ),
    "initial-stream": (
        "initial: {features: before, h: [0.1, -0.2, 0.3]}",
        f"{_H}, from: [features@-1, h@-3, features@-2]",
        f"{_Y}, error_weights: by_frame",
    ),
    "cells-on-a-loop": (
        "name: a, type: lstm, size: 3, projection: 2, from: [features, c@-1]",
        "name: b, type: gru, size: 2",
        "name: c, type: rnn, size: 2, from: [b, a, a@-2]",
        f"{_Y}, from: [b, c]",
    ),
    "filters-on-a-loop": (
        f"{_H}, from: [features, z@-1]",
        "type: memory, order: 2, stride: 2",
        "type: layernorm, epsilon: 0.5",
        "name: z, type: fofe, alpha: [0.3, 0.8]",
        _Y,
    ),
    "attention-on-a-loop": (
        f"{_H}, from: [features, a@-1]",
        "name: a, type: attention, heads: 1, order: 2",
        _Y,
    ),
    "glue-on-a-loop": (
        "name: s, type: add, from: [features, p@-1, p@-2]",
        "name: d, type: dropout, rate: 0.3",
        "name: g, type: linear, size: 3, activation: gelu",
        _H,
        "name: p, type: multiply, from: [h, h, features]",
        _Y,
    ),
    "loop-without-weights": ("name: s, type: add, from: [features, s@-3]", _Y),
    "narx": (
        "initial: {levels: 1}",
        f"{_H}, from: [features, levels@-1, levels@-2]",
        f"{_Y}, target: levels",
    ),
    "narx-with-gaps": (
        "warmup: 1",
        "initial: {targets: [2, -3]}",
        f"{_H}, from: [features, targets@-1, targets@-3]",
        _Y,
    ),
    "output-fed-back": ("initial: {y: [[1, 2], [3, 4]]}", f"{_H}, from: [features, y@-1, y@-3]", _Y),
    "warmup": ("warmup: 2", f"{_H}, from: [features, y@-1, y@-2]", f"{_Y}, error_scale: range"),
    "several-inputs-and-outputs": (
        "name: h, type: gru, size: 3, from: [features, e, levels]",
        f"{_Y}, weight: 0.5, error_weights: by_element",
        "name: z, type: mae, weight: 2, from: [h, y]",
        "type: softmax, target: labels, weight: 0.3, error_weights: by_frame, from: [z@-1, h]",
        "name: e, type: embedding, size: 2, context: 2, from: symbols",
    ),
    "nce-labels": (_H, "type: nce, target: labels, noise: 2"),
    "causal-dfsmn-on-a-loop": (
        "type: specaugment, time_share: 1, frequency_width: 1, from: [features, d@-1]",
        "name: d, type: dfsmn, size: 4, projection: 2, order: 1",
        _Y,
    ),
    **{f"random-{seed}": random_graph(seed) for seed in range(8, 16)},
}

_LABELS, _CTC = "type: softmax, target: labels", "type: ctc, target: transcripts"

WHOLE_CASES = {
    "lookahead": (
        "type: memory, order: 0, lookahead: 1, filter: scalar",
        "type: gru, size: 2",
        "type: memory, order: 1, lookahead: 2, stride: 2",
        _Y,
    ),
    "lookahead-branches": (
        "name: f, type: fsmn, size: 3, order: 2, lookahead: 5, activation: tanh",
        "name: c, type: cfsmn, size: 4, projection: 3, order: 2, lookahead: 1, stride: 3, from: features",
        f"{_H}, from: [f, c, h@-1]",
        _LABELS,
    ),
    "dfsmn": (
        "block: deep, repeat: 2",
        "type: dfsmn, size: 4, projection: 2, order: 2, lookahead: 1, stride: 2, filter: scalar",
        _LABELS,
    ),
    "dfsmn-skip": (
        "type: dfsmn, size: 4, projection: 3, order: 1, lookahead: 2, skip: true",
        "type: dfsmn, size: 4, projection: 3, order: 1, skip: false, dropout: 0.3",
        _Y,
    ),
    "san-m": ("block: san-m", "type: attention, heads: 4, order: 0, lookahead: 3", _CTC),
    "bidirectional": (
        "name: a, type: lstm, size: 3, projection: 2, bidirectional: true",
        "type: gru, size: 2, bidirectional: true, from: [a, features]",
        "type: rnn, size: 2, bidirectional: true",
        _LABELS,
    ),
    "specaugment-ctc": (
        "type: specaugment, time_masks: 1, time_width: 3, time_share: 0.5, frequency_masks: 1",
        "type: memory, order: 1, lookahead: 2",
        _CTC,
    ),
    "ctc-and-labels": (
        "name: h, type: rnn, size: 3",
        f"{_CTC}, weight: 0.7, error_weights: by_sequence",
        f"{_LABELS}, from: h",
    ),
    "maxpool": (
        "warmup: 1",
        "name: h, type: fsmn, size: 3, order: 2, activation: tanh",
        "type: maxpool, target: keywords, earliest: 3, weight: 0.7, error_weights: by_frame",
        "type: maxpool, target: keywords, earliest: 0, negatives: all, from: h",
    ),
}
CAUSAL_CASES = TEXT_CASES | REAL_CASES
CASES = CAUSAL_CASES | WHOLE_CASES


def for_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


every_case = for_cases(CASES)
every_mode = pytest.mark.parametrize("mode", ["unordered", "streamed"])
