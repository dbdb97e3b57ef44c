"""A streaming recognizer for sherpa-onnx, with its list of tokens.

It has the signature of a one-layer Zipformer2 CTC model. Of sherpa-onnx's others, NeMo's gets librosa's
features since version 2, and WeNet's is missing from the C API that phones use.
"""

import json
import logging
import math
from pathlib import Path

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.speech.frontend import INT16_SCALE, Frontend
from nnlm.data.text.units import SPACE
from nnlm.errors import InputError, option
from nnlm.export.onnx.check import (
    compare,
    failure,
    numeric_metadata,
    open_session,
    own_outputs,
    random_sequences,
    run_by_position,
)
from nnlm.export.onnx.model import OnnxJob
from nnlm.export.onnx.scopes import Main, Shape
from nnlm.export.onnx.translation import Interface, Translation
from nnlm.formats.text import as_one_word
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.outputs import open_output
from nnlm.runtime.runtime import Runtime

# sherpa-onnx's samples lie within ±1, and nnlm's on the 16-bit scale. This is what each log energy loses.
OFFSET = 2 * math.log(INT16_SCALE)
FLOOR = math.log(np.finfo(np.float32).eps)  # of its log energies; samples of zero give it in every bin
# nnlm's floor is far lower. If the energies under sherpa-onnx's are spread evenly, this is their mean log.
UNDER_FLOOR = FLOOR - 1

# The filterbank's settings that not all of sherpa-onnx's interfaces can change.
_FIXED = {
    "frame_length": 25,
    "frame_shift": 10,
    "low_frequency": 20,
    "high_frequency": -400,
    "preemphasis": 0.97,
    "window": "povey",
}
_CHUNK = 16  # input frames a call, before rounding up to whole rows
_BLANK, _SPACE = "<blk>", "\u2581"  # as sherpa-onnx spells them
_UNLIKELY = -100.0  # a log-probability

# All of the state rides in the first cache. These sizes make the others as small as they can be.
_SIZES = {
    "num_encoder_layers": 1,
    "num_heads": 1,
    "left_context_len": 1,
    "value_head_dims": 1,
    "encoder_dims": 2,
    "cnn_module_kernels": 3,
}
_UNUSED: dict[str, Shape] = {
    "cached_nonlin_attn_0": [1, "N", 1, 1],
    "cached_val1_0": [1, "N", 1],
    "cached_val2_0": [1, "N", 1],
    "cached_conv1_0": ["N", 2, 1],
    "cached_conv2_0": ["N", 2, 1],
    "embed_states": ["N", 128, 3, 19],
    "processed_lens": ["N"],
}

log = logging.getLogger(__name__)


def _matching_frontend(features: StreamSpec) -> Frontend:
    """Return the model's frontend, and refuse one that sherpa-onnx cannot stand in for."""
    if not features.frontend:
        raise InputError(
            "sherpa-onnx computes its own features, and this model's did not come from audio; "
            "train on a corpus from `nnlm prepare audio --high-frequency -400 --no-snip-edges`"
        )
    frontend = Frontend.model_validate_json(features.frontend)
    own = frontend.model_dump()
    if frontend.sample_rate and frontend.high_frequency == frontend.sample_rate / 2 - 400:
        own["high_frequency"] = -400
    if differing := [name for name, value in _FIXED.items() if own[name] != value]:
        trained, wanted = (
            " ".join(f"--{name.replace('_', '-')} {settings[name]}".removesuffix(".0") for name in differing)
            for settings in (own, _FIXED)
        )
        raise InputError(
            f"sherpa-onnx cannot compute this model's features, which were made with {trained}; "
            f"train on a corpus from `nnlm prepare audio {wanted} --no-snip-edges`, or use plain ONNX"
        )
    if frontend.snip_edges:
        log.warning(
            "sherpa-onnx's frames start 7.5 ms before this model's, so it gives nnlm's result for a "
            "recording that starts that much earlier; for the same frames, "
            "train on a corpus from `nnlm prepare audio --no-snip-edges`"
        )
    return frontend


def _zipformer_caches(facts: dict[str, int], batch: int) -> list[HostArray]:
    left, heads, width = facts["left_context_len"], facts["num_heads"], facts["encoder_dims"]
    key, value = ((left, batch, heads * facts[f"{name}_head_dims"]) for name in ("query", "value"))
    convolution = batch, width, facts["cnn_module_kernels"] // 2
    layer = [key, (1, batch, left, 3 * width // 4), value, value, convolution, convolution]
    shapes = [*layer * facts["num_encoder_layers"], (batch, 128, 3, 19)]
    return [*(np.zeros(shape, np.float32) for shape in shapes), np.zeros(batch, np.int64)]


def _above_floor(features: HostArray) -> HostArray:
    """Mirror the features to lie above sherpa-onnx's floor, and put a few under it."""
    lowest = FLOOR + OFFSET + 0.01
    mirrored: HostArray = lowest + np.abs(features - lowest)
    mirrored[::3, 0] = UNDER_FLOOR + OFFSET
    return mirrored


def _check(model: bytes, runtime: Runtime, output: str) -> float:
    """The utterances end apart, in the silence that users append. A row for no frame must be a blank."""
    graph, chunks = runtime.graph, []
    features = [_above_floor(each[FEATURES]) for each in random_sequences(graph)]
    sequences = [{FEATURES: each} for each in features]
    with open_session(model) as session:
        facts, batch = numeric_metadata(session), len(features)
        window = facts["T"]
        frames = max(map(len, features)) + facts["delay"] * facts["subsampling_factor"] + window
        x = np.full((batch, frames, facts["feature_dim"]), FLOOR, np.float32)
        for lane, utterance in zip(x, features, strict=True):
            lane[: len(utterance)] = np.maximum(utterance - OFFSET, FLOOR)
        caches = _zipformer_caches(facts, batch)
        for start in range(0, frames - window, facts["decode_chunk_len"]):
            log_probs, *caches = run_by_position(session, x[:, start : start + window], *caches)
            chunks.append(log_probs)
    spec, differences = graph.schema[graph.outputs[output].stream], []
    for found, own in zip(np.concatenate(chunks, 1), own_outputs(runtime, sequences, output), strict=True):
        before, during, after = np.split(found, [facts["delay"], facts["delay"] + len(own)])
        differences.append(compare("logprobs", during, own, spec))
        if not (np.concatenate([before, after])[:, 0] == 0).all():
            raise failure("a row that stands for no frame is not a blank")
    return max(differences)


def _ctc_output(graph: Graph, interface: Interface) -> str:
    tasks = {name: layer.task(graph.schema) for name, layer in graph.outputs.items()}
    output = next((name for name, task in tasks.items() if task is Task.TRANSCRIPT), None)
    if not output or [*interface.streams, *interface.initial] != [FEATURES]:
        raise InputError(
            "sherpa-ctc takes a model with a 'ctc' output that reads only 'features'; use plain ONNX"
        )
    if not interface.streaming:
        raise InputError("sherpa-ctc streams, and this model is bidirectional; use plain ONNX")
    return output


def _tokens(target: StreamSpec) -> str:
    """sherpa-onnx joins the symbols as they are, and turns a leading ▁ into a space."""

    def spelled(symbol: str) -> str:
        if target.transcript_units.kind == "words" or symbol == _BLANK:
            return _SPACE + as_one_word(symbol)
        return _SPACE if symbol == SPACE else as_one_word(symbol) or _SPACE

    symbols = [_BLANK, *map(spelled, target.symbols)]
    return "".join(f"{symbol} {index}\n" for index, symbol in enumerate(symbols))


def _features(main: Main, x: str) -> str:
    """sherpa-onnx never says that a stream has ended; its users feed zeros. So those are no frames."""
    op, audible = main.op, FLOOR + 1e-4
    restored = op("Add", op("Where", op("Less", x, audible), UNDER_FLOOR, x), OFFSET)
    return op("Where", op("Less", op("ReduceMax", x, axes=[2]), audible), np.nan, restored)


def _build(job: OnnxJob, output: str, chunk: int, facts: dict[str, int]) -> bytes:
    graph, main = job.graph, Main(stateful=True)
    x, classes = main.input("x", ["N", "T", graph.schema[FEATURES].width]), graph.nodes[output].width
    main.unpack_state(main.op("Squeeze", "cached_key_0", [0]))
    network = Translation(main, graph, job.parameters, {FEATURES: _features(main, x)})
    blank = np.where(np.arange(classes), _UNLIKELY, 0.0)
    main.output("log_probs", network.output(output, no_frame=blank), ["N", "rows", classes])
    state, size = main.pack_state()
    main.input("cached_key_0", [1, "N", size])
    main.output("new_cached_key_0", main.op("Unsqueeze", state, [0]), [1, "N", size])
    for name, shape in _UNUSED.items():
        integer = name == "processed_lens"
        main.output(f"new_{name}", main.input(name, shape, integer), shape, integer)
    numbers = facts | _SIZES | {"query_head_dims": size, "T": chunk, "decode_chunk_len": chunk}
    metadata = {key: str(value) for key, value in numbers.items()} | {"model_type": "zipformer2"}
    metadata["vocabulary"] = json.dumps(graph.outputs[output].columns(graph.schema))
    return main.finish(metadata, job.int8)


def export_ctc(job: OnnxJob, path: Path, tokens: Path, chunk: int | None = None) -> float:
    graph = job.graph
    interface = Interface(graph)
    output, every = _ctc_output(graph, interface), interface.subsample
    chunk = chunk or _CHUNK + -_CHUNK % every
    if chunk % every:
        raise InputError(f"{option('chunk_size', chunk)}: the model subsamples; give a multiple of {every}")
    frontend = _matching_frontend(graph.schema[FEATURES])
    # The delayed rows must come out, and sherpa-onnx holds a chunk back until a frame follows it.
    tail = round((interface.delay * every + chunk + 3) * frontend.frame_shift)
    rate, bins = frontend.sample_rate or 0, frontend.mel_bins
    facts = {"sample_rate": rate, "feature_dim": bins, "tail_padding_ms": tail}
    facts |= {"delay": interface.delay, "subsampling_factor": every}
    model = _build(job, output, chunk, facts)
    difference = _check(model, job.runtime, output)
    with open_output(tokens) as file:  # so that it appears only if the model does
        file.write(_tokens(graph.schema[graph.outputs[output].stream]).encode())
        job.write(model, path, difference)
    log.info(
        "load it as zipformer2_ctc, with tokens=%s, sample_rate=%d and feature_dim=%d", tokens, rate, bins
    )
    log.info("end each stream with at least %d ms of zeros, which bring out its last words", tail)
    return difference
