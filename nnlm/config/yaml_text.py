"""YAML as a config needs it: numbers as people write them, no repeated keys, and line numbers.

PyYAML does the parsing. ruamel.yaml would bring YAML 1.2's numbers and the check for repeated keys, but
it too makes dates of strings, refuses tabs and sets no limit on aliases, so most of this would remain.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np
import yaml

from nnlm.errors import InputError
from nnlm.outputs import note_input

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # after aliases are expanded
_TAG = "tag:yaml.org,2002:"

# YAML 1.2's scalars in place of 1.1's, where 4e-5 is a string, 010 is eight, and a layer named `on`
# or a folder named 2024-01-01 is not a string.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "merge": r"<<",
}
# Legal YAML that PyYAML refuses: tabs after a line's first item, or on a blank line. Not as indentation.
_HARMLESS_TABS = re.compile(r"(?<=\S)\s*\t\s*|^\s+$")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # filled below

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def _count_values(node: yaml.Node, counted: int = 0) -> int:
    """Raises at the limit: a few lines of aliases can stand for more values than memory holds."""
    counted += 1
    if counted > _MAX_VALUES:
        raise ValueError(f"it has more than {_MAX_VALUES:,} values, once aliases are expanded")
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            counted = _count_values(value, counted)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            counted = _count_values(item, counted)
    return counted


def as_yaml_values(value: Any) -> Any:
    """Copy Python's values into those that YAML would give: dictionaries, lists, text and plain numbers.

    Aliases become values of their own, so that setting one leaves the others.
    """
    if isinstance(value, Mapping):
        return {key: as_yaml_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim):
        return list(map(as_yaml_values, value))
    if isinstance(value, np.floating):
        return float(str(value))  # so that a float32's 0.1 stays 0.1
    if isinstance(value, np.generic | np.ndarray):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@final
@dataclass(frozen=True)
class Document:
    """The values of a YAML text, and the parsed nodes that know their lines."""

    source: str
    data: Any
    root: yaml.Node | None

    def place(self, keys: Sequence[str | int]) -> str:
        """`file:line` of the deepest of these nested keys that the text has."""
        node, line = self.root, None
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode) and any(name.value == key for name, _ in node.value):
                name, node = next(pair for pair in node.value if pair[0].value == key)
                line = name.start_mark.line
            else:
                break
        return self.source if line is None else f"{self.source}:{line + 1}"


def parse_yaml(text: str, source: str) -> Document:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return Document(source, None, None)
        _count_values(root)  # before anything is built, since building expands merge keys
        return Document(source, as_yaml_values(_build(loader, root)), root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{source}:{line}: {_explain(error, text)}") from None
    except RecursionError:
        raise InputError(f"{source}: it is nested too deeply, or an alias contains itself") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not usable as YAML: {' '.join(str(error).split())}") from None


def _build(loader: _Loader, root: yaml.Node) -> Any:
    try:
        return loader.construct_document(root)
    except (AttributeError, LookupError, TypeError):  # constructors trust a tag, as in `!!bool maybe`
        raise ValueError("a value is not of the type that its !!tag says; remove the tag") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    message = str(error.problem)
    if error.context_mark:
        message += f" ({error.context} on line {error.context_mark.line + 1})"
    if repr("\t") in str(error.problem):
        message += "; indent with spaces, not tabs"
    if "\N{NO-BREAK SPACE}" in text:
        message += "; replace its no-break spaces with plain ones"
    return message


def read_yaml(path: Path) -> Document:
    try:
        note_input(path)
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{path}: a config is YAML text in UTF-8, and this is not; save it as UTF-8"
        ) from None
    if len(text) > _MAX_BYTES:
        raise InputError(f"{path}: too large for a config (the limit is 1 MiB)")
    lines = (_HARMLESS_TABS.sub(" ", line) for line in text.split("\n"))
    document = parse_yaml("\n".join(lines), str(path))
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else "holds no 'key: value' lines"
        raise InputError(f"{path}: this config {found}; `nnlm init DIR` writes an example")
    return document
