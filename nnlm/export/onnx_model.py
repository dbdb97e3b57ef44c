"""ONNX files: the signatures and the metadata, which docs/export.md describes."""

import json
import logging
from pathlib import Path
from typing import Any

from nnlm.backend.ops import Ops
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError
from nnlm.export.onnx_check import check_onnx, check_sherpa
from nnlm.export.onnx_graph import Translation
from nnlm.export.onnx_scope import Main
from nnlm.export.onnx_streams import Interface
from nnlm.formats.text import END
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.graph import Graph
from nnlm.outputs import open_output
from nnlm.runtime.runtime import Runtime

log = logging.getLogger(__name__)


def export_onnx(checkpoint: Checkpoint, path: Path, ops: Ops) -> None:
    """`ops` runs nnlm's side of the check."""
    graph = checkpoint.graph.for_inference()
    interface = Interface(graph)
    main = Main(stateful=interface.streaming)
    network = Translation(main, graph, checkpoint.parameters, interface.declare(main))
    rows = "time" if interface.subsample == 1 else "subsampled_time"
    for name, layer in interface.outputs.items():
        main.output(name, network.output(layer), ["batch", rows, graph.nodes[layer].width])
    facts = _names(graph, interface) | {
        "state_shapes": main.state_shapes,
        "lookahead": graph.lookahead if interface.streaming else None,
        "latency": graph.latency,
        "delay": interface.delay,
        "subsample": interface.subsample,
    }
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    metadata["mode"] = checkpoint.config.training.mode
    if frontend := next(iter(interface.streams.values())).frontend:
        metadata["frontend"] = frontend
    model = main.finish(metadata)
    _write(model, path, check_onnx(model, Runtime(checkpoint.place(ops))))


def export_sherpa(checkpoint: Checkpoint, path: Path, ops: Ops) -> None:
    graph, main = checkpoint.graph.for_inference(), Main(stateful=False)
    interface = Interface(graph)
    output = next((name for name, layer in graph.outputs.items() if layer.stream == TOKENS), None)
    if not output or [*interface.streams, *interface.initial] != [TOKENS] or graph.lookahead:
        raise InputError("sherpa-onnx takes a causal language model that reads only 'tokens'; use plain ONNX")
    if graph.schema[TOKENS].backward:
        raise InputError("sherpa-onnx takes a forward model, and this one was trained with data.reverse")
    vocabulary = graph.schema[TOKENS].vocabulary or []
    op, end = main.op, vocabulary.index(END)
    x, lengths = main.input("x", ["N", "L"], integer=True), main.input("x_lens", ["N"], integer=True)
    longer = op("Pad", x, [0, 0, 0, 1])
    places = op("Range", 0, op("Gather", op("Shape", longer), 1), 1)
    lengths = op("Unsqueeze", lengths, [1])
    targets = op("Where", op("Less", places, lengths), longer, end)
    tokens = main.cut(op("Pad", targets, [0, 1, 0, 0], end), 0, -1, axis=1)
    log_probs = Translation(main, graph, checkpoint.parameters, {TOKENS: tokens}).output(output)
    scores = op("Squeeze", op("GatherElements", log_probs, op("Unsqueeze", targets, [2]), axis=2), [2])
    scored = op("Where", op("LessOrEqual", places, lengths), scores, 0.0)
    main.output("nll", op("Neg", op("ReduceSum", scored, [1], keepdims=0)), ["N"])
    units = graph.schema[TOKENS].units
    facts = {"vocabulary": vocabulary, "units": units.kind, "unknown": units.unknown}
    model = main.finish({key: json.dumps(value) for key, value in facts.items()})
    _write(model, path, check_sherpa(model, Runtime(checkpoint.place(ops)), output, end))


def _names(graph: Graph, interface: Interface) -> dict[str, Any]:
    """The symbols, units and columns of the first output, and with a prefix those of all other tensors."""
    first, *further = graph.outputs
    outputs = {"": graph.outputs[first]} | {f"{name}.": graph.outputs[name] for name in further}
    streams = {prefix: layer.stream for prefix, layer in outputs.items()}
    streams |= {f"{name}.": name for name in interface.streams if name != streams[""]}
    names: dict[str, Any] = {}
    for prefix, stream in streams.items():
        spec = graph.schema[stream]
        if symbols := outputs[prefix].symbols(graph.schema) if prefix in outputs else spec.vocabulary:
            names[f"{prefix}vocabulary"] = symbols
        if stream == TOKENS:
            names[f"{prefix}units"] = spec.units.kind
            names[f"{prefix}unknown"] = spec.units.unknown
            if spec.backward:
                names[f"{prefix}backward"] = True
        elif stream in graph.needs.transcripts:
            names[f"{prefix}units"] = spec.transcript_units.kind
            if spec.transcript_units.model:
                names[f"{prefix}sentencepiece"] = spec.transcript_units.model
        if spec.columns:
            names[f"{prefix}columns"] = spec.columns
    return names


def _write(model: bytes, path: Path, difference: float) -> None:
    with open_output(path) as file:
        file.write(model)
    log.info("%s: checked in onnxruntime; the largest difference from nnlm is %.1e", path, difference)
