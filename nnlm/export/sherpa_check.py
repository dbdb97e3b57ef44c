"""Running a model as sherpa-onnx does, beside nnlm: tensors bind by position, and the metadata sizes them."""

from typing import Any

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES, TOKENS
from nnlm.export.onnx_check import (
    compare,
    failure,
    open_session,
    own_outputs,
    random_sequences,
    rows_to_check,
)
from nnlm.export.sherpa_features import FLOOR, OFFSET, UNDER_FLOOR
from nnlm.runtime.runtime import Runtime


def _run(session: Any, *inputs: HostArray) -> list[HostArray]:
    names = (each.name for each in session.get_inputs())
    return list(session.run(None, dict(zip(names, inputs, strict=True))))


def _numbers(session: Any) -> dict[str, int]:
    metadata = session.get_modelmeta().custom_metadata_map
    return {key: int(value) for key, value in metadata.items() if value.isdecimal()}


def check_offline_lm(model: bytes, runtime: Runtime, output: str, end: int) -> float:
    """Like the others, it returns the largest difference."""
    lengths, spec = np.array([9, 20, 0, 1]), runtime.graph.schema[TOKENS]
    x = np.random.default_rng(0).integers(spec.width, size=(len(lengths), lengths.max()))
    texts = [np.array([end, *row[:length], end]) for row, length in zip(x, lengths, strict=True)]
    own = own_outputs(runtime, [{TOKENS: text[:-1]} for text in texts], output)
    expected = [
        -np.take_along_axis(each, text[1:, None], 1).sum() for each, text in zip(own, texts, strict=True)
    ]
    with open_session(model) as session:
        (found,) = _run(session, x, lengths)
    return compare("nll", found[:, None], np.array(expected)[:, None], spec)


def check_online_lm(model: bytes, runtime: Runtime, output: str) -> float:
    spec, found = runtime.graph.schema[TOKENS], []
    text = np.random.default_rng(0).integers(spec.width, size=rows_to_check(runtime.graph))
    with open_session(model) as session:
        facts = _numbers(session)
        text[0] = facts["sos_id"]
        h = c = np.zeros((facts["num_layers"], 1, facts["hidden_size"]), np.float32)
        for symbol in text:
            log_probs, h, c = _run(session, np.array([[symbol]]), h, c)
            found.append(log_probs[0])
    (expected,) = own_outputs(runtime, [{TOKENS: text}], output)
    return compare("log_probs", np.array(found), expected, spec)


def _zipformer_caches(facts: dict[str, int], batch: int) -> list[HostArray]:
    left, heads, width = facts["left_context_len"], facts["num_heads"], facts["encoder_dims"]
    key, value = ((left, batch, heads * facts[f"{name}_head_dims"]) for name in ("query", "value"))
    convolution = batch, width, facts["cnn_module_kernels"] // 2
    layer = [key, (1, batch, left, 3 * width // 4), value, value, convolution, convolution]
    shapes = [*layer * facts["num_encoder_layers"], (batch, 128, 3, 19)]
    return [*(np.zeros(shape, np.float32) for shape in shapes), np.zeros(batch, np.int64)]


def _hearable(features: HostArray) -> HostArray:
    """Mirrored to lie above sherpa-onnx's floor, but for a few that lie under it."""
    lowest = FLOOR + OFFSET + 0.01
    mirrored: HostArray = lowest + np.abs(features - lowest)
    mirrored[::3, 0] = UNDER_FLOOR + OFFSET
    return mirrored


def check_ctc(model: bytes, runtime: Runtime, output: str) -> float:
    """The utterances end apart, in the silence that users append. A row for no frame must be a blank."""
    graph, chunks = runtime.graph, []
    features = [_hearable(each[FEATURES]) for each in random_sequences(graph)]
    sequences = [{FEATURES: each} for each in features]
    with open_session(model) as session:
        facts, batch = _numbers(session), len(features)
        window = facts["T"]
        frames = max(map(len, features)) + facts["delay"] * facts["subsampling_factor"] + window
        x = np.full((batch, frames, facts["feature_dim"]), FLOOR, np.float32)
        for lane, utterance in zip(x, features, strict=True):
            lane[: len(utterance)] = np.maximum(utterance - OFFSET, FLOOR)
        caches = _zipformer_caches(facts, batch)
        for start in range(0, frames - window, facts["decode_chunk_len"]):
            log_probs, *caches = _run(session, x[:, start : start + window], *caches)
            chunks.append(log_probs)
    spec, differences = graph.schema[graph.outputs[output].stream], []
    for found, own in zip(np.concatenate(chunks, 1), own_outputs(runtime, sequences, output), strict=True):
        before, heard, after = np.split(found, [facts["delay"], facts["delay"] + len(own)])
        differences.append(compare("logprobs", heard, own, spec))
        if not (np.concatenate([before, after])[:, 0] == 0).all():
            raise failure("a row that stands for no frame is not a blank")
    return max(differences)
