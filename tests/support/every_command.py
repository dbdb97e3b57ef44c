"""All commands, found from the CLI. A new one is tested once GOOD has its required parameters."""

import functools
import tempfile
from contextlib import chdir
from pathlib import Path

import click
import h5py
import pytest
import soundfile
from language_rig import arpa
from runs import nnlm, train

from nnlm import build
from nnlm.cli.main import main

GOOD = {
    "checkpoint": "run",
    "path": "config.yaml",
    "config": "config.yaml",
    "inputs": "train.txt",
    "folder": "new",
    "data": "test.txt",
    "lists": "utterance.nbest",
    "runs": "run",
    "output": "new.safetensors",
}
GOOD_FOR = {
    "align": {"checkpoint": "ctc", "data": "spoken.h5", "output": "new.ctm"},
    "decode": {"checkpoint": "ctc", "data": "spoken.h5", "output": "new.txt"},
    "detect": {"checkpoint": "detector", "data": "sound.wav", "output": "new.txt"},
    "ngram": {"output": "new.arpa"},
    "plot": {"output": "new.png"},
    "predict": {"output": "new.csv"},
    "prepare text": {"output": "new.h5"},
    "prepare table": {"inputs": "table.csv", "output": "new.h5"},
    "rescore": {"output": "new.txt"},
    "prepare audio": {"inputs": "sound.wav", "output": "new.h5"},
    "prepare kaldi": {"inputs": "features.ark", "output": "new.h5"},
}
TAKE_CTC = {"align", "decode"}
TAKE_SPEECH = {*TAKE_CTC, "detect"}  # their checkpoint is no language model
WRITTEN = {"write_audio", "write_lattices", "write_tokens", "folder", "output", "nbest", "ctm"}
FOR_LATTICES = {"words", "acoustic_scale", "write_lattices", "merge", "max_histories", "lattice_beam"}
LATTICES = {"lists": "lattices.ark", "words": "table"}  # what `rescore` needs beside those options
FREE_TEXT = {"prompt", "ngram_unk", "ignore", "unk", "region_label", "label", "merge_labels"}
# What must stand beside an option of `decode`.
DECODE_NEEDS = {
    "tune": {"tune_ref": "spoken.ref"},
    "tune_ref": {"tune": "spoken.h5"},
    "ngram_weight": {"lm": "run", "lm_weight": "1"},
    "ngram": {"lm_weight": "1"},
    "lm": {"lm_weight": "1"},
    "also": {"lm": "run", "lm_weight": "1"},
    "also_weight": {"lm": "run"},
    "subtract": {"lm": "run", "lm_weight": "1"},
    "subtract_weight": {"lm": "run"},
    "cache_weight": {"lm": "run"},
    "hotword_boost": {"hotwords": "spoken.ref"},
}


def _leaves(group, words=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from _leaves(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


COMMANDS = dict(_leaves(main))
PARAMETERS = [(command, parameter) for command in COMMANDS for parameter in COMMANDS[command].params]


@functools.cache
def _speech_files():
    """A recording and a detector that hears something in it; a corpus with transcripts, and its CTC model."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("ark").write_text("key [\n1 2\n3 1\n0 0\n2 2 ]\n")
        Path("text").write_text("key a b\n")
        Path("config.yaml").write_text("model: {layers: [{type: ctc}]}\ndata: {train: spoken.h5}\n")
        nnlm("prepare", "kaldi", "ark", "--transcripts=text", "-o", "spoken.h5")
        train("output=ctc", epochs=1)
        soundfile.write("sound.wav", [0.1, -0.1] * 400, 16000)
        Path("text").write_text("sound 1 0 1\n")
        nnlm("prepare", "audio", "sound.wav", "--alignments=text", "-o", "heard.h5")
        with h5py.File("heard.h5", "r+") as file:
            file["targets"].pop("vocabulary", None)
            file["targets/vocabulary"] = ["<none>", "no"]
        Path("config.yaml").write_text(
            "model: {layers: [{type: softmax, init_std: 0.001}]}\ndata: {train: heard.h5}\n"
        )
        build("config.yaml", device="cpu", threads=1).save("detector/best.h5")
        names = "sound.wav", "detector/best.h5", "spoken.h5", "ctc/best.h5"
        return {name: Path(name).read_bytes() for name in names}


def write_inputs():
    for name, content in _speech_files().items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    Path("spoken.ref").write_text("key a b\n")
    Path("sound.regions").write_text("sound 0 0.03 no\n")
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path(GOOD["lists"]).write_text("-1 -2 2 a b\n")
    Path(LATTICES["lists"]).write_text("utterance \n0 1 1 1,2,3\n0 1 2 2,1,4\n1\n\n")
    Path(LATTICES["words"]).write_text("<eps> 0\na 1\nb 2\n")
    Path("table.csv").write_text("x,y\n1,2\n3,4\n")
    Path("features.ark").write_text("key [ 1 2 ]\n")


def commands_with(name):
    return [command for command, parameter in PARAMETERS if parameter.name == name]


def each_parameter(condition):
    chosen = [(command, parameter.name) for command, parameter in PARAMETERS if condition(parameter)]
    return pytest.mark.parametrize(("command", "name"), chosen)


def good(command, **given):
    return GOOD | GOOD_FOR.get(command, {}) | given


def arguments(command, **given):
    if command == "rescore" and FOR_LATTICES & given.keys():
        given = LATTICES | given
    if command == "rescore" and "tune_ref" in given:
        given = {"tune": GOOD["lists"]} | given
    if command == "init" and given.keys() - {"folder"}:
        given = {"text": "train.txt"} | given
    if command == "detect" and "region_label" in given:
        given = {"references": "sound.regions"} | given
    if command == "decode":
        beside = {name: value for each in given for name, value in DECODE_NEEDS.get(each, {}).items()}
        given = {"data": "spoken.h5"} | beside | given
    if command == "align":
        given = {"data": "spoken.h5"} | ({"references": "spoken.ref"} if "tokens" in given else {}) | given
    words = command.split()
    for parameter in COMMANDS[command].params:
        if parameter.required or parameter.name in {"checkpoint", *given}:
            words += parameter.opts[:1] if isinstance(parameter, click.Option) else []
            words.append(good(command, **given)[parameter.name])
    needed = {"ngram_": "--ngram=lm.arpa", "dynamic_": "--dynamic", "also_": "--also=run"}
    needed["subtract_"] = "--subtract=lm.arpa"
    needed["cache_"] = "--context" if command in ("rescore", "decode") else "--cache=5"
    return words + [option for prefix, option in needed.items() if any(n.startswith(prefix) for n in given)]
