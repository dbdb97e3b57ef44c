"""The layer types that a config can name: nnlm's own, the running program's, and other packages'.

A name from a config or a checkpoint is only looked up here. Code is imported only if an installed package
offers it under that name, in the entry points `nnlm.layers`.
"""

import inspect
from typing import TYPE_CHECKING, Literal, final, get_args, get_origin

from nnlm.errors import InputError, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from nnlm.layers.base import Entry

_types: dict[str, type["Entry"]] = {}
_looked_up: set[str] = set()  # the names whose entry points are loaded


class LayerTypeError(InputError):
    """A type cannot be had. The file that names it may well be sound."""


@final
class UnknownLayerType(LayerTypeError):
    """Nothing defines or offers the type."""


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("nnlm.")


def register(kind: type["Entry"]) -> None:
    """Make a class known by the names in its `type`. It may be defined again, as in a notebook."""
    declared = kind.model_fields["type"].annotation
    for name in get_args(declared) if get_origin(declared) is Literal else ():
        if _full_name(known := _types.get(name, kind)) != _full_name(kind):
            raise LayerTypeError(
                f"both {_full_name(known)} and {_full_name(kind)} are the layer type '{name}'; "
                "rename or uninstall one of them"
            )
        _types[name] = kind


def _entry_points() -> list["EntryPoint"]:
    from importlib.metadata import entry_points  # reading every package's metadata takes time

    return list(entry_points(group="nnlm.layers"))


def _load(entry: "EntryPoint") -> None:
    where = f"the package {entry.dist and entry.dist.name} offers the layer '{entry.name}' as {entry.value}"
    try:
        kind = entry.load()
    except LayerTypeError:
        raise
    except Exception as error:  # another package's code may fail in any way
        cause = f"{type(error).__name__}: {error}"
        raise LayerTypeError(f"{where}, which fails to import ({cause}); repair or uninstall it") from error
    if entry.name not in _types or _types[entry.name] is not kind:
        raise LayerTypeError(
            f'{where}, which is no subclass of Layer with `type: Literal["{entry.name}"]`; '
            "repair or uninstall it"
        )


def layer_type(name: str) -> type["Entry"]:
    """Return the class of this type. Entry points are read only if it is not built in."""
    if not (name in _looked_up or (name in _types and is_built_in(_types[name]))):
        offered = _entry_points()
        for entry in offered:
            if entry.name == name:
                _load(entry)
        if name not in _types:
            hint = suggest(name, {*_types, *(entry.name for entry in offered)})
            raise UnknownLayerType(
                f"'{name}' is not a choice here; {hint} (for another package's layer, install that package)"
            )
        _looked_up.add(name)
    if inspect.isabstract(kind := _types[name]):
        lacking = " and ".join(sorted(kind.__abstractmethods__))
        raise LayerTypeError(f"the layer type '{name}' lacks {lacking}; add that to {_full_name(kind)}")
    return kind


def layer_types() -> list[type["Entry"]]:
    """Return every type once, and those of all installed packages too."""
    for entry in _entry_points():
        _load(entry)
    return list(dict.fromkeys(_types.values()))
