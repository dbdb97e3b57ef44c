"""A model's streams as safetensors metadata: a JSON value under `STREAM.FACT`, or for text under `FACT`."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, final

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, ValidationError

from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, StreamSpec
from nnlm.data.speech.frontend import Frontend
from nnlm.data.text.units import UnitKind, Units
from nnlm.data.text.vocabulary import repeated_word
from nnlm.formats.text import END, UNKNOWN
from nnlm.settings import Count, Natural

_Sizes = list[Annotated[FiniteFloat, Field(gt=0)]]
_Neighbours = Annotated[Natural, Field(le=1000)]
_BY_COLUMN = ("vocabulary", "counts", "columns", "shift", "scale", "span")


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


def read_streams(metadata: Mapping[str, str]) -> dict[str, StreamSpec]:
    """The streams that the metadata describes. A mistake in it is a ValueError.

    A width of 0 is one that it leaves open.
    """
    stated: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, text in metadata.items():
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
    # nnlm's exports state every setting. Weights from elsewhere have heard 16-bit audio.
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
