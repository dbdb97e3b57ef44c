"""safetensors: the parameters under their names, with the config and what is known of streams as metadata."""

import json
from pathlib import Path

from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import import_extra
from nnlm.network.checkpoint import Checkpoint
from nnlm.outputs import open_output


def export_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    safetensors = import_extra("safetensors.numpy", "export")
    metadata = {"config": json.dumps(checkpoint.config.plain())}
    for name, stream in checkpoint.graph.schema.items():
        for fact in ("vocabulary", "columns", "shift", "scale"):
            if (value := getattr(stream, fact)) is not None:
                metadata[fact if name == TOKENS else f"{name}.{fact}"] = json.dumps(list(value))
    if tokens := checkpoint.graph.schema.get(TOKENS):
        metadata |= {"units": json.dumps(tokens.units.kind), "unknown": json.dumps(tokens.units.unknown)}
    with open_output(path) as file:
        file.write(safetensors.save(dict(checkpoint.parameters), metadata))
