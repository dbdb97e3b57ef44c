"""Running the commands as a user would, on a tiny project."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner

from nnlm.cli.main import main
from nnlm.network.checkpoint import load_checkpoint
from nnlm.training.step import TrainingStep

ONE_CORE = ("--device", "cpu", "--threads", "1")

# A Markov chain over </s> and five words. Each has the same successor probabilities, so the same entropy.
WORDS = ["</s>", "a", "b", "c", "d", "é"]
STEPS, PROBABILITIES = (1, 2, 3), (0.7, 0.2, 0.1)
CHAIN_PERPLEXITY = float(np.exp(-np.dot(PROBABILITIES, np.log(PROBABILITIES))))

CONFIG = """\
model:
  layers:
    - {type: embedding, size: 8}
    - {type: fsmn, size: 16, order: 3}
    - {type: nce, noise: 16}
data:
  train: train.txt
  valid: valid.txt
  test: test.txt
training:
  batch_size: 8
  chunk_size: 16
  epochs: 2
  optimizer: {learning_rate: 0.02}
  schedule: constant
output: run
"""


def chain_text(seed, tokens):
    states = np.cumsum(np.random.default_rng(seed).choice(STEPS, tokens, p=PROBABILITIES)) % len(WORDS)
    text = " ".join(WORDS[state] for state in states)
    return "".join(f"{sentence.strip()}\n" for sentence in text.split("</s>")[:-1])


def write_project(folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(CONFIG)
    for seed, split in enumerate(("train", "valid", "test")):
        (folder / f"{split}.txt").write_text(chain_text(seed, 2500), "utf-8")


def nnlm(*arguments, code=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*arguments):
    return json.loads(nnlm(*arguments, "--json").stdout)


def evaluate(*arguments):
    return report("eval", *arguments, *ONE_CORE)


def train_arguments(*settings, config="config.yaml", **training):
    settings = [*settings, *(f"training.{key}={value}" for key, value in training.items())]
    return ["train", config, *ONE_CORE, *(f"--set={setting}" for setting in settings)]


def train(*settings, code=0, **options):
    return nnlm(*train_arguments(*settings, **options), code=code)


def signal_in_step(step, *numbers):
    """In this block, training gets these signals while it takes that step."""
    take = TrainingStep.step

    def signalling(self, chunk, done, rate):
        for number in numbers if done + 1 == step else ():
            signal.raise_signal(number)
        take(self, chunk, done, rate)

    return mock.patch.object(TrainingStep, "step", signalling)


def spoiling(step, value):
    """In this block, the first attempt at that step sets every weight to the value."""
    take = TrainingStep.step

    def spoil(self, chunk, done, rate):
        take(self, chunk, done, rate)
        if done + 1 == step and rate == 0.02:
            flat = self.optimizer.parameters.flat
            self.optimizer.ops.write(flat, np.full(flat.size, value))

    return mock.patch.object(TrainingStep, "step", spoil)


def refusal(*arguments):
    """The one message of a command that must refuse its input, and leave the working folder as it was."""
    before = snapshot()
    result = nnlm(*arguments, code=2)
    message = re.sub(r"^device: .*\n", "", result.stderr, flags=re.MULTILINE).rstrip()
    first, *listed = message.splitlines()
    assert first.startswith("nnlm: error: ")
    assert not listed or (listed[0].startswith("  ") and "Traceback" not in message)  # bad utterances
    assert result.stdout == ""
    assert snapshot() == before
    return message


def start(*arguments, python=(), stdout=subprocess.PIPE):
    command = [sys.executable, *python, "-m", "nnlm", *arguments]
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True)


def history(run):
    return [(line["step"], line["train_loss"], line["valid_perplexity"]) for line in metrics(run)]


def into_closed_pipe(*arguments):
    """The log and exit code of a command whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    with start(*arguments, stdout=writer) as process:
        os.close(writer)
        return process.stderr.read(), process.wait()


def snapshot(folder="."):
    """Every file's bytes and time of change, and every folder's name."""
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
    }


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def bits(path):
    return {name: value.tobytes() for name, value in load_checkpoint(Path(path)).parameters.items()}


def saved_step(path):
    return load_checkpoint(Path(path)).progress["step"]
