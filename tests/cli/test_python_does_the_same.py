"""Whatever a command does, Python does, with the same options and the same report."""

import ast
import inspect
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
import pytest
from click.core import ParameterSource
from click.testing import CliRunner
from every_command import COMMANDS, PARAMETERS, arguments, write_inputs
from manual import REFERENCE
from runs import bits
from speed import fix_speed

import nnlm
from nnlm.cli.main import main
from nnlm.report import Report

# Any other command has a call of its own name: a method of `Model` if it takes a checkpoint first.
OTHER_NAMES = {
    "align": "write_word_times",
    "eval": "evaluate",
    "predict": "write_predictions",
    "score": "score_file",
    "train": "run_training",
}
BESIDE = {
    "generate": {"seed": "1", "count": "3"},
    "score": {"text": "spoken.ref"},
    "train": {"output": "new", "settings": "training.max_steps=2"},
}
FLAG = re.compile("|".join(f"{name}\\b" for _, each in PARAMETERS for name in each.opts if name[:2] == "--"))
COMMAND_LINE = re.compile(r"`[^`]* [^`]*`")  # a whole command in backticks keeps its flags


@pytest.fixture(autouse=True)
def _inputs(trained, monkeypatch):
    fix_speed(monkeypatch)
    write_inputs()


def python_call(command):
    """The call, and whether it is a method."""
    name = OTHER_NAMES.get(command, command.replace(" ", "_"))
    return (getattr(nnlm.Model, name), True) if hasattr(nnlm.Model, name) else (getattr(nnlm, name), False)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_option_is_a_typed_keyword(command):
    call, is_method = python_call(command)
    keywords = dict(inspect.signature(call).parameters)
    keywords |= inspect.signature(nnlm.load).parameters if is_method else {}
    for name in {parameter.name for parameter in COMMANDS[command].params} - {"as_json"}:
        assert keywords[name].annotation is not inspect.Parameter.empty
    assert inspect.Parameter.VAR_KEYWORD not in {each.kind for each in keywords.values()}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_gives_its_call(command):
    call, is_method = python_call(command)
    row = f"| `{command}` | `{'model' if is_method else 'nnlm'}.{call.__name__}("
    assert row in (REFERENCE / "python.md").read_text("utf-8")


def variants():
    """Each command as it is, and then with each of its options."""
    yield from ((command, "", "") for command in COMMANDS)
    for command, parameter in PARAMETERS:
        if isinstance(parameter, click.Argument) or parameter.name in ("as_json", "profile"):
            continue
        if parameter.is_flag:
            yield command, "", (parameter.secondary_opts or parameter.opts)[0]
        elif isinstance(parameter.type, click.Choice):
            yield command, parameter.name, parameter.type.choices[-1]
        else:
            yield command, parameter.name, "test.txt" if isinstance(parameter.type, click.Path) else "1"


_weights = {}  # by a checkpoint's bytes, as most cases leave the same three as they were


def weights_in(path):
    if (content := path.read_bytes()) not in _weights:
        _weights[content] = bits(path)
    return _weights[content]


def files():
    """What the working folder holds. Of a run's files, only the weights are free of times."""
    found = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for path in Path().glob("*.safetensors"):  # the library writes the metadata in any order
        found[path] = sorted(found[path])
    for best in Path().glob("*/best.h5"):
        found |= {path: None for path in found if best.parent in path.parents} | {best: weights_in(best)}
    return found


def in_python(command, words):
    """The call's result, with the keywords that the words stand for."""
    parsed = COMMANDS[command].make_context(command, words[len(command.split()) :])
    given = {
        name: value
        for name, value in parsed.params.items()
        if parsed.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    call, is_method = python_call(command)
    if not is_method:
        return call(**given)
    loading = {name: given.pop(name) for name in ("checkpoint", "device", "threads") if name in given}
    result = call(nnlm.load(**loading), **given)
    return list(result) if isinstance(result, Iterator) else result


def assert_printed(printed, result, as_json):
    if isinstance(result, list):  # a line for each sentence, or for each key and its scores
        for line, each in zip(printed.splitlines(), result, strict=True):
            assert json.loads(line) == each._asdict() if as_json else line.split() == each.split()
    elif as_json or (isinstance(result, dict) and not isinstance(result, Report)):
        shown = json.loads(printed)
        assert shown.pop("best", None) in (None, getattr(result, "best", None))
        assert shown == json.loads(json.dumps(result), parse_constant=lambda _: None)
    elif printed:
        assert printed == result.summary() + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name", "value"), list(variants()))
def test_the_call_gives_the_commands_files_and_report_or_refuses_as_it_does(project, command, name, value):
    given = BESIDE.get(command, {}) | ({"output": "new.ctm"} if command == "align" else {})
    words = arguments(command, **given | ({name: value} if name else {})) + [value] * (
        not name and bool(value)
    )
    as_json = any(parameter.name == "as_json" for parameter in COMMANDS[command].params)
    before = shutil.copytree(project, project.with_name(f"{project.name}-before"))

    shell = CliRunner().invoke(main, words + ["--json"] * as_json, catch_exceptions=False)
    written = files()
    for path in project.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(before, project, dirs_exist_ok=True)

    if shell.exit_code:
        assert value, shell.stderr
        with pytest.raises({1: nnlm.RunError, 2: nnlm.InputError}[shell.exit_code]) as refused:
            in_python(command, words)
        assert not FLAG.search(COMMAND_LINE.sub("", str(refused.value)))
    else:
        assert_printed(shell.stdout, in_python(command, words), as_json)
    assert files() == written


def test_no_message_below_the_command_line_spells_a_flag():
    package, found = Path(nnlm.__file__).parent, []
    for path in set(package.rglob("*.py")) - {*package.glob("cli/*"), *package.glob("requests/*")}:
        tree = ast.parse(path.read_text("utf-8"))
        pieces = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}  # docstrings
        pieces |= {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in set(ast.walk(tree)) - pieces:
            is_text = isinstance(node, ast.Constant | ast.JoinedStr)
            if is_text and FLAG.search(COMMAND_LINE.sub("", ast.unparse(node))):
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert not found
