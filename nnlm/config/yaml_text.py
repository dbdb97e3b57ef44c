"""YAML as a config needs it: numbers as people write them, no repeated keys, and line numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import yaml

from nnlm.errors import InputError

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # after aliases are expanded


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"the key '{key.value}' is repeated", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.2's scalars in place of 1.1's, where 4e-5 is a string, 010 is eight, and a layer named `y` or `on`
# or a folder named 2024-01-01 is not a string.
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def _check_size(root: yaml.Node) -> None:
    """Before anything is built, since merge keys would be expanded by then."""
    budget = iter(range(_MAX_VALUES))

    def visit(node: yaml.Node) -> None:
        if next(budget, None) is None:
            raise ValueError(f"it has more than {_MAX_VALUES:,} values, once aliases are expanded")
        for part in () if isinstance(node, yaml.ScalarNode) else node.value:
            visit(part[1] if isinstance(node, yaml.MappingNode) else part)

    visit(root)


def _unshared(value: Any) -> Any:
    """A copy in which aliases are values of their own, so that setting one leaves the others."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value


@final
@dataclass(frozen=True)
class Document:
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
        if root := loader.get_single_node():
            _check_size(root)
        return Document(source, root and _unshared(loader.construct_document(root)), root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; replace its no-break spaces with plain ones" if "\xa0" in text else ""
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{source}:{mark.line + 1 if mark else 1}: {error.problem}{context}{hint}") from None
    except RecursionError:
        raise InputError(f"{source}: it is nested too deeply, or an alias contains itself") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not usable as YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> Document:
    try:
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
    # Tabs between a line's items are legal YAML that PyYAML refuses; as indentation they stay an error.
    lines = (re.sub(r"(?<=\S)\s*\t\s*|^\s+$", " ", line) for line in text.split("\n"))
    document = parse_yaml("\n".join(lines), str(path))
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else "holds no 'key: value' lines"
        raise InputError(f"{path}: this config {found}; `nnlm init DIR` writes an example")
    return document
