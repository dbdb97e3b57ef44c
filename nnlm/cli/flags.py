"""From a request's fields to a command's arguments and flags, and back."""

import inspect
import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from os import PathLike
from pathlib import Path
from typing import Any, Literal, final

import click

import nnlm
from nnlm.report import Report
from nnlm.requests.base import Name, Option, main_type, setting
from nnlm.requests.shared import DeviceOptions

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)  # the readers give better messages
_TYPES: dict[object, tuple[Any, str]] = {PathLike: (_PATH, "FILE"), int: (int, "N"), float: (float, "X")}
_renamed: dict[str, str] = {}  # the flags that are not their fields' names, noted as the commands are made


def flag(name: str, value: object = None) -> str:
    """A field, perhaps with a value, as the user of the command line would type it."""
    spelled = _renamed.get(name, f"--{name.replace('_', '-')}")
    if isinstance(value, dict):
        value = [shlex.quote(f"{key}={each}") for key, each in value.items()]
    if isinstance(value, list):
        return " ".join(f"{spelled} {each}" for each in value)
    if value is False and name not in _renamed:
        return spelled.replace("--", "--no-")
    return spelled if value is None or isinstance(value, bool) else f"{spelled} {value}"


@final
class Shell(DeviceOptions):
    """The arguments that only the command line has. In Python, those of a model go to `nnlm.load`."""

    checkpoint: Name = setting("", metavar="CHECKPOINT")
    as_json: bool = setting(False, "Print the result as JSON.", flag="--json")

    def load(self) -> "nnlm.Model":
        return nnlm.load(self.checkpoint, device=self.device, threads=self.threads)

    def show(self, report: Report, stdout_is_taken: bool = False, **more: object) -> None:
        """Print a report. JSON also gets the keys of `more`, and has null for NaN and infinity."""
        if self.as_json:
            click.echo(json.dumps(json.loads(json.dumps(report | more), parse_constant=lambda _: None)))
        else:
            click.echo(report.summary(), err=stdout_is_taken)


def _takes_several(metavar: str | None) -> bool:
    return bool(metavar and metavar.endswith("..."))


@final
class _Command(click.Command):
    """An option such as `--prune N...` takes all the values after it. Click takes one, so it is repeated."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        several = {name: each for each in options if _takes_several(each.metavar) for name in each.opts}
        spread, current = list[str](), None
        for at, word in enumerate(args):
            if word == "--":
                spread += args[at:]
                break
            if word.startswith("-") and word != "-":
                current = several.get(word.partition("=")[0])
            elif current and spread[-1] not in several:
                if current.type is click.INT and not word.isdecimal():  # the arguments may follow numbers
                    current = None
                else:
                    spread.append(current.opts[0])
            spread.append(word)
        # Where the output is the last argument, -o may name it too, as it does in other commands.
        is_argument = any(each.name == "output" and each not in options for each in self.params)
        if is_argument and "-o" in spread[:-1] and "--" not in spread:
            at = spread.index("-o")
            spread = [*spread[:at], *spread[at + 2 :], spread[at + 1]]
        return super().parse_args(ctx, spread)


def _at_most_one(_: click.Context, __: click.Parameter, values: Sequence[Path]) -> Name:
    if len(values) > 1:
        raise click.UsageError(f"Got unexpected extra argument ({values[-1]})")
    return values[0] if values else ""


def _parameter(field: Option, default: object) -> click.Parameter:
    """Click only converts the values. The request checks them, as it does for Python."""
    types = field.item_types or field.types
    kind = main_type(types)
    value_type, metavar = _TYPES.get(kind, (str, None))
    if kind is Literal:
        value_type = click.Choice(types[kind])
    given: dict[str, Any] = {"required": True} if default is MISSING else {"default": default}
    if field.name == "checkpoint" and default is None:  # Click has no optional argument before a required one
        return click.Argument(
            [field.name], type=value_type, metavar="[CHECKPOINT]", nargs=-1, callback=_at_most_one
        )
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
    if many and not _takes_several(metavar):
        text += " Repeatable."
    return click.Option(names, type=value_type, metavar=metavar, multiple=many, help=text, **given)


def command(
    group: click.Group, shared: Sequence[str] = (), **defaults: object
) -> Callable[[Callable[[Any, Shell], None]], None]:
    """Make a function one of the group's commands. Its first parameter's type is the request that it gets.

    `shared` names the fields of `Shell` that it takes too. `defaults` are those that differ from Python's.
    """

    def add(run: Callable[[Any, Shell], None]) -> None:
        request, *_ = inspect.get_annotations(run).values()
        fields = [each for each in request.options().values() if each.help or not each.is_keyword]
        fields += [Shell.options()[name] for name in shared]
        changed = {"checkpoint": MISSING, **defaults}
        parameters = [_parameter(each, changed.get(each.name, each.default)) for each in fields]
        parameters.sort(key=lambda parameter: (parameter.name != "checkpoint", not parameter.required))

        def callback(**values: Any) -> None:
            shell = Shell(**{name: values.pop(name) for name in shared})
            run(request(**values), shell)

        # Click reflows a paragraph unless \b stands before it. Tables and examples have indented lines.
        paragraphs = inspect.cleandoc(request.__doc__).split("\n\n")
        text = "\n\n".join(f"\b\n{each}" if "\n " in each else each for each in paragraphs)
        group.command(run.__name__.rstrip("_"), cls=_Command, params=parameters, help=text)(callback)

    return add
