"""The paths in a config: making them absolute, and following a run folder that has moved."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnlm.errors import InputError

PATH_KEYS = (
    "model",
    "output",
    "data.train",
    "data.valid",
    "data.test",
    "data.vocabulary.file",
    "data.units.model",
    "init_from",
    "training.init_from",
)


def _given(data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each path's dotted key, the mapping that holds it, and its key there."""
    for key in PATH_KEYS:
        *parents, last = key.split(".")
        section: Any = data
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict) and type(section.get(last)) in (str, int) and section[last] != "":
            yield key, section, last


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
