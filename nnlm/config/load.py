"""From a config and its overrides to a checked Config, or to one message about the first mistake."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nnlm.builtin import is_builtin, located
from nnlm.config.run import Config
from nnlm.config.yaml_text import Document, as_yaml_values, parse_yaml, read_yaml
from nnlm.errors import InputError, option, suggest
from nnlm.formats.tensor_file import is_tensor_file, read_metadata, saved_config
from nnlm.hdf5 import read_hdf5, reading

_PATH_KEY = re.compile(
    r"model|output|(training\.)?init_from|"
    r"data\.(train(\.-?\d+(\.path)?)?|valid(\.[^.]+)?|test|vocabulary\.file|units\.model|"
    r"augment\.(noise|music|reverb)\.path)"
)
_MOST_KEYS = 4  # in data.train.0.path

Keys = tuple[str | int, ...]

RUN_CONFIG_HEADER = "# Written by nnlm train, with every default filled in.\n"


def _path_entries(section: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, str | int]]:
    """Each path's dotted key, the mapping or list that holds it, and its key there."""
    if not isinstance(section, dict | list) or len(keys) == _MOST_KEYS:
        return
    for last in section if isinstance(section, dict) else range(len(section)):
        value, key = section[last], ".".join((*keys, str(last)))
        is_name = key.endswith("init_from") and is_builtin(value)
        if type(value) in (str, int) and value != "" and _PATH_KEY.fullmatch(key) and not is_name:
            yield key, section, last
        yield from _path_entries(value, (*keys, str(last)))


def _absolute(path: Path) -> str:
    """A link to a file keeps its own name, whose suffix says how to read it."""
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    if path.exists() and not path.is_dir():
        return str(path.absolute())  # a pipe, whose link in /dev/fd leads to no path
    return os.path.realpath(path)


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    for key, section, last in _path_entries(data):
        name = str(section[last])
        if "\0" in name:
            raise InputError(f"{key}: {name!r} holds a NUL character; give the path of a file")
        section[last] = _absolute(folder / os.path.expanduser(name))  # noqa: PTH111


def _move_paths(data: dict[str, Any], folder: Path) -> None:
    """The output is now `folder`. Files that are gone are looked for where the same move would put them."""
    former = data["output"]
    for _, section, last in _path_entries(data):
        moved = Path(os.path.normpath(folder / os.path.relpath(section[last], former)))
        if not Path(section[last]).exists() and moved.exists():
            section[last] = str(moved)
    data["output"] = str(folder)


def _assign(data: Any, keys: Keys, value: Any, place: str) -> Keys:
    """Set a nested key. Returns the keys, with list indices counted from the start."""
    found: list[str | int] = []
    for key in keys:
        if isinstance(data, list) and isinstance(key, int) and -len(data) <= key < len(data):
            key %= len(data)
        elif not isinstance(data, dict):
            raise InputError(f"{place}: '{dotted(found)}' has no '{key}'")
        elif data.get(key) is None:
            data[key] = {}
        elif key in ("optimizer", "schedule", "clip", "units") and isinstance(data[key], str):
            data[key] = {"type": data[key]}
        if found == ["data", "train"] and isinstance(data[key], str):
            data[key] = {"path": data[key]}
        found.append(key)
        parent, data = data, data[key]
    parent[found[-1]] = value
    return tuple(found)


def _is_path(key: str, text: str) -> bool:
    """Whether an option's value is taken as it is typed, and not as YAML."""
    is_list = key.startswith("data.") and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text)  # noqa: PTH110
    return bool(_PATH_KEY.fullmatch(key)) and not (text in ("", "null") or text.startswith("{") or is_list)


def dotted(keys: Sequence[str | int]) -> str:
    return ".".join(map(str, keys))


def _locate(error: ErrorDetails, data: Any) -> Keys:
    """The error's keys, without the names of union members that pydantic puts among them."""
    keys: list[str | int] = []
    for key in error["loc"]:
        if key in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            keys.append(key)
            data = data[key]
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
        valid = re.findall(r"'([\w-]+)'", context.get("expected_tags") or context["expected"])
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


def _first_mistake(errors: Sequence[ErrorDetails], data: Any) -> tuple[ErrorDetails, Keys, str]:
    """A key with several forms has an error for each; the one meant is where the value got furthest."""
    first = _locate(errors[0], data)
    located = [(error, keys) for error in errors if (keys := _locate(error, data))[: len(first)] == first]
    error, keys = max(located, key=lambda pair: (len(pair[1]), not pair[0]["type"].endswith("_type")))
    if error["type"].endswith(("_type", "_parsing")):
        messages = [each["msg"].removeprefix("Input should be ") for each, at in located if at == keys]
        forms = dict.fromkeys(message.partition(", unable")[0] for message in messages)
        if len(forms) > 1:
            return error, keys, f"should be {' or '.join(forms)} (found {error['input']!r:.60})"
    return error, keys, _explain(error)


def _saved_section(checkpoint: Path, name: str) -> Any:
    if is_tensor_file(checkpoint):
        return saved_config(read_metadata(checkpoint)).get(name)
    with read_hdf5(checkpoint / "best.h5" if checkpoint.is_dir() else checkpoint, "checkpoint") as file:
        try:
            return json.loads(file["config"][()])[name]
        except (KeyError, OSError, TypeError, ValueError):
            raise InputError(
                f"init_from: {checkpoint} is not a sound checkpoint; give a run folder"
            ) from None


def _inherit(data: dict[str, Any]) -> None:
    """With `init_from`, the architecture need not be typed again, nor the direction in which it reads."""
    source, own = located(Path(data["init_from"])), Path(str(data["output"]), "last.h5")
    may_be_lost = is_builtin(data["init_from"]) or not source.exists()  # an upgrade may replace a built-in
    if "model" not in data:
        data["model"] = _saved_section(own if own.exists() and may_be_lost else source, "model")
        if data["model"] is None:
            raise InputError(f"init_from: {source} holds weights but no model; add a 'model' section")
    begun = _saved_section(own if own.exists() else source, "data")
    if isinstance(data.get("data"), dict) and isinstance(begun, dict) and begun.get("reverse"):
        data["data"].setdefault("reverse", True)


def written_by_train(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(RUN_CONFIG_HEADER.encode())


def _has_moved(path: Path, output: Any) -> bool:
    """Whether this is the config in a run folder, and its output is where that folder used to be."""
    folder = path.parent
    if path.name != "config.yaml" or output in (None, str(folder)) or not written_by_train(path):
        return False
    if not (folder / "last.h5").exists():
        return isinstance(output, str) and (folder / "metrics.jsonl").exists()
    with read_hdf5(folder / "last.h5", "checkpoint") as file, reading(f"the checkpoint in {folder}"):
        former = json.loads(file["config"][()])["output"]
    return bool(output == os.path.realpath(former))  # any other is the user's own edit


def _keys(name: str) -> Keys:
    return tuple(int(key) if re.fullmatch(r"-?\d+", key) else key for key in re.findall(r"[^.\[\]]+", name))


def _changes(settings: Sequence[str] | Mapping[str, object]) -> Iterator[tuple[Keys, Any, str]]:
    """Each setting's keys, its value, and how a message names it."""
    for setting in settings:
        if isinstance(settings, Mapping):
            keys, value = _keys(str(setting)), as_yaml_values(settings[setting])
            place = option("settings", {setting: value})
        else:
            name, equals, text = setting.partition("=")
            keys, place = _keys(name) if equals else (), option("settings", setting)
            value = text if not keys or _is_path(dotted(keys), text) else parse_yaml(text, place).data
        if not keys:
            raise InputError(f"{place}: write KEY=VALUE, as in training.epochs=3")
        yield keys, value, place


def _read(source: str | os.PathLike[str] | Mapping[str, Any]) -> Document:
    """A file's relative paths count from its folder, and a dictionary's from the working folder."""
    if isinstance(source, Mapping):
        document = Document("", as_yaml_values(source), None)
        _anchor_paths(document.data, Path.cwd())
        return document
    document = read_yaml(path := Path(source))
    _anchor_paths(document.data, path.parent)
    if _has_moved(real := Path(os.path.realpath(path)), document.data.get("output")):
        _move_paths(document.data, real.parent)
    return document


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    settings: Sequence[str] | Mapping[str, object] = (),
    output: Path | None = None,
) -> Config:
    """Check a config file or a dictionary. All paths come out absolute.

    `settings` have dotted keys, and are a mapping or else KEY=VALUE with YAML values.
    """
    document = _read(source)
    data: dict[str, Any] = document.data
    files: list[tuple[Keys, Document]] = [((), document)]
    options: list[tuple[Keys, str]] = []

    def include_model() -> None:
        if isinstance(data.get("model"), str):
            model = read_yaml(Path(data["model"]).absolute())
            data["model"] = model.data
            files.append((("model",), model))
            options.clear()  # any so far only named this file

    # A model file is read only once it is known to be the one meant, and before keys inside it are set.
    for keys, value, place in sorted(_changes(settings), key=lambda change: change[0] != ("model",)):
        if keys != ("model",):
            include_model()
        options.append((_assign(data, keys, value, place), place))
    include_model()
    name = Path(document.source).stem or "config"
    data["output"] = str(output) if output else data.get("output") or f"exp/{name}"
    _anchor_paths(data, Path.cwd())
    if isinstance(data.get("training"), dict) and "init_from" in data["training"]:
        data["init_from"] = data["training"].pop("init_from")
    if isinstance(data.get("init_from"), str):
        _inherit(data)

    try:
        return Config.model_validate(data)
    except ValidationError as invalid:
        error, keys, cause = _first_mistake(invalid.errors(), data)
        places = [file.place(keys[len(at) :]) for at, file in files if keys[: len(at)] == at]
        # An option is to blame for what is in its value, and for an unknown key on the way there.
        depth = len(keys) if error["type"] == "unknown_key" else None
        places += [text for at, text in options if keys[: len(at)] == at[:depth]]
        raise InputError(": ".join(filter(None, (places[-1], dotted(keys), cause)))) from None
