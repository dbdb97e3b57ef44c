"""All commands, found from the CLI. A new one is tested once GOOD has its required parameters."""

from pathlib import Path

import click
import pytest
import soundfile
from language_rig import arpa

from nnlm.cli.main import main

GOOD = {
    "checkpoint": "run",
    "path": "config.yaml",
    "inputs": "train.txt",
    "folder": "new",
    "data": "test.txt",
    "nbest": "utterance.nbest",
    "runs": "run",
    "output": "new.safetensors",
}
GOOD_FOR = {
    "plot": {"output": "new.png"},
    "predict": {"output": "new.csv"},
    "prepare table": {"inputs": "table.csv"},
    "prepare audio": {"inputs": "sound.wav"},
    "prepare kaldi": {"inputs": "features.ark"},
}
WRITTEN = {"folder", "output"}
FREE_TEXT = {"prompt", "ngram_unk", "ignore", "unk"}


def _leaves(group, words=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from _leaves(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


COMMANDS = dict(_leaves(main))
PARAMETERS = [(command, parameter) for command in COMMANDS for parameter in COMMANDS[command].params]


def write_inputs():
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path(GOOD["nbest"]).write_text("-1 -2 2 a b\n")
    Path("table.csv").write_text("x,y\n1,2\n3,4\n")
    Path("features.ark").write_text("key [ 1 2 ]\n")
    soundfile.write("sound.wav", [0.1, -0.1] * 400, 16000)


def commands_with(name):
    return [command for command, parameter in PARAMETERS if parameter.name == name]


def each_parameter(condition):
    chosen = [(command, parameter.name) for command, parameter in PARAMETERS if condition(parameter)]
    return pytest.mark.parametrize(("command", "name"), chosen)


def good(command, **given):
    return GOOD | GOOD_FOR.get(command, {}) | given


def arguments(command, **given):
    words = command.split()
    for parameter in COMMANDS[command].params:
        if parameter.required or parameter.name in given:
            words += parameter.opts[:1] if isinstance(parameter, click.Option) else []
            words.append(good(command, **given)[parameter.name])
    needed = {"ngram_": "--ngram=lm.arpa", "cache_": "--cache=5"}
    return words + [option for prefix, option in needed.items() if any(n.startswith(prefix) for n in given)]
