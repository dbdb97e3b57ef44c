"""safetensors: the parameters under their names, with the config and what is known of streams as metadata."""

import json
from pathlib import Path

from nnlm.errors import import_extra
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.stream_metadata import stream_metadata
from nnlm.outputs import open_output


def export_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    safetensors = import_extra("safetensors.numpy", "export")
    metadata = {"config": json.dumps(checkpoint.config.plain())} | stream_metadata(checkpoint.graph.schema)
    with open_output(path) as file:
        file.write(safetensors.save(dict(checkpoint.parameters), metadata))
