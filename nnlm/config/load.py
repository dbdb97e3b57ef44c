"""From a config file and --set options to a checked Config, or to one message about the first mistake."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nnlm.config.run import Config
from nnlm.config.yaml_text import Document, parse_yaml, read_yaml
from nnlm.errors import InputError, suggest

Keys = tuple[str | int, ...]

_PATHS = ("model", "output", "data.train", "data.valid", "data.test", "data.vocabulary.file")


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    for path in _PATHS:
        *parents, last = path.split(".")
        section: Any = data
        for key in parents:
            section = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and type(section.get(last)) in (str, int) and section[last] != "":
            section[last] = os.path.realpath(folder / Path(str(section[last])).expanduser())


def _assign(data: Any, keys: Keys, value: Any, option: str) -> None:
    for depth, key in enumerate(keys):
        last = depth == len(keys) - 1
        if isinstance(data, list) and isinstance(key, int) and -len(data) <= key < len(data):
            pass
        elif not isinstance(data, dict):
            raise InputError(f"--set {option}: '{dotted(keys[:depth])}' has no '{key}'")
        elif data.get(key) is None:
            data[key] = {}
        elif key in ("optimizer", "schedule", "clip") and isinstance(data[key], str):
            data[key] = {"type": data[key]}
        if last:
            data[key] = value  # type: ignore[index]
        data = data[key]  # type: ignore[index]


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _locate(error: ErrorDetails, data: Any) -> Keys:
    """The error's keys, without the names of union members that pydantic puts among them."""
    keys: list[str | int] = []
    for key in error["loc"]:
        if isinstance(data, dict) and key == data.get("type") and error["loc"][-1] != key:
            continue
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            keys.append(key)
            data = data[key]  # type: ignore[index]
    if error["type"] == "missing":
        keys.append(error["loc"][-1])
    elif error["type"] == "unknown_key":
        keys.append(error["ctx"]["key"])
    elif error["type"].startswith("union_tag"):
        keys.append("type")
    return tuple(keys)


def _explain(error: ErrorDetails) -> str:
    kind, context = error["type"], error.get("ctx", {})
    if kind in ("missing", "union_tag_not_found"):
        return "this key is required"
    if kind in ("union_tag_invalid", "literal_error"):
        given = str(context.get("tag", error["input"]))
        valid = re.findall(r"'(\w+)'", context.get("expected_tags") or context["expected"])
        return f"'{given}' is not a choice here; {suggest(given, valid)}"
    if kind == "value_error":
        return str(context["error"])
    if kind == "unknown_key":
        return error["msg"]
    expected = {
        "model_type": "should be a mapping of keys to values",
        "model_attributes_type": "should be a mapping of keys to values",
        "path_type": "should be a path",
        "string_pattern_mismatch": "should be letters, digits, '_' and '-', and start with a letter",
    }.get(kind, error["msg"].removeprefix("Input "))
    return f"{expected} (found {error['input']!r:.60})"


def load_config(path: Path, settings: Sequence[str] = (), output: Path | None = None) -> Config:
    """`settings` are KEY=VALUE, with dotted keys and YAML values. All paths come out absolute."""
    document = read_yaml(path)
    data: dict[str, Any] = document.data
    _anchor_paths(data, path.parent)
    files: list[tuple[Keys, Document]] = [((), document)]
    options: list[tuple[Keys, str]] = []

    def include_model() -> None:
        if isinstance(data.get("model"), str):
            model = read_yaml(Path(data["model"]).absolute())
            data["model"] = model.data
            files.append((("model",), model))

    # A model file is read only once it is known to be the one meant, and before keys inside it are set.
    for option in sorted(settings, key=lambda option: not option.startswith("model=")):
        name, equals, text = option.partition("=")
        if not equals or not name:
            raise InputError(f"--set {option}: write KEY=VALUE, as in --set training.epochs=3")
        if name != "model":
            include_model()
        keys = tuple(
            int(key) if re.fullmatch(r"-?\d+", key) else key for key in re.findall(r"[^.\[\]]+", name)
        )
        verbatim = name in _PATHS and text not in ("", "null") and not text.startswith("{")
        _assign(data, keys, text if verbatim else parse_yaml(text, f"--set {option}").data, option)
        options.append((keys, f"--set {option}"))
    include_model()
    data["output"] = str(output) if output else data.get("output") or f"exp/{path.stem}"
    _anchor_paths(data, Path.cwd())

    try:
        return Config.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        keys = _locate(error, data)
        places = [file.place(keys[len(at) :]) for at, file in files if keys[: len(at)] == at]
        places += [text for at, text in options if keys[: len(at)] == at]
        raise InputError(": ".join(filter(None, (places[-1], dotted(keys), _explain(error))))) from None
