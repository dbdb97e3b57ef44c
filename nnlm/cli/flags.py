"""From a request's fields to a command's arguments and flags, and back."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, final

import click

from nnlm.report import Report
from nnlm.requests.base import Choice, Count, File, Number, Option, Request, Switch
from nnlm.requests.shared import DeviceOptions

if TYPE_CHECKING:
    from nnlm.api.model import Model

R = TypeVar("R", bound=Request)

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)  # the readers give better messages
_TYPES: dict[type[Option], Any] = {File: _PATH, Count: int, Number: float}
_OTHER_FLAGS = {"normalized": "--unnormalized", "settings": "--set", "streams": "--stream"}


def flag(name: str, value: object = None) -> str:
    """A field, perhaps with a value, as the user of the command line would type it."""
    spelled = _OTHER_FLAGS.get(name, f"--{name.replace('_', '-')}")
    if isinstance(value, list):
        return " ".join(f"{spelled} {each}" for each in value)
    if value is False and name not in _OTHER_FLAGS:
        return spelled.replace("--", "--no-")
    return spelled if value is None or isinstance(value, bool) else f"{spelled} {value}"


@final
@dataclass(frozen=True)
class Shell:
    """The arguments that only the command line has. In Python, those of a model go to `nnlm.load`."""

    checkpoint: Path = Path()
    device: str = "auto"
    threads: int | None = None
    as_json: bool = False

    def load(self) -> "Model":
        from nnlm import load

        return load(self.checkpoint, device=self.device, threads=self.threads)

    def show(self, report: Report, stdout_is_taken: bool = False, **more: object) -> None:
        """Print a report. JSON also gets the keys of `more`, and has null for NaN and infinity."""
        if self.as_json:
            click.echo(json.dumps(json.loads(json.dumps(report | more), parse_constant=lambda _: None)))
        else:
            click.echo(report.summary(), err=stdout_is_taken)


def _parameter(field: Field[Any], kind: Option, default: object) -> click.Parameter:
    """Click only converts the values. The request checks them, as it does for Python."""
    value_type = click.Choice(kind.of) if isinstance(kind, Choice) else _TYPES.get(type(kind), str)
    given: dict[str, Any] = {"required": True} if default is MISSING else {"default": default}
    if not field.kw_only and not kind.flags:
        nargs = -1 if kind.many else 1
        return click.Argument([field.name], type=value_type, metavar=kind.metavar, nargs=nargs, **given)
    names = [field.name, *(kind.flags or [flag(field.name)])]
    if isinstance(kind, Switch):
        opposite = {} if "/" in names[1] else {"flag_value": not default}
        return click.Option(names, is_flag=True, help=kind.help, **opposite, **given)
    text = kind.help
    if default and default is not MISSING:
        text += f" Default: {default}."
    if kind.many:
        text += " Repeatable."
    return click.Option(names, type=value_type, metavar=kind.metavar, multiple=kind.many, help=text, **given)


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
    fields = [(field, kind) for field, kind in request.options() if not kind.python_only]
    options = [*fields, *(DeviceOptions.options() if device else ())]
    parameters = [_parameter(field, kind, defaults.get(field.name, field.default)) for field, kind in options]
    parameters.sort(key=lambda parameter: not parameter.required)
    if checkpoint:
        parameters.insert(0, click.Argument(["checkpoint"], type=_PATH))
    if as_json:
        parameters.append(click.Option(["as_json", "--json"], is_flag=True, help="Print one JSON object."))
    # Click reflows a paragraph unless \b stands before it. Those with indented lines are tables or examples.
    paragraphs = inspect.cleandoc(request.__doc__ or "").split("\n\n")
    text = "\n\n".join("\b\n" * bool(re.search("\n ", each)) + each for each in paragraphs)

    def make(run: Callable[[R, Shell], None]) -> click.Command:
        def callback(**values: Any) -> None:
            own = {field.name: values.pop(field.name) for field, _ in fields}
            if device:
                DeviceOptions(device=values["device"], threads=values["threads"])  # checks them
            run(request(**own), Shell(**values))

        return click.Command(run.__name__.rstrip("_"), callback=callback, params=parameters, help=text)

    return make
