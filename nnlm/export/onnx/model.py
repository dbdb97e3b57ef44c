"""What all ONNX formats share, and the plain one, whose signature docs/reference/export.md describes."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.ops import Ops
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, option
from nnlm.export.onnx.check import check_onnx, relative_change
from nnlm.export.onnx.int8 import matrices, rounded
from nnlm.export.onnx.scopes import Main
from nnlm.export.onnx.translation import Interface, Translation
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.graph import Graph
from nnlm.outputs import open_output
from nnlm.requests.inference import ExportRequest
from nnlm.runtime.runtime import Runtime

_HARMFUL = 0.05  # of the outputs' spread

log = logging.getLogger(__name__)


def _harmlessly_rounded(checkpoint: Checkpoint, ops: Ops) -> tuple[Checkpoint, str]:
    """Round the matrices, but for those that it harms most. Returns the model, and a line for the log."""
    exact = Runtime(checkpoint.place(ops))

    def change(names: list[str]) -> float:
        return relative_change(exact, Runtime(rounded(checkpoint, names).place(ops)))

    names, kept = matrices(checkpoint), list[str]()
    if (moved := change(names)) > _HARMFUL:
        names.sort(key=lambda name: change([name]))
    while moved > _HARMFUL:
        kept.append(names.pop())
        if not names:
            raise InputError(
                f"rounding any of this model's matrices to int8 moves its outputs by over {_HARMFUL:.0%} "
                f"of their spread; leave out {option('int8')}"
            )
        moved = change(names)
    finding = f"on random input, rounding to int8 moves the outputs by {moved:.1%} of their spread"
    if kept:
        finding += f"; to hold that within {_HARMFUL:.0%}, these stay float32: {', '.join(kept)}"
    return rounded(checkpoint, names), finding


@final
class OnnxJob:
    """One model on its way into an ONNX file. `runtime` is nnlm's side of the check, on the CPU."""

    def __init__(self, checkpoint: Checkpoint, request: ExportRequest) -> None:
        ops, self._rounding = Ops(CpuDevice(1)), ""
        if request.int8:
            checkpoint, self._rounding = _harmlessly_rounded(checkpoint, ops)
        self.request, self.checkpoint = request, checkpoint
        self.runtime = Runtime(checkpoint.place(ops))
        self.graph, self.interface = self.runtime.graph, Interface(self.runtime.graph)

    def translate(self, main: Main, given: Mapping[str, str]) -> Translation:
        return Translation(main, self.graph, self.checkpoint.parameters, given)

    def write(self, model: bytes, difference: float, runner: str = "onnxruntime") -> float:
        """Write a model that has passed its check with this difference, and return the difference."""
        path = Path(self.request.output)
        with open_output(path) as file:
            file.write(model)
        reference = "nnlm with the same rounded weights" if self.request.int8 else "nnlm"
        log.info(
            "%s: checked in %s; the largest difference from %s is %.1e", path, runner, reference, difference
        )
        if self._rounding:
            log.info("%s", self._rounding)
        return difference


def export_onnx(job: OnnxJob) -> float:
    graph, interface = job.graph, job.interface
    main = Main(stateful=interface.streaming)
    network = job.translate(main, interface.declare(main))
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
    metadata["mode"] = job.checkpoint.config.training.mode
    if frontend := next(iter(interface.streams.values())).frontend:
        metadata |= {"frontend": frontend, "mode": "unordered"}  # each recording starts afresh
    model = main.finish(metadata, job.request.int8)
    return job.write(model, check_onnx(model, job.runtime))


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
            if spec.units.cleans:
                names[f"{prefix}text"] = spec.units.text.plain()
            if spec.backward:
                names[f"{prefix}backward"] = True
        elif stream in graph.needs.transcripts:
            names[f"{prefix}units"] = spec.transcript_units.kind
            if spec.transcript_units.model:
                names[f"{prefix}sentencepiece"] = spec.transcript_units.model
        if spec.columns:
            names[f"{prefix}columns"] = spec.columns
    return names
