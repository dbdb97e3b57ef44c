"""The config as a JSON Schema, with the shorthands that the reader accepts."""

from typing import Any

from nnlm.config.run import Config
from nnlm.data.augment import settings as augment
from nnlm.layers.registry import layer_types

_PATH = {"type": "string"}
_DEFAULT_TYPES = ("AdamW", "Decay", "BlockUse", "Clipping", "UnitSettings")  # whose `type` may be left out


def _allow(properties: dict[str, Any], key: str, shorthand: dict[str, Any]) -> None:
    properties[key] = {"anyOf": [properties[key], shorthand]}


def _add_layers(parts: dict[str, Any]) -> None:
    """Let an entry be any of the layer types, also those of other packages."""
    choices = []
    for kind in layer_types():
        own = kind.model_json_schema()
        parts |= own.pop("$defs", {}) | parts
        name = f"{kind.__module__}.{kind.__name__}" if kind.__name__ in parts else kind.__name__
        parts[name] = own
        choices.append({"$ref": f"#/$defs/{name}"})
    parts["Entry"] = {"oneOf": choices}


def config_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    parts = schema["$defs"]
    _add_layers(parts)

    def type_names(*kinds: str) -> dict[str, Any]:
        fields = [parts[kind]["properties"]["type"] for kind in kinds]
        return {"enum": [name for field in fields for name in field.get("enum") or [field["const"]]]}

    for name, part in parts.items():
        properties = part.get("properties", {})
        if "from" in properties:
            _allow(properties, "from", {"type": "string"})
        if "type" in properties and name not in _DEFAULT_TYPES:
            part["required"] = sorted({"type", *part.get("required", ())})
    training = parts["TrainingSettings"]["properties"]
    _allow(training, "optimizer", type_names("Sgd", "AdamW", "Muon", "Rprop"))
    _allow(training, "schedule", type_names("Constant", "Decay", "Newbob"))
    _allow(training, "clip", type_names("Clipping"))
    training["init_from"] = schema["properties"]["init_from"]
    _allow(parts["DataSettings"]["properties"], "units", type_names("UnitSettings"))
    for name in vars(augment).keys() & parts.keys():
        for key, field in list(parts[name].get("properties", {}).items()):
            if "prefixItems" in field:  # one number may stand for a range
                _allow(parts[name]["properties"], key, field["prefixItems"][0])
    _allow(parts, "TrainingCorpus", _PATH)
    _allow(parts["Fofe"]["properties"], "alpha", parts["Fofe"]["properties"]["alpha"]["items"])
    _allow(schema["properties"], "model", _PATH)
    sources: list[Any] = [{"required": [key]} for key in ("model", "init_from")]
    sources.append({"required": ["training"], "properties": {"training": sources[1]}})
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "nnlm config"}
    return schema | header | {"required": ["data"], "anyOf": sources}
