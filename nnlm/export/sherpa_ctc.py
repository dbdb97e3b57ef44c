"""A streaming recognizer for sherpa-onnx, with its list of tokens.

It has the signature of a one-layer Zipformer2 CTC model. Of sherpa-onnx's others, NeMo's gets librosa's
features since version 2, and WeNet's is missing from the C API that phones use.
"""

import json
import logging
from pathlib import Path

import numpy as np

from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.text.units import SPACE
from nnlm.errors import InputError
from nnlm.export.onnx_graph import Translation
from nnlm.export.onnx_job import Job
from nnlm.export.onnx_scope import Main, Shape
from nnlm.export.onnx_streams import Interface
from nnlm.export.sherpa_check import check_ctc
from nnlm.export.sherpa_features import FLOOR, OFFSET, UNDER_FLOOR, matching_frontend
from nnlm.formats.text import as_one_word
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.outputs import open_output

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


def _build(job: Job, output: str, chunk: int, facts: dict[str, int]) -> bytes:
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


def export_ctc(job: Job, path: Path, tokens: Path, chunk: int | None = None) -> None:
    graph = job.graph
    interface = Interface(graph)
    output, every = _ctc_output(graph, interface), interface.subsample
    chunk = chunk or _CHUNK + -_CHUNK % every
    if chunk % every:
        raise InputError(f"--chunk-size {chunk}: the model subsamples, so give a multiple of {every}")
    frontend = matching_frontend(graph.schema[FEATURES])
    # The delayed rows must come out, and sherpa-onnx holds a chunk back until a frame follows it.
    tail = round((interface.delay * every + chunk + 3) * frontend.frame_shift)
    rate, bins = frontend.sample_rate or 0, frontend.mel_bins
    facts = {"sample_rate": rate, "feature_dim": bins, "tail_padding_ms": tail}
    facts |= {"delay": interface.delay, "subsampling_factor": every}
    model = _build(job, output, chunk, facts)
    difference = check_ctc(model, job.runtime, output)
    with open_output(tokens) as file:  # so that it appears only if the model does
        file.write(_tokens(graph.schema[graph.outputs[output].stream]).encode())
        job.write(model, path, difference)
    log.info(
        "load it as zipformer2_ctc, with tokens=%s, sample_rate=%d and feature_dim=%d", tokens, rate, bins
    )
    log.info("end each stream with at least %d ms of zeros, which bring out its last words", tail)
