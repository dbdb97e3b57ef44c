"""Exporting a model: the report, and the way to each format."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import final

from nnlm.backend.ops import Ops
from nnlm.errors import InputError, option, suggest
from nnlm.formats.text import as_one_word
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.model_files import save_tensors, without_paths
from nnlm.outputs import check_suffix, is_stream, note_input, open_output
from nnlm.report import Report


@final
@dataclass(frozen=True)
class ExportReport(Report):
    output: str
    format: str
    difference: float | None = None  # for an ONNX file: the largest between onnxruntime's outputs and nnlm's
    tokens: str | None = None  # for sherpa-ctc: where the list of tokens is

    def summary(self) -> str:
        return f"wrote {self.output} as {self.format}"


def _export_vectors(checkpoint: Checkpoint, path: Path, layer: str | None) -> None:
    """Write an embedding in word2vec's text format."""
    graph = checkpoint.graph
    embeddings = graph.embeddings
    if not embeddings:
        raise InputError("the model has no embedding, and so no word vectors; export ONNX or safetensors")
    if layer is None and len(embeddings) > 1:
        raise InputError(
            f"the model has several embeddings; give {option('layer')} with one of: {', '.join(embeddings)}"
        )
    if layer is not None and layer not in embeddings:
        raise InputError(f"{option('layer')}: there is no embedding '{layer}'; {suggest(layer, embeddings)}")
    layer = layer or next(iter(embeddings))
    table = checkpoint.parameters[embeddings[layer]]
    symbols = graph.schema[graph.nodes[layer].sources[0].name].symbols
    with open_output(path) as file:
        file.write(f"{len(table)} {table.shape[1]}\n".encode())
        for symbol, row in zip(symbols, table, strict=True):
            file.write(f"{as_one_word(symbol)} {' '.join(map(str, row))}\n".encode())


def _tokens_path(output: Path, given: Path | None) -> Path:
    if given is None and is_stream(output):
        raise InputError(
            f"sherpa-ctc also writes a list of tokens; with a stream as OUT, give {option('write_tokens')}"
        )
    tokens = given or output.parent / f"{output.stem}.tokens.txt"
    if os.path.realpath(tokens) == os.path.realpath(output):
        raise InputError(f"{option('write_tokens', tokens)} is also OUT; give it another name")
    check_suffix(tokens, "a list of tokens", ".txt")
    return tokens


def export_model(
    model: Checkpoint,
    output: Path,
    kind: str,
    *,
    int8: bool,
    tokens: Path | None,
    chunk_size: int | None,
    layer: str | None,
) -> ExportReport:
    """Write the model in the format `kind`. An ONNX file is checked on the CPU."""
    for path in model.config.data.paths.values():  # word vectors must not replace the training text
        if path.is_absolute():
            note_input(path)
    model = without_paths(model)
    if kind == "word2vec":
        check_suffix(output, kind, ".vec", ".txt")
        _export_vectors(model, output, layer)
        return ExportReport(str(output), kind)
    if kind == "safetensors":
        check_suffix(output, kind, ".safetensors")
        save_tensors(model, output)
        return ExportReport(str(output), kind)

    check_suffix(output, "onnx", ".onnx")
    # The other formats do without onnx.
    from nnlm.backend.cpu.device import CpuDevice
    from nnlm.export.onnx.model import OnnxJob, export_onnx
    from nnlm.export.sherpa.ctc import export_ctc
    from nnlm.export.sherpa.lm import export_offline_lm, export_online_lm

    job = OnnxJob(model, Ops(CpuDevice(1)), int8)
    if kind == "sherpa-ctc":
        tokens = _tokens_path(output, tokens)
        return ExportReport(str(output), kind, export_ctc(job, output, tokens, chunk_size), str(tokens))
    write = {"onnx": export_onnx, "sherpa": export_offline_lm, "sherpa-online": export_online_lm}[kind]
    return ExportReport(str(output), kind, write(job, output))
