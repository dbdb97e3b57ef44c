"""The files in which a model is handed on: a checkpoint, or safetensors. Neither says where its data lay.

In safetensors' metadata, each fact of a stream is a JSON value under `STREAM.FACT`, or for text under `FACT`.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, final

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, ValidationError

from nnlm.config.run import FEWEST_STEPS, Config, DataSettings
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, StreamSpec
from nnlm.data.speech.frontend import Frontend
from nnlm.data.text.units import UnitKind, Units
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError, import_extra
from nnlm.files import format_suffix
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, read_tensors, saved_config
from nnlm.formats.text import END, UNKNOWN
from nnlm.hdf5 import stated_format
from nnlm.layers.registry import LayerTypeError
from nnlm.network.checkpoint import (
    Checkpoint,
    check_parameters,
    load_checkpoint,
    parse_config,
    save_checkpoint,
)
from nnlm.network.graph import Graph
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix, open_output
from nnlm.settings import Count, Natural

_FLAGS = "missing", "per_sequence"  # of a stream; `init_from` learns them from its new data instead
_Sizes = list[Annotated[FiniteFloat, Field(gt=0)]]
_Neighbours = Annotated[Natural, Field(le=1000)]
_BY_COLUMN = ("vocabulary", "counts", "columns", "shift", "scale", "span")

log = logging.getLogger(__name__)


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
    # Exports from before `progress` do not say which streams have gaps or one label. Text has neither.
    is_only_text = [key for key in metadata if key.endswith("width")] == ["width"]
    if not saved_config(metadata) or not ("progress" in metadata or is_only_text):
        raise InputError(
            f"{path} holds weights, but not all that a model needs; export its checkpoint again, "
            "or name it as init_from in a config"
        )
    try:
        return _checkpoint_of(parse_config(metadata["config"], path), metadata, parameters)
    except LayerTypeError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or from a later nnlm ({error}); export it again") from None


def _checkpoint_of(config: Config, metadata: Mapping[str, str], parameters: Mapping[str, Any]) -> Checkpoint:
    schema = {}
    for name, stream in sorted(read_streams(metadata).items()):
        flags: dict[str, Any] = {flag: metadata.get(f"{name}.{flag}") == "true" for flag in _FLAGS}
        schema[name] = replace(stream, **flags)
    graph = Graph(config.model, schema)
    check_parameters(graph, parameters)
    return Checkpoint(config, graph, parameters, dict(json.loads(metadata.get("progress", "{}"))))


@final
class _Facts(BaseModel):
    """What a file may say of one stream. All but the last two are fields of `StreamSpec`."""

    width: Count | None = None
    vocabulary: list[str] | None = None
    counts: list[Annotated[Natural, Field(lt=1 << 62)]] | None = None
    columns: list[str] | None = None
    shift: list[FiniteFloat] | None = None
    scale: _Sizes | None = None
    span: _Sizes | None = None
    frontend: dict[str, Any] | None = None
    splice_left: _Neighbours = 0
    splice_right: _Neighbours = 0
    subsample: Count = 1
    backward: StrictBool = False
    units: UnitKind = "words"
    unknown: str = UNKNOWN


def _key(stream: str, fact: str) -> str:
    return fact if stream == TOKENS else f"{stream}.{fact}"


def stream_metadata(schema: Schema) -> dict[str, str]:
    metadata = {}
    for name, spec in schema.items():
        for fact in (field.name for field in fields(spec) if field.name in _Facts.model_fields):
            value = getattr(spec, fact)
            value = value.tolist() if isinstance(value, np.ndarray) else value
            if value != _Facts.model_fields[fact].default:
                metadata[_key(name, fact)] = value if fact == "frontend" else json.dumps(value)
    if tokens := schema.get(TOKENS):
        metadata |= {"units": json.dumps(tokens.units.kind), "unknown": json.dumps(tokens.units.unknown)}
    return metadata


def _migrated_export(metadata: Mapping[str, str]) -> Mapping[str, str]:
    """Add the direction and the splicing, which the first exports state only in their config."""
    if "progress" in metadata or "data" not in (config := saved_config(dict(metadata))):
        return metadata
    try:
        data = DataSettings.model_validate(config["data"])
    except ValidationError as invalid:
        raise ValueError(f"'config', data: {invalid.errors()[0]['msg']}") from None
    facts: dict[str, int] = {"backward": data.reverse}
    if data.splice.left or data.splice.right or data.subsample > 1:
        facts["features.splice_left"], facts["features.splice_right"] = data.splice.left, data.splice.right
        facts["features.subsample"] = data.subsample
    return {key: json.dumps(value) for key, value in facts.items()} | dict(metadata)


def read_streams(metadata: Mapping[str, str]) -> dict[str, StreamSpec]:
    """The streams that the metadata describes. A mistake in it is a ValueError.

    A width of 0 is one that it leaves open.
    """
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
    counts = facts.counts or ([1] * width if facts.vocabulary else None)
    return StreamSpec(
        width,
        vocabulary=facts.vocabulary,
        counts=np.array(counts, np.int64) if counts else None,
        columns=facts.columns,
        shift=np.array(facts.shift) if facts.shift else None,
        scale=np.array(facts.scale) if facts.scale else None,
        span=np.array(facts.span) if facts.span else None,
        frontend=_frontend(name, facts),
        splice_left=facts.splice_left,
        splice_right=facts.splice_right,
        subsample=facts.subsample,
        backward=facts.backward,
    )


def _width(name: str, facts: _Facts) -> int:
    widths = {fact: len(values) for fact in _BY_COLUMN if (values := getattr(facts, fact)) is not None}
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
    is_own = frontend.model_fields_set >= Frontend.model_fields.keys() - {"round_samples"}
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
