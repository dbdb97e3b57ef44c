"""What `nnlm info` says about a config, a corpus or a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnlm.config.load import load_config
from nnlm.config.run import Config
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.source import is_corpus
from nnlm.errors import InputError
from nnlm.formats.tensor_file import is_tensor_file
from nnlm.network.checkpoint import is_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.model_files import load_model
from nnlm.training.datasets import config_graph
from nnlm.training.source_model import load_source


def describe(path: Path, settings: Sequence[str] = ()) -> dict[str, Any]:
    is_model = path.is_dir() or is_tensor_file(path)
    if not is_model and not is_corpus(path):
        config = load_config(path, settings)
        return {"kind": "config"} | _model(config, config_graph(config, load_source(config)))
    if settings:
        raise InputError(f"--set changes a config, which {path} is not")
    if is_model or is_checkpoint(path):
        checkpoint = load_model(path)
        progress = {key: checkpoint.progress.get(key) for key in ("step", "epoch", "best")}
        return {"kind": "checkpoint"} | progress | _model(checkpoint.config, checkpoint.graph)
    with Corpus(path) as corpus:
        return {"kind": "corpus"} | corpus.describe()


def _model(config: Config, graph: Graph) -> dict[str, Any]:
    loops = [stage.names for stage in graph.stages if stage.loop]
    layers = [
        {
            "name": name,
            "type": node.layer.type,
            "from": list(map(str, node.written)),
            "width": node.width,
            "parameters": sum(
                graph.parameters[p].size for p in node.parameters.values() if graph.owners[p] is node
            ),
            "shapes": {role: list(graph.parameters[p].shape) for role, p in node.parameters.items()},
            "multiply_adds_per_frame": node.layer.multiply_adds(graph.sizing(node)),
            "loop": next((number for number, loop in enumerate(loops, 1) if name in loop), None),
        }
        for name, node in graph.nodes.items()
        if not node.implied_by
    ]
    return {
        "mode": config.training.mode,
        "vocabulary_size": graph.schema[TOKENS].width if TOKENS in graph.schema else None,
        "units": graph.schema[TOKENS].units.kind if TOKENS in graph.schema else None,
        "unknown_word": graph.schema[TOKENS].units.unknown if TOKENS in graph.schema else None,
        "parameters": graph.parameter_count,
        "multiply_adds_per_frame": graph.multiply_adds,
        "latency_frames": "whole sequence" if graph.latency is None else graph.latency,
        "loops": [[name for name in loop if not graph.nodes[name].implied_by] for loop in loops],
        "layers": layers,
    }
