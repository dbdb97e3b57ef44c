"""What `init_from` names: a checkpoint, or a safetensors file with nnlm's parameter names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, final

from nnlm.backend.device import HostArray
from nnlm.config.model import ModelSettings
from nnlm.config.run import Config
from nnlm.data.batching.aligned import Needs
from nnlm.data.corpus.schema import TARGETS, Schema
from nnlm.errors import InputError
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, read_tensors, saved_config
from nnlm.layers.output import Output
from nnlm.network.checkpoint import Checkpoint, load_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.model_files import read_streams


@final
@dataclass(frozen=True)
class Outline:
    """As much of a `Graph` as a file of weights tells. Its schema may lack any stream."""

    schema: Schema
    needs: Needs
    outputs: Sequence[str]  # all layers that have weights, since any may be an output


@final
@dataclass(frozen=True)
class OutsideWeights:
    graph: Outline
    parameters: Mapping[str, HostArray]
    streamed: bool  # whether it was trained in that mode


SourceModel: TypeAlias = Checkpoint | OutsideWeights
SourceGraph: TypeAlias = Graph | Outline


def is_streamed(source: SourceModel) -> bool:
    if isinstance(source, OutsideWeights):
        return source.streamed
    return source.config.training.mode == "streamed"


def load_source(config: Config) -> SourceModel | None:
    if not config.init_from:
        return None
    if is_tensor_file(config.init_from):
        return _load_weights(config.init_from, config.model)
    return load_checkpoint(config.init_from)


def _load_weights(path: Path, model: ModelSettings) -> OutsideWeights:
    metadata, parameters = read_metadata(path), read_tensors(path)
    config = saved_config(metadata)
    try:
        schema = read_streams(metadata)
    except ValueError as error:
        raise InputError(f"init_from: {path}, in its metadata: {error}") from None
    entries = [entry for each in (model.layers, *model.blocks.values()) for entry in each]
    targets = [entry.target or TARGETS for entry in entries if isinstance(entry, Output)]
    needs = Needs(inputs=[name for name in schema if name not in targets], targets=targets)
    layers = [name.rpartition(".")[0] for name in parameters]
    training = config.get("training")
    streamed = isinstance(training, dict) and training.get("mode") == "streamed"
    return OutsideWeights(Outline(schema, needs, layers), parameters, streamed)
