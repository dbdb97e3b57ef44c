"""The files in which a model is handed on: a checkpoint, or safetensors. Neither says where its data lay."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nnlm.config.run import FEWEST_STEPS, Config
from nnlm.errors import InputError, import_extra
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, read_tensors, saved_config
from nnlm.hdf5 import stated_format
from nnlm.network.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from nnlm.network.graph import Graph
from nnlm.network.stream_metadata import read_streams, stream_metadata
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix, format_suffix, open_output

log = logging.getLogger(__name__)

_FLAGS = "missing", "per_sequence"  # of a stream; `init_from` learns them from its new data instead


def _file_names(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _file_names(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(_file_names, settings))
    return Path(settings.name) if isinstance(settings, Path) else settings


def without_paths(checkpoint: Checkpoint) -> Checkpoint:
    """Each file in its config keeps only its own name, and SentencePiece models name none."""
    config = Config.model_validate(_file_names(checkpoint.config.model_dump(by_alias=True)))
    schema = {
        name: replace(spec, frontend=spec.units.without_paths().frontend)
        if json.loads(spec.frontend or "{}").get("units") == "sentencepiece"
        else spec
        for name, spec in checkpoint.graph.schema.items()
    }
    return replace(checkpoint, config=config, graph=Graph(config.model, schema))


def save_model(checkpoint: Checkpoint, path: Path) -> None:
    """As safetensors if the suffix says so, and otherwise as a checkpoint."""
    if format_suffix(path) == ".safetensors":
        save_tensors(without_paths(checkpoint), path)
    else:
        check_suffix(path, "a checkpoint (`nnlm export` writes other formats)", *HDF5)
        check_hdf5_output(path)
        is_resumed_from = path.name == "last.h5" and path.exists() and path.with_name("train.log").exists()
        if is_resumed_from or stated_format(path) == "":
            content = "what a run resumes from" if is_resumed_from else "data"
            raise InputError(f"{path} holds {content}, and would be replaced; give the model another name")
        save_checkpoint(without_paths(checkpoint), path)


def save_tensors(checkpoint: Checkpoint, path: Path) -> None:
    """The parameters under their names, and all else as metadata."""
    safetensors, schema = import_extra("safetensors.numpy", "export"), checkpoint.graph.schema
    facts: dict[str, Any] = {"config": checkpoint.config.plain(), "progress": checkpoint.progress}
    facts |= {f"{name}.{flag}": True for name in schema for flag in _FLAGS if getattr(schema[name], flag)}
    metadata = {key: json.dumps(value) for key, value in facts.items()} | stream_metadata(schema)
    with open_output(path) as file:
        file.write(safetensors.save(dict(checkpoint.parameters), metadata))


def _warn_of_failure(checkpoint: Checkpoint, path: Path) -> None:
    """A failed run leaves its files behind. Trials of a few steps are not expected to have learned."""
    progress = checkpoint.progress
    flaw, step = progress.get("best_flaw"), progress.get("step", 0)
    if progress.get("recoveries") and not progress.get("best_step"):
        flaw = "training diverged before its first validation"
    if flaw and (progress.get("recoveries") or step >= FEWEST_STEPS):
        log.warning("%s has not learned: %s", path, flaw)


def load_model(path: Path) -> Checkpoint:
    """From a run folder, a checkpoint or nnlm's own safetensors."""
    if not is_tensor_file(path):
        checkpoint = load_checkpoint(path)
        _warn_of_failure(checkpoint, path)
        return checkpoint
    metadata, parameters = read_metadata(path), read_tensors(path)
    # An export without `progress` lacks the flags too, which only text does not need.
    is_only_text = [key for key in metadata if key.endswith("width")] == ["width"]
    if not saved_config(metadata) or not ("progress" in metadata or is_only_text):
        raise InputError(
            f"{path} holds weights, but not all that a model needs; export its checkpoint again, "
            "or name it as init_from in a config"
        )
    try:
        return _described(metadata, parameters)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = f"'config', {'.'.join(map(str, error['loc']))}: {error['msg']}"
    except (TypeError, ValueError) as error:
        cause = str(error)
    raise InputError(f"{path} is damaged, or from a later nnlm ({cause}); export it again")


def _described(metadata: Mapping[str, str], parameters: Mapping[str, Any]) -> Checkpoint:
    config, schema = Config.model_validate(json.loads(metadata["config"])), {}
    for name, stream in sorted(read_streams(metadata).items()):
        flags: dict[str, Any] = {flag: metadata.get(f"{name}.{flag}") == "true" for flag in _FLAGS}
        schema[name] = replace(stream, **flags)
    graph = Graph(config.model, schema)
    for name, spec in graph.parameters.items():
        if name not in parameters or parameters[name].shape != spec.shape:
            raise ValueError(f"'{name}' is not an array of shape {spec.shape}")
    return Checkpoint(config, graph, parameters, dict(json.loads(metadata.get("progress", "{}"))))
