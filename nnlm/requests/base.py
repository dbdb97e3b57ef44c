"""How a job's arguments are declared.

A request is a frozen dataclass. Its fields are the keywords of a Python call and the flags of a command, and
its docstring is the help of both. A field's annotation says which values it takes, and `setting` the rest:

    beam: int = setting(32, "Hypotheses kept.", most=10_000)
"""

import inspect
import math
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from functools import cache, wraps
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack, final

from nnlm.errors import InputError, option, suggest
from nnlm.outputs import guarding_inputs

Name: TypeAlias = str | PathLike[str]
Names: TypeAlias = Name | Sequence[Name]
Types: TypeAlias = dict[Any, tuple[Any, ...]]  # `int | list[str]` is {int: (), list: (str,)}

T = TypeVar("T")

# Annotations may name these types, which only type checkers import. An object is known by its class's name.
_OWN_TYPES = [type(name, (), {}) for name in ("Cache", "Dynamic", "Model", "Ngram")]
_STAND_INS: dict[str, object] = {each.__name__: each for each in _OWN_TYPES}
_STAND_INS |= {"ArrayLike": object, "Data": Name | Sequence[Name | object] | object}
_NOUNS: dict[object, str] = {
    bool: "True or False",
    str: "text",
    PathLike: "a path",
    Sequence: "a list",
    Collection: "a list",
    Iterable: "a list of strings",
    Mapping: "a dictionary",
    **{each: f"an nnlm.{each.__name__}" for each in _OWN_TYPES},
}


def as_path(given: Name | None) -> Path | None:
    return None if given is None else Path(given)


def as_paths(given: Names | None) -> list[Path]:
    return [Path(given)] if isinstance(given, str | PathLike) else list(map(Path, given or ()))


class Rules(TypedDict, total=False):
    least: float  # by default, 1 for a whole number
    most: float
    needs: Sequence[str]  # the fields without which it would do nothing
    excludes: Sequence[str]
    checked: bool  # False leaves the value to the code that reads it
    flag: str  # in place of the field's name
    short: str  # a second, shorter flag


def setting(default: T, help: str = "", metavar: str | None = None, **rules: Unpack[Rules]) -> T:
    """Declare a field. One with help is a flag, and one without is a command's argument or only Python's."""
    return field(default=default, metadata={"help": help, "metavar": metavar, "rules": rules})


def required(help: str = "", metavar: str | None = None, **rules: Unpack[Rules]) -> Any:
    """Declare a field that has no default."""
    return setting(MISSING, help, metavar, **rules)


def _types(annotation: Any) -> Types:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    return {typing.get_origin(each) or each: typing.get_args(each) for each in members}


def main_type(types: Types) -> Any:
    """The one among a field's types that messages ask for, and that the command line gives."""
    return PathLike if PathLike in types else next(iter(types))


def _is_a(value: object, kind: Any) -> bool:
    """Unlike `isinstance`, this takes NumPy's numbers, but no bool for a number and no string for a list."""
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if kind in _OWN_TYPES:
        return any(each.__name__ == kind.__name__ for each in type(value).__mro__)
    if kind is bool:
        return isinstance(value, int) and value in (True, False)
    is_plain = isinstance(value, Real | str | bytes | None)
    return isinstance(value, kind) and is_plain == (kind in (str, NoneType))


@final
@dataclass(frozen=True)
class Option:
    """All that is declared about one field."""

    name: str
    types: Types
    default: Any
    is_keyword: bool
    help: str
    metavar: str | None
    rules: Rules

    @property
    def item_types(self) -> Types:
        """The types of its items if it takes a list, and else none."""
        return _types(self.types[Sequence][0]) if Sequence in self.types else {}

    def check(self, given: Any) -> None:
        is_list = self.item_types and _is_a(given, Sequence)
        if is_list and not given and self.default is MISSING:
            raise InputError(f"{option(self.name)} is an empty list; give at least one item")
        for value in given if is_list else [given]:
            if wanted := self._wanted(value, self.item_types if is_list else self.types):
                shown = (
                    f"{value:.10g}"
                    if isinstance(value, float) and "whole" not in wanted
                    else f"{value!r:.60}"
                )
                raise InputError(f"{option(self.name)} is {shown}; give {wanted}")

    def _wanted(self, value: Any, types: Types) -> str | None:
        """What to give in place of this value, if it is wrong."""
        kind = main_type(types)
        if any(_is_a(value, other) for other in types if other is not kind):
            return None
        if kind is Literal:
            return None if _is_a(value, str) and value in types[kind] else f"one of: {', '.join(types[kind])}"
        if kind not in (int, float):
            nouns = [_NOUNS[each] for each in types if each in _NOUNS and (each is not str or kind is str)]
            return None if _is_a(value, kind) else " or ".join(nouns)
        least = self.rules.get("least", 1 if kind is int else -math.inf)
        most = self.rules.get("most", math.inf)
        if _is_a(value, kind) and least <= value <= most and abs(value) != math.inf:
            return None
        noun = "a whole number" if kind is int else "a finite number"
        if most < math.inf:
            return f"{noun} from {least:,.10g} to {most:,.10g}"
        return f"{noun} of {least:,.10g} or more" if least > -math.inf else noun


# To a type checker, `setting` is not a field specifier but simply the default that it is given.
@typing.dataclass_transform(frozen_default=True, field_specifiers=(required,))
class Request:
    """Each subclass is a dataclass, checked as it is made. One with further rules extends `__post_init__`."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls, frozen=True, kw_only=kw_only)

    @classmethod
    @cache
    def options(cls) -> dict[str, Option]:
        """The request's own fields, and then those that it shares with others."""
        fields, found = dict(vars(cls)["__dataclass_fields__"]), {}
        for owner in cls.__mro__:
            for name, annotation in inspect.get_annotations(owner, locals=_STAND_INS, eval_str=True).items():
                if own := fields.pop(name, None):
                    found[name] = Option(name, _types(annotation), own.default, own.kw_only, **own.metadata)
        return found

    def is_given(self, name: str) -> bool:
        """Whether the field differs from its default."""
        value, default = getattr(self, name), self.options()[name].default
        if default is MISSING or default is None:
            return value is not default
        return bool(value) if default == () else value is not default and value != default

    def __post_init__(self) -> None:
        changed = [each for name, each in self.options().items() if getattr(self, name) is not each.default]
        for each in changed:
            if getattr(value := getattr(self, each.name), "shape", None) == ():  # one of NumPy's scalars
                object.__setattr__(self, each.name, value.item())
            if value is None and each.default == ():
                object.__setattr__(self, each.name, ())
            if each.rules.get("checked", True):
                each.check(getattr(self, each.name))
        for name, rules in [(each.name, each.rules) for each in changed if self.is_given(each.name)]:
            if missing := [option(other) for other in rules.get("needs", ()) if not self.is_given(other)]:
                raise InputError(f"{option(name)} needs {' and '.join(missing)}")
            for other in filter(self.is_given, rules.get("excludes", ())):
                raise InputError(f"{option(name)} and {option(other)} cannot be combined; give one of them")


Fields = ParamSpec("Fields")
R = TypeVar("R", bound=Request)
Owner = TypeVar("Owner")


def takes(request: Callable[Fields, R]) -> Callable[[Callable[[R], T]], Callable[Fields, T]]:
    """Turn a function of a request into a function of the request's fields, which an editor completes."""
    return lambda job: _with_fields(job, request, owners=0)


def method_takes(
    request: Callable[Fields, R],
) -> Callable[[Callable[[Owner, R], T]], Callable[Concatenate[Owner, Fields], T]]:
    """The same for a method."""
    return lambda job: _with_fields(job, request, owners=1)


def _with_fields(job: Callable[..., T], request: Any, owners: int) -> Callable[..., T]:
    @wraps(job)
    def call(*arguments: object, **keywords: object) -> T:
        for name in keywords.keys() - request.options().keys():
            raise InputError(f"there is no option '{name}'; {suggest(name, request.options())}")
        with guarding_inputs():
            return job(*arguments[:owners], request(*arguments[owners:], **keywords))

    own = inspect.signature(job)
    parameters = [*list(own.parameters.values())[:owners], *inspect.signature(request).parameters.values()]
    vars(call)["__signature__"] = own.replace(parameters=parameters)  # for help() and notebooks
    helps = {name: each.metadata["help"] for name, each in request.__dataclass_fields__.items()}
    described = [f"{name}: {text}" for name, text in helps.items() if text]
    call.__doc__ = "\n".join([inspect.getdoc(job) or "", "", *described]).strip()
    return call
