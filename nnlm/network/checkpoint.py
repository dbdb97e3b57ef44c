"""The checkpoint format, which docs/reference/runs.md describes."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias, final

import h5py
import numpy as np
from pydantic import ValidationError

from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.config.run import Config, VocabularySettings
from nnlm.data.corpus.schema import TOKENS, Schema, StreamSpec
from nnlm.data.text.vocabulary import read_symbols
from nnlm.errors import InputError
from nnlm.hdf5 import read_hdf5, reading, write_hdf5
from nnlm.layers.registry import LayerTypeError, UnknownLayerType
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters

FORMAT, VERSION = "nnlm checkpoint", 3

Tree: TypeAlias = Mapping[str, Any]  # arrays, lists of strings, and further trees


@final
@dataclass(frozen=True)
class Checkpoint:
    config: Config
    graph: Graph
    parameters: Mapping[str, HostArray]
    progress: Mapping[str, Any] = field(default_factory=dict)  # JSON: how far training had come
    training: Tree = field(default_factory=dict)  # the arrays that only resuming needs

    def place(self, ops: Ops) -> Parameters:
        parameters = Parameters(ops, self.graph)
        parameters.write(self.parameters)
        with suppress(TypeError, ValueError):  # there is none, and it will be measured when needed
            mean, deviation = map(float, self.progress.get("ln_z", ()))
            parameters.ln_z = (mean, deviation) if math.isfinite(mean + deviation) else None
        return parameters


def checkpoint_path(path: Path) -> Path:
    """A run folder means its best model."""
    if not path.is_dir():
        return path
    if not (path / "best.h5").exists():
        started = (path / "last.h5").exists()
        fix = (
            f"no model has been validated; see its train.log, or name {path / 'last.h5'}"
            if started
            else "name a run folder or a file"
        )
        raise InputError(f"{path} has no best.h5; {fix}")
    return path / "best.h5"


def is_checkpoint(path: Path) -> bool:
    with read_hdf5(path, "file") as file, reading(str(path)):
        return str(file.attrs.get("format")) == FORMAT


def _saved_fields(spec: StreamSpec) -> dict[str, Any]:
    return {f.name: value for f in fields(spec) if (value := getattr(spec, f.name)) is not None}


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    streams = {name: _saved_fields(spec) for name, spec in checkpoint.graph.schema.items()}
    with write_hdf5(path) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        file["config"] = json.dumps(checkpoint.config.plain())
        file["progress"] = json.dumps(checkpoint.progress)
        _write(
            file, {"streams": streams, "parameters": checkpoint.parameters, "training": checkpoint.training}
        )


def parse_config(text: str, path: Path) -> Config:
    """Read a model's saved config. Damage is a ValueError, and a missing layer type a LayerTypeError."""
    try:
        return Config.model_validate(json.loads(text))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, UnknownLayerType):
            raise LayerTypeError(
                f"{path} has a layer of the unknown type '{error['input']}'; install the package that "
                "provides it, or in Python define its class first"
            ) from None
        if isinstance(cause, LayerTypeError):
            raise cause from None
        raise ValueError(f"'config', {'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def check_parameters(graph: Graph, parameters: Mapping[str, Any]) -> None:
    for name, spec in graph.parameters.items():
        if np.shape(parameters.get(name, ())) != spec.shape or not np.isfinite(parameters[name]).all():
            raise ValueError(f"'{name}' is not an array of finite numbers with shape {spec.shape}")


def load_checkpoint(path: Path, training: bool = False) -> Checkpoint:
    path = checkpoint_path(path)
    with read_hdf5(path, "checkpoint") as file, reading(f"the checkpoint {path}"):
        if str(file.attrs.get("format")) != FORMAT:
            raise InputError(
                f"{path} is not an nnlm checkpoint; give a run folder, or its best.h5 or last.h5"
            )
        if (version := file.attrs["version"]) not in range(1, VERSION + 1):
            raise InputError(
                f"{path} has format version {version}, and this nnlm reads up to {VERSION}; upgrade nnlm"
            )
        config = parse_config(file["config"][()], path)
        schema: Schema = {name: StreamSpec(**parts) for name, parts in _read(file["streams"]).items()}
        for name, stream in schema.items():
            if (stream.vocabulary or name == TOKENS) and len(stream.vocabulary or ()) != stream.width:
                raise ValueError(f"'{name}' lacks a vocabulary of {stream.width} symbols")
            for values in (stream.counts, stream.shift, stream.scale, stream.span):
                if values is not None and (
                    np.shape(values) != (stream.width,) or not np.isfinite(values).all()
                ):
                    raise ValueError(f"the statistics of '{name}' are not {stream.width} finite numbers")
        graph = Graph(config.model, schema)
        parameters = _read(file["parameters"])
        check_parameters(graph, parameters)
        progress = dict(json.loads(file["progress"][()]))
        if not training:
            return Checkpoint(config, graph, parameters, progress)
        _migrate(config, progress)
        return Checkpoint(config, graph, parameters, progress, _read(file["training"]))


def vocabulary_digest(settings: VocabularySettings) -> str:
    """Hash the rule that chooses words. A resumed run may have lost the source that it was applied to."""
    listed = read_symbols(settings.file) if settings.file else None
    rule = [settings.size, settings.min_count, settings.extend, listed]
    return hashlib.sha256(json.dumps(rule).encode()).hexdigest()


def _migrate(config: Config, progress: dict[str, Any]) -> None:
    """Add what resuming needs and earlier versions did not save. Their other missing keys have defaults."""
    digests, words = progress.get("digests", {}), config.data.vocabulary
    if config.init_from and words.chooses_words and "vocabulary" not in digests:
        digests["vocabulary"] = vocabulary_digest(words)


def _write(group: h5py.Group, tree: Tree) -> None:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            _write(group.create_group(name), value)
        elif isinstance(value, list | str):
            group.create_dataset(name, data=value, dtype=h5py.string_dtype())
        else:
            group.create_dataset(name, data=value, fletcher32=np.ndim(value) > 0 and np.size(value) > 0)


def _read(item: Any, seen: set[Any] | None = None) -> Any:
    seen = set() if seen is None else seen
    if item in seen:  # links could make a small file endless
        raise ValueError(f"it has a second link to one item, '{item.name}'")
    seen.add(item)
    if isinstance(item, h5py.Group):
        return {name: _read(item[name], seen) for name in item}
    if h5py.check_string_dtype(item.dtype):
        return [word.decode() for word in item[()]] if item.ndim else item[()].decode()
    return item[()] if item.ndim else item[()].item()
