"""How a job's arguments are declared.

A request is a dataclass. Its fields are the keywords of a Python call and the flags of a command, and its
docstring is the help of both. Each field is annotated with an `Option`, which checks it.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, fields
from functools import wraps
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, final

from nnlm.errors import InputError, option, suggest
from nnlm.outputs import guarding_inputs

Name: TypeAlias = str | PathLike[str]
Names: TypeAlias = Name | Sequence[Name]


def as_path(given: Name | None) -> Path | None:
    return None if given is None else Path(given)


def as_paths(given: Names | None) -> list[Path]:
    return [Path(given)] if isinstance(given, str | PathLike) else list(map(Path, given or ()))


@dataclass(frozen=True)
class Option:
    """A field that takes any text. Its subclasses take other kinds of values."""

    help: str = ""  # the command line adds the default, if there is one
    metavar: str | None = None
    _: KW_ONLY
    flags: Sequence[str] = ()  # unless the flag is the field's name
    many: bool = False  # a list, and on the command line repeatable
    needs: Sequence[str] = ()  # the fields without which it would do nothing
    excludes: Sequence[str] = ()
    objects: bool = False  # Python may give an object that is already open, which is not checked here
    mapping: bool = False  # Python may give a dictionary, which is not checked here
    python_only: bool = False  # it has no flag

    def wanted(self, value: object) -> str | None:
        """What to give in place of this value, if it is wrong."""
        return None if isinstance(value, str) else "text"


@final
@dataclass(frozen=True)
class File(Option):
    metavar: str | None = "FILE"

    def wanted(self, value: object) -> str | None:
        return None if isinstance(value, str | PathLike) else "a path"


@final
@dataclass(frozen=True)
class Switch(Option):
    """Its flag turns the default into the opposite."""

    def wanted(self, value: object) -> str | None:
        return None if value in (True, False) else "True or False"


@final
@dataclass(frozen=True)
class Choice(Option):
    _: KW_ONLY
    of: Sequence[str]

    def wanted(self, value: object) -> str | None:
        return None if value in self.of else f"one of: {', '.join(self.of)}"


@dataclass(frozen=True)
class Number(Option):
    metavar: str | None = "X"
    _: KW_ONLY
    least: float = -math.inf
    most: float = math.inf

    def wanted(self, value: object) -> str | None:
        kind, noun = (Integral, "a whole number") if isinstance(self, Count) else (Real, "a finite number")
        if isinstance(value, kind) and self.least <= value <= self.most and abs(value) != math.inf:  # type: ignore[operator]
            return None
        if self.most < math.inf:
            return f"{noun} from {self.least:,.10g} to {self.most:,.10g}"
        return f"{noun} of {self.least:,.10g} or more" if self.least > -math.inf else noun


@final
@dataclass(frozen=True)
class Count(Number):
    metavar: str | None = "N"
    _: KW_ONLY
    least: float = 1


@dataclass(frozen=True)
class Request:
    """It is checked as it is made. A subclass with further rules extends `__post_init__`."""

    @classmethod
    def options(cls) -> Iterator[tuple[Field[Any], Option]]:
        """The arguments, then the request's own options, then those that it shares with others."""
        classes = [vars(each).get("__annotations__", {}) for each in cls.__mro__]
        order = [name for names in classes for name in names]
        for field in sorted(fields(cls), key=lambda field: (field.kw_only is True, order.index(field.name))):
            yield field, field.type.__metadata__[0]  # type: ignore[union-attr]

    def is_given(self, name: str) -> bool:
        """Whether the field differs from its default."""
        value, default = getattr(self, name), self.__dataclass_fields__[name].default
        if default is MISSING or default is None:
            return value is not default
        return bool(value) if default == () else value is not default and value != default

    def __post_init__(self) -> None:
        given = [(field.name, kind) for field, kind in self.options() if self.is_given(field.name)]
        for name, kind in given:
            _check_value(name, kind, getattr(self, name))
        for name, kind in given:
            if missing := [option(other) for other in kind.needs if not self.is_given(other)]:
                raise InputError(f"{option(name)} needs {' and '.join(missing)}")
            for other in filter(self.is_given, kind.excludes):
                raise InputError(f"{option(name)} and {option(other)} cannot be combined; give one of them")


def _check_value(name: str, kind: Option, given: object) -> None:
    if kind.mapping and isinstance(given, Mapping):
        return
    is_list = kind.many and isinstance(given, Sequence) and not isinstance(given, str)
    if kind.many and not is_list and not kind.objects and not isinstance(kind, File):
        raise InputError(f"{option(name)} is {given!r:.60}; give a list")
    for value in given if is_list and isinstance(given, Sequence) else [given]:
        is_object = kind.objects and not isinstance(value, Real | str | None)
        if not is_object and (wanted := kind.wanted(value)):
            shown = f"{value:.10g}" if isinstance(value, float) else f"{value!r:.60}"
            raise InputError(f"{option(name)} is {shown}; give {wanted}")


Fields = ParamSpec("Fields")
R = TypeVar("R", bound=Request)
Owner = TypeVar("Owner")
Result = TypeVar("Result")


def takes(request: Callable[Fields, R]) -> Callable[[Callable[[R], Result]], Callable[Fields, Result]]:
    """Turn a function of a request into a function of the request's fields, which an editor completes."""
    return lambda job: _with_fields(job, request, owners=0)


def method_takes(
    request: Callable[Fields, R],
) -> Callable[[Callable[[Owner, R], Result]], Callable[Concatenate[Owner, Fields], Result]]:
    """The same for a method."""
    return lambda job: _with_fields(job, request, owners=1)


def _with_fields(job: Callable[..., Result], request: Any, owners: int) -> Callable[..., Result]:
    @wraps(job)
    def call(*arguments: object, **keywords: object) -> Result:
        _refuse_unknown(keywords, request.__dataclass_fields__)
        with guarding_inputs():
            return job(*arguments[:owners], request(*arguments[owners:], **keywords))

    own = inspect.signature(job)
    parameters = [*list(own.parameters.values())[:owners], *inspect.signature(request).parameters.values()]
    vars(call)["__signature__"] = own.replace(parameters=parameters)  # for help() and notebooks
    return call


def _refuse_unknown(keywords: Mapping[str, object], known: Mapping[str, object]) -> None:
    for name in keywords.keys() - known.keys():
        raise InputError(f"there is no option '{name}'; {suggest(name, known)}")
