"""safetensors: the parameters under their names, with the config and vocabulary as metadata."""

import json
from pathlib import Path

from nnlm.data.schema import TOKENS
from nnlm.errors import import_extra
from nnlm.files import atomic_write
from nnlm.network.checkpoint import Checkpoint


def export_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    safetensors = import_extra("safetensors.numpy", "export")
    metadata = {"config": json.dumps(checkpoint.config.plain())}
    for name, stream in checkpoint.graph.schema.items():
        if stream.vocabulary:
            metadata["vocabulary" if name == TOKENS else f"{name}.vocabulary"] = json.dumps(stream.vocabulary)
    with atomic_write(path) as file:
        file.write(safetensors.save(dict(checkpoint.parameters), metadata))
