"""The paths in a config: making them absolute, and following a run folder that has moved."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnlm.errors import InputError

_PATH_KEY = re.compile(
    r"model|output|(training\.)?init_from|"
    r"data\.(train(\.-?\d+(\.path)?)?|valid(\.[^.]+)?|test|vocabulary\.file|units\.model|"
    r"augment\.(noise|reverb)\.path)"
)
_MOST_KEYS = 4  # in data.train.0.path


def is_path_key(dotted: str) -> bool:
    return bool(_PATH_KEY.fullmatch(dotted))


def _given(section: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, str | int]]:
    """Each path's dotted key, the mapping or list that holds it, and its key there."""
    if not isinstance(section, dict | list) or len(keys) == _MOST_KEYS:
        return
    for last in section if isinstance(section, dict) else range(len(section)):
        value, key = section[last], ".".join((*keys, str(last)))
        if type(value) in (str, int) and value != "" and is_path_key(key):
            yield key, section, last
        yield from _given(value, (*keys, str(last)))


def _absolute(path: Path) -> str:
    """A link to a file keeps its own name, whose suffix says how to read it."""
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    if path.exists() and not path.is_dir():
        return str(path.absolute())  # a pipe, whose link in /dev/fd leads to no path
    return os.path.realpath(path)


def anchor_paths(data: dict[str, Any], folder: Path) -> None:
    for key, section, last in _given(data):
        name = str(section[last])
        if "\0" in name:
            raise InputError(f"{key}: {name!r} holds a NUL character; give the path of a file")
        section[last] = _absolute(folder / os.path.expanduser(name))  # noqa: PTH111


def move_paths(data: dict[str, Any], folder: Path) -> None:
    """The output is now `folder`. Files that are gone are looked for where the same move would put them."""
    former = data["output"]
    for _, section, last in _given(data):
        moved = Path(os.path.normpath(folder / os.path.relpath(section[last], former)))
        if not Path(section[last]).exists() and moved.exists():
            section[last] = str(moved)
    data["output"] = str(folder)
