"""Exporting a model: the report, and the way to each format."""

from dataclasses import dataclass
from pathlib import Path
from typing import final

from nnlm.errors import InputError, option, suggest
from nnlm.formats.text import as_one_word
from nnlm.network.checkpoint import Checkpoint, save_tensors, without_paths
from nnlm.outputs import check_suffix, note_input, open_output
from nnlm.report import Report
from nnlm.requests.inference import ExportRequest


@final
@dataclass(frozen=True)
class ExportReport(Report):
    output: str
    format: str
    difference: float | None = None  # for a file that was run: the largest between its outputs and nnlm's
    tokens: str | None = None  # for sherpa-ctc: where the list of tokens is
    delay: float | None = None  # for a detector: the seconds by which its probabilities come late
    state_width: int | None = None  # for silero: its state is [2, batch, this], and Silero's has 128
    window: int | None = None  # for openwakeword: the frames that the file takes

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


def export_model(model: Checkpoint, request: ExportRequest) -> ExportReport:
    output, kind = Path(request.output), request.chosen_format
    data = model.config.data
    for path in *data.paths.values(), data.vocabulary.file:  # word vectors must not replace the training text
        if path and path.is_absolute():
            note_input(path)
    model = without_paths(model)
    if kind == "word2vec":
        check_suffix(output, kind, ".vec", ".txt")
        _export_vectors(model, output, request.layer)
        return ExportReport(str(output), kind)
    if kind == "safetensors":
        check_suffix(output, kind, ".safetensors")
        save_tensors(model, output)
        return ExportReport(str(output), kind)

    if kind == "openwakeword":
        check_suffix(output, kind, ".tflite", ".onnx")
        from nnlm.export.openwakeword import export_openwakeword

        return ExportReport(str(output), kind, **export_openwakeword(model, request)._asdict())

    check_suffix(output, "onnx", ".onnx")
    from nnlm.export import sherpa  # the other formats do without onnx
    from nnlm.export.onnx.model import OnnxJob, export_onnx

    job = OnnxJob(model, request)
    if kind == "silero":
        from nnlm.export.silero import export_silero

        return ExportReport(str(output), kind, **export_silero(job)._asdict())
    if kind == "sherpa-ctc":
        tokens = sherpa.tokens_path(request)
        return ExportReport(str(output), kind, sherpa.export_ctc(job, tokens), str(tokens))
    writers = {"sherpa": sherpa.export_offline_lm, "sherpa-online": sherpa.export_online_lm}
    return ExportReport(str(output), kind, writers.get(kind, export_onnx)(job))
