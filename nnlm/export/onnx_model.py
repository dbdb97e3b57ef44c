"""Plain ONNX files: the signature and the metadata, which docs/reference/export.md describes."""

import json
from pathlib import Path
from typing import Any

from nnlm.data.corpus.schema import TOKENS
from nnlm.export.onnx_check import check_onnx
from nnlm.export.onnx_graph import Translation
from nnlm.export.onnx_job import Job
from nnlm.export.onnx_scope import Main
from nnlm.export.onnx_streams import Interface
from nnlm.network.graph import Graph


def export_onnx(job: Job, path: Path) -> None:
    graph = job.graph
    interface = Interface(graph)
    main = Main(stateful=interface.streaming)
    network = Translation(main, graph, job.parameters, interface.declare(main))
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
    metadata["mode"] = job.config.training.mode
    if frontend := next(iter(interface.streams.values())).frontend:
        metadata["frontend"] = frontend
    model = main.finish(metadata, job.int8)
    job.write(model, path, check_onnx(model, job.runtime))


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
