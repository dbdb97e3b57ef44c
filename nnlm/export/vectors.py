"""An embedding in word2vec's text format."""

from pathlib import Path

from nnlm.errors import InputError, suggest
from nnlm.formats.text import as_one_word
from nnlm.network.checkpoint import Checkpoint
from nnlm.outputs import open_output


def export_vectors(checkpoint: Checkpoint, path: Path, layer: str | None) -> None:
    graph = checkpoint.graph
    embeddings = graph.embeddings
    if not embeddings:
        raise InputError("the model has no embedding, and so no word vectors; export ONNX or safetensors")
    if layer is None and len(embeddings) > 1:
        raise InputError(
            f"the model has several embeddings; give --layer with one of: {', '.join(embeddings)}"
        )
    if layer is not None and layer not in embeddings:
        raise InputError(f"--layer: there is no embedding '{layer}'; {suggest(layer, embeddings)}")
    layer = layer or next(iter(embeddings))
    table = checkpoint.parameters[embeddings[layer]]
    symbols = graph.schema[graph.nodes[layer].sources[0].name].symbols
    with open_output(path) as file:
        file.write(f"{len(table)} {table.shape[1]}\n".encode())
        for symbol, row in zip(symbols, table, strict=True):
            file.write(f"{as_one_word(symbol)} {' '.join(map(str, row))}\n".encode())
