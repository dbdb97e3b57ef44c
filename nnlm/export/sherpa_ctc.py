"""A streaming recognizer for sherpa-onnx, in the layout of NeMo's CTC models, with its list of tokens."""

import json
import logging
from pathlib import Path

import numpy as np

from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.text.units import SPACE
from nnlm.errors import InputError
from nnlm.export.onnx_graph import Translation
from nnlm.export.onnx_job import Job
from nnlm.export.onnx_scope import Main
from nnlm.export.onnx_streams import Interface
from nnlm.export.sherpa_check import check_ctc
from nnlm.export.sherpa_features import FLOOR, OFFSET, matching_frontend
from nnlm.formats.text import as_one_word
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.outputs import open_output

_CHUNK = 16  # input frames a call, before rounding up to whole rows
_BLANK, _SPACE = "<blk>", "\u2581"  # as sherpa-onnx spells them
_UNLIKELY = -100.0  # a log-probability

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


def _features(main: Main, given: str) -> str:
    """sherpa-onnx never says that a stream has ended; its users feed zeros. So those are no frames."""
    x = main.op("Transpose", given, perm=[0, 2, 1])
    loudest = main.op("ReduceMax", main.op("Abs", main.op("Sub", x, FLOOR)), axes=[2])
    return main.op("Where", main.op("Less", loudest, 1e-4), np.nan, main.op("Add", x, OFFSET))


def _build(job: Job, output: str, chunk: int, facts: dict[str, int]) -> bytes:
    """All of the state rides in the first cache. The other two are handed back."""
    graph, main, every = job.graph, Main(stateful=True), job.graph.framing.subsample
    classes = graph.nodes[output].width
    main.unpack_state(main.op("Flatten", "cache_last_channel"))
    network = Translation(main, graph, job.parameters, {FEATURES: _features(main, "audio_signal")})
    blank = np.where(np.arange(classes), _UNLIKELY, 0.0)
    log_probs = network.output(output, no_frame=blank)
    state, size = main.pack_state()

    main.input("audio_signal", ["batch", graph.schema[FEATURES].width, "time"])
    main.input("length", ["batch"], integer=True)
    main.output("logprobs", log_probs, ["batch", "rows", classes])
    main.output("encoded_lengths", main.op("Div", "length", every), ["batch"], integer=True)
    caches = {"channel": (main.op("Unsqueeze", state, [1, 2]), size), "time": ("cache_last_time", 1)}
    for name, (value, width) in caches.items():
        main.input(f"cache_last_{name}", ["batch", 1, 1, width])
        main.output(f"cache_last_{name}_next", value, ["batch", 1, 1, width])
        facts = facts | {f"cache_last_{name}_dim{axis}": n for axis, n in enumerate((1, 1, width), 1)}
    counter = main.input("cache_last_channel_len", ["batch"], integer=True)
    main.output("cache_last_channel_next_len", counter, ["batch"], integer=True)

    facts |= {
        "window_size": chunk,
        "chunk_shift": chunk,
        "subsampling_factor": every,
        "vocab_size": classes - 1,
    }
    metadata = {key: str(value) for key, value in facts.items()}
    metadata["vocabulary"] = json.dumps(graph.outputs[output].columns(graph.schema))
    return main.finish(metadata, job.int8)


def export_ctc(job: Job, path: Path, tokens: Path, chunk: int | None = None) -> None:
    graph = job.graph
    interface = Interface(graph)
    output, every = _ctc_output(graph, interface), interface.subsample
    frontend = matching_frontend(graph.schema[FEATURES])
    chunk = chunk or _CHUNK + -_CHUNK % every
    if chunk % every:
        raise InputError(f"--chunk-size {chunk}: the model subsamples, so give a multiple of {every}")
    # The delayed rows must come out, and sherpa-onnx holds a chunk back until a frame follows it.
    tail = round((interface.delay * every + chunk + 3) * frontend.frame_shift)
    rate, bins = frontend.sample_rate or 0, frontend.mel_bins
    facts = {"sample_rate": rate, "feature_dim": bins, "delay": interface.delay, "tail_padding_ms": tail}
    model = _build(job, output, chunk, facts)
    difference = check_ctc(model, job.runtime, output)
    with open_output(tokens) as file:  # so that it appears only if the model does
        file.write(_tokens(graph.schema[graph.outputs[output].stream]).encode())
        job.write(model, path, difference)
    log.info("give sherpa-onnx tokens=%s, sample_rate=%d and feature_dim=%d", tokens, rate, bins)
    log.info("end each stream with at least %d ms of zeros, which bring out its last words", tail)
