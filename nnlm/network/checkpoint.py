"""The two kinds of file that hold a model: a checkpoint (docs/reference/runs.md), and safetensors.

In safetensors' metadata, each fact of a stream is a JSON value under `STREAM.FACT`, or for text under `FACT`.
"""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias, final

import h5py
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, ValidationError

from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.builtin import located
from nnlm.config.run import FEWEST_STEPS, Config, DataSettings
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, StreamSpec
from nnlm.data.speech.frontend import Frontend
from nnlm.data.text.units import UnitKind, Units
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError, import_extra
from nnlm.files import format_suffix
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, read_tensors, saved_config
from nnlm.formats.text import END, UNKNOWN
from nnlm.hdf5 import read_hdf5, reading, stated_format, write_hdf5
from nnlm.layers.registry import LayerTypeError, UnknownLayerType
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix, open_output
from nnlm.settings import Count, Natural

FORMAT, VERSION = "nnlm checkpoint", 4

NestedArrays: TypeAlias = Mapping[str, Any]  # arrays, lists of strings, and further trees
_Sizes = list[Annotated[FiniteFloat, Field(gt=0)]]
_Neighbours = Annotated[Natural, Field(le=1000)]
_STATISTICS = "counts", "shift", "scale", "span"  # of a stream: arrays with a number for each column

log = logging.getLogger(__name__)


@final
@dataclass(frozen=True)
class Checkpoint:
    config: Config
    graph: Graph
    parameters: Mapping[str, HostArray]
    progress: Mapping[str, Any] = field(default_factory=dict)  # JSON: how far training had come
    training: NestedArrays = field(default_factory=dict)  # the arrays that only resuming needs

    def place(self, ops: Ops) -> Parameters:
        parameters = Parameters(ops, self.graph)
        parameters.write(self.parameters)
        with suppress(TypeError, ValueError):  # there is none, and it will be measured when needed
            mean, deviation = map(float, self.progress.get("ln_z", ()))
            parameters.ln_z = (mean, deviation) if math.isfinite(mean + deviation) else None
        return parameters


def checkpoint_path(path: Path) -> Path:
    """Return the file that a path stands for. A run folder means its best model."""
    if not (path := located(path)).is_dir():
        return path
    if not (path / "best.h5").exists():
        fix = "name a run folder or a file"
        if (path / "last.h5").exists():
            fix = f"no model has been validated; see its train.log, or name {path / 'last.h5'}"
        elif (path / "run").is_dir():
            fix = f"did you mean {path / 'run'}?"
        raise InputError(f"{path} has no best.h5; {fix}")
    return path / "best.h5"


def is_checkpoint(path: Path) -> bool:
    with read_hdf5(path, "file") as file, reading(str(path)):
        return str(file.attrs.get("format")) == FORMAT


def _facts(spec: StreamSpec) -> dict[str, Any]:
    """Return what either kind of file says of a stream."""
    return {f.name: value for f in fields(spec) if (value := getattr(spec, f.name)) is not None}


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    streams = {name: _facts(spec) for name, spec in checkpoint.graph.schema.items()}
    with write_hdf5(path) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        file["config"] = json.dumps(checkpoint.config.plain())
        file["progress"] = json.dumps(checkpoint.progress)
        _write(file, {"streams": streams, "parameters": checkpoint.parameters})
        _write(file, {"training": checkpoint.training})


def _parse_config(text: str, path: Path) -> Config:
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


def _checked(config: Config, schema: Schema, parameters: Mapping[str, Any], progress: str) -> Checkpoint:
    """Put together what a file holds. Parts that do not fit each other are a ValueError."""
    for name, stream in schema.items():
        if (stream.vocabulary or name == TOKENS) and len(stream.vocabulary or ()) != stream.width:
            raise ValueError(f"'{name}' lacks a vocabulary of {stream.width} symbols")
        for values in (stream.counts, stream.shift, stream.scale, stream.span):
            if values is not None and not _is_finite_array(values, (stream.width,)):
                raise ValueError(f"the statistics of '{name}' are not {stream.width} finite numbers")
    graph = Graph(config.model, schema)
    for name, spec in graph.parameters.items():
        if not _is_finite_array(parameters.get(name, ()), spec.shape):
            raise ValueError(f"'{name}' is not an array of finite numbers with shape {spec.shape}")
    return Checkpoint(config, graph, parameters, dict(json.loads(progress)))


def _is_finite_array(values: Any, shape: tuple[int, ...]) -> bool:
    return np.shape(values) == shape and bool(np.isfinite(values).all())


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
        config = _parse_config(file["config"][()], path)
        schema = {name: StreamSpec(**facts) for name, facts in _read(file["streams"]).items()}
        checkpoint = _checked(config, schema, _read(file["parameters"]), file["progress"][()])
        return replace(checkpoint, training=_read(file["training"])) if training else checkpoint


def _write(group: h5py.Group, tree: NestedArrays) -> None:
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


def _file_names(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _file_names(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(_file_names, settings))
    return Path(settings.name) if isinstance(settings, Path) else settings


def without_paths(checkpoint: Checkpoint) -> Checkpoint:
    """Cut each path in the config down to its file's name, and remove those in SentencePiece models."""
    config = Config.model_validate(_file_names(checkpoint.config.model_dump(by_alias=True)))
    schema = {
        name: replace(spec, frontend=spec.units.without_paths().frontend)
        if json.loads(spec.frontend or "{}").get("units") == "sentencepiece"
        else spec
        for name, spec in checkpoint.graph.schema.items()
    }
    return replace(checkpoint, config=config, graph=Graph(config.model, schema))


def save_model(checkpoint: Checkpoint, path: Path) -> None:
    """Write a model without paths: as safetensors if the suffix says so, and otherwise as a checkpoint."""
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
    """Write the parameters under their names, and all else as metadata."""
    safetensors = import_extra("safetensors.numpy", "export")
    metadata = {"config": json.dumps(checkpoint.config.plain()), "progress": json.dumps(checkpoint.progress)}
    for name, spec in checkpoint.graph.schema.items():
        for fact, value in _facts(spec).items():
            value = value.tolist() if fact in _STATISTICS else value
            if value != _Facts.model_fields[fact].default:
                metadata[_key(name, fact)] = value if fact == "frontend" else json.dumps(value)
        if name == TOKENS:
            metadata |= {"units": json.dumps(spec.units.kind), "unknown": json.dumps(spec.units.unknown)}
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
    """Read a model from a run folder, a checkpoint or nnlm's own safetensors."""
    if not is_tensor_file(path := located(path)):
        checkpoint = load_checkpoint(path)
        _warn_of_failure(checkpoint, path)
        return checkpoint
    metadata, parameters = read_metadata(path), read_tensors(path)
    # Exports from before `progress` do not say which streams have gaps or one label. Text has neither.
    is_only_text = [key for key in metadata if key.endswith("width")] == ["width"]
    if not saved_config(metadata) or not ("progress" in metadata or is_only_text):
        raise InputError(
            f"{path} holds weights, but not all that a model needs; export its checkpoint again, "
            "or name it as init_from in a config"
        )
    try:
        config, schema = _parse_config(metadata["config"], path), dict(sorted(read_streams(metadata).items()))
        return _checked(config, schema, parameters, metadata.get("progress", "{}"))
    except LayerTypeError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or from a later nnlm ({error}); export it again") from None


@final
class _Facts(BaseModel):
    """What safetensors may say of one stream. All but the last two are fields of `StreamSpec`."""

    width: Count | None = None
    vocabulary: list[str] | None = None
    counts: list[Annotated[Natural, Field(lt=1 << 62)]] | None = None
    columns: list[str] | None = None
    shift: list[FiniteFloat] | None = None
    scale: _Sizes | None = None
    span: _Sizes | None = None
    missing: StrictBool = False
    per_sequence: StrictBool = False
    frontend: dict[str, Any] | None = None
    splice_left: _Neighbours = 0
    splice_right: _Neighbours = 0
    subsample: Count = 1
    backward: StrictBool = False
    units: UnitKind = "words"
    unknown: str = UNKNOWN


def _key(stream: str, fact: str) -> str:
    return fact if stream == TOKENS else f"{stream}.{fact}"


def _migrated_export(metadata: dict[str, str]) -> dict[str, str]:
    """Add the direction and the splicing, which the first exports state only in their config."""
    if "progress" in metadata or "data" not in (config := saved_config(metadata)):
        return metadata
    try:
        data = DataSettings.model_validate(config["data"])
    except ValidationError as invalid:
        raise ValueError(f"'config', data: {invalid.errors()[0]['msg']}") from None
    facts: dict[str, int] = {"backward": data.reverse}
    if data.splice.left or data.splice.right or data.subsample > 1:
        facts["features.splice_left"], facts["features.splice_right"] = data.splice.left, data.splice.right
        facts["features.subsample"] = data.subsample
    return {key: json.dumps(value) for key, value in facts.items()} | metadata


def read_streams(metadata: dict[str, str]) -> dict[str, StreamSpec]:
    """Return the streams that metadata describes, with a width of 0 if it says none, or raise ValueError."""
    stated: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, text in _migrated_export(metadata).items():
        name, _, fact = key.rpartition(".")
        if fact in _Facts.model_fields and (name or "vocabulary" in metadata):
            try:
                stated[name or TOKENS][fact] = json.loads(text)
            except ValueError:
                raise ValueError(f"'{key}' is not JSON") from None
    return {name: _spec(name, facts) for name, facts in stated.items()}


def _spec(name: str, stated: dict[str, Any]) -> StreamSpec:
    try:
        facts = _Facts.model_validate(stated)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = error["msg"].removeprefix("Input ")
        raise ValueError(f"'{_key(name, str(error['loc'][0]))}': {error['input']!r:.60} {cause}") from None
    if (facts.shift is None) != (facts.scale is None):
        raise ValueError(f"give both '{_key(name, 'shift')}' and '{_key(name, 'scale')}'")
    if repeated := repeated_word(facts.vocabulary or []):
        raise ValueError(f"'{_key(name, 'vocabulary')}' has '{repeated}' twice")
    width = _width(name, facts)
    if facts.vocabulary and not facts.counts:
        facts.counts = [1] * width
    values = {each.name: getattr(facts, each.name) for each in fields(StreamSpec)}
    values |= {fact: np.array(values[fact]) for fact in _STATISTICS if values[fact]}
    values.update(width=width, frontend=_frontend(name, facts))
    return StreamSpec(**values)


def _width(name: str, facts: _Facts) -> int:
    by_column = "vocabulary", "columns", *_STATISTICS
    widths = {fact: len(values) for fact in by_column if (values := getattr(facts, fact)) is not None}
    if facts.width:
        widths["width"] = facts.width
    if len(set(widths.values())) > 1 or 0 in widths.values():
        found = ", ".join(f"{width} by '{_key(name, fact)}'" for fact, width in widths.items())
        raise ValueError(f"'{name}' needs one width above zero, and has {found}")
    return max(widths.values(), default=0)


def _frontend(name: str, facts: _Facts) -> str | None:
    stated = json.dumps(facts.frontend) if facts.frontend else None
    if name == TOKENS:
        return _text_units(facts, stated).frontend
    if name != FEATURES or not stated:
        return stated
    try:
        frontend = Frontend.model_validate_json(stated)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = error["loc"][0] if error["loc"] else error["ctx"]["key"]
        raise ValueError(f"'features.frontend', {key}: {error['msg']}") from None
    if not frontend.sample_rate:
        raise ValueError("'features.frontend' lacks its sample_rate")
    # nnlm's exports state every setting. Weights from elsewhere were trained on 16-bit audio.
    is_own = frontend.model_fields_set >= frontend.model_dump().keys() - {"round_samples"}
    if not is_own and "round_samples" not in frontend.model_fields_set:
        frontend = frontend.model_copy(update={"round_samples": True})
    return frontend.model_dump_json()


def _text_units(facts: _Facts, frontend: str | None) -> Units:
    if facts.units == "sentencepiece" and not frontend:
        raise ValueError("it lacks the SentencePiece model; export it again")
    units = Units(frontend) if frontend else Units.of(facts.units, unknown=facts.unknown)
    for word in (END, units.unknown):
        if word not in (facts.vocabulary or ()):
            raise ValueError(f"'vocabulary' lacks {word}")
    return units
