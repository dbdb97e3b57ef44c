"""From a request's fields to a command's arguments and flags, and back."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, final

import click

from nnlm.report import Report
from nnlm.requests.base import Name, Option, Request, main_type, setting
from nnlm.requests.shared import DeviceOptions

if TYPE_CHECKING:
    from nnlm.api.model import Model

R = TypeVar("R", bound=Request)

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)  # the readers give better messages
_TYPES: dict[object, tuple[Any, str]] = {PathLike: (_PATH, "FILE"), int: (int, "N"), float: (float, "X")}
_renamed: dict[str, str] = {}  # the flags that are not their fields' names, noted as the commands are made


def flag(name: str, value: object = None) -> str:
    """A field, perhaps with a value, as the user of the command line would type it."""
    spelled = _renamed.get(name, f"--{name.replace('_', '-')}")
    if isinstance(value, list):
        return " ".join(f"{spelled} {each}" for each in value)
    if value is False and name not in _renamed:
        return spelled.replace("--", "--no-")
    return spelled if value is None or isinstance(value, bool) else f"{spelled} {value}"


@final
class Shell(DeviceOptions):
    """The arguments that only the command line has. In Python, those of a model go to `nnlm.load`."""

    checkpoint: Name = setting("", metavar="CHECKPOINT")
    as_json: bool = setting(False, "Print one JSON object.", flag="--json")

    def load(self) -> "Model":
        from nnlm import load

        return load(self.checkpoint, device=self.device, threads=self.threads)

    def show(self, report: Report, stdout_is_taken: bool = False, **more: object) -> None:
        """Print a report. JSON also gets the keys of `more`, and has null for NaN and infinity."""
        if self.as_json:
            click.echo(json.dumps(json.loads(json.dumps(report | more), parse_constant=lambda _: None)))
        else:
            click.echo(report.summary(), err=stdout_is_taken)


def _parameter(field: Option, default: object) -> click.Parameter:
    """Click only converts the values. The request checks them, as it does for Python."""
    types = field.item_types or field.types
    kind = main_type(types)
    value_type, metavar = _TYPES.get(kind, (str, None))
    if kind is Literal:
        value_type = click.Choice(types[kind])
    given: dict[str, Any] = {"required": True} if default is MISSING else {"default": default}
    if not field.help:
        nargs = -1 if field.item_types else 1
        return click.Argument([field.name], type=value_type, metavar=field.metavar, nargs=nargs, **given)
    if "flag" in field.rules:
        _renamed[field.name] = field.rules["flag"]
    names = [field.name, flag(field.name), *field.rules.get("short", "").split()]
    if kind is bool and default and field.name not in _renamed:
        return click.Option([field.name, f"{names[1]}/{flag(field.name, False)}"], help=field.help, **given)
    if kind is bool:
        return click.Option(names, is_flag=True, flag_value=not default, help=field.help, **given)
    text, metavar, many = field.help, field.metavar or metavar, default == ()
    if default and default is not MISSING:
        text += f" Default: {default}."
    if many:
        text += " Repeatable."
    return click.Option(names, type=value_type, metavar=metavar, multiple=many, help=text, **given)


def command(
    request: type[R],
    *,
    checkpoint: bool = False,
    device: bool = False,
    as_json: bool = False,
    defaults: Mapping[str, object] = {},
) -> Callable[[Callable[[R, Shell], None]], click.Command]:
    """Make a command, named as the function is, that builds this request and hands it to the function.

    The switches add those arguments of `Shell`. `defaults` are those that differ from Python's.
    """
    own = {name: field for name, field in request.options().items() if field.help or not field.is_keyword}
    wanted = {"checkpoint": checkpoint, "device": device, "threads": device, "as_json": as_json}
    shared = {name: Shell.options()[name] for name in wanted if wanted[name]}
    defaults = {"checkpoint": MISSING, **defaults}
    parameters = [
        _parameter(field, defaults.get(name, field.default)) for name, field in (own | shared).items()
    ]
    parameters.sort(key=lambda parameter: (parameter.name != "checkpoint", not parameter.required))
    # Click reflows a paragraph unless \b stands before it. Those with indented lines are tables or examples.
    paragraphs = inspect.cleandoc(request.__doc__ or "").split("\n\n")
    text = "\n\n".join("\b\n" * bool(re.search("\n ", each)) + each for each in paragraphs)

    def make(run: Callable[[R, Shell], None]) -> click.Command:
        def callback(**values: Any) -> None:
            shell = Shell(**{name: values.pop(name) for name in shared})
            run(request(**values), shell)

        return click.Command(run.__name__.rstrip("_"), callback=callback, params=parameters, help=text)

    return make
