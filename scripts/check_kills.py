#!/usr/bin/env python3
"""Kill training again and again, and check that it always ends as an undisturbed run does.

A third of the kills are aimed at a newbob rollback and the save after it. The rest come at random.
"""

import itertools
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import click
from forked import ONE_CORE, exit_code, forked, here, write_text

from nnlm.network.checkpoint import load_checkpoint

CONFIG = """
model:
  layers:
    - {type: embedding, size: 8}
    - {type: dropout}
    - {type: fsmn, size: 32, order: 3}
    - {type: nce, noise: 16}
data: {train: train.txt, valid: valid.txt, test: valid.txt}
training:
  mode: streamed
  batch_size: 4
  chunk_size: 16
  epochs: 30
  checkpoint_every: 4
  optimizer: {learning_rate: 0.05}
  schedule: {type: newbob, halvings: 3}
"""
TRAIN = "train", "config.yaml", *ONE_CORE, "--output"


def outcome(run):
    """All that a run leaves, but for times."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    weights = {name: load_checkpoint(Path(run, name)).parameters for name in ("best.h5", "last.h5")}
    return {
        "metrics": [{key: value for key, value in line.items() if "second" not in key} for line in lines],
        "weights": {(file, name): each.tobytes() for file in weights for name, each in weights[file].items()},
        "test figures": Path(run, "test.json").read_text(),
        "files": sorted(path.name for path in Path(run).rglob("*")),
    }


def attempt(aimed, delay):
    """Where the kill landed, or None if the run had finished."""
    with forked(*TRAIN, "run") as (process, log):
        seen = "".join(itertools.takewhile(lambda line: "newbob: back" not in line, log)) if aimed else ""
        time.sleep(delay)
        os.kill(process, signal.SIGKILL)
        seen, code = seen + log.read(), exit_code(process)
    if code not in (0, -signal.SIGKILL):
        raise click.ClickException(f"training ended with {code}:\n{seen}")
    if not code or Path("run/test.json").exists():
        return None
    saving = any(Path("run").rglob("*.nnlm-tmp"))
    return "at a rollback" if aimed else "during a save" if saving else "elsewhere"


@click.command(help=__doc__)
@click.option("--kills", default=100)
def main(kills):
    chance, landed, runs = random.Random(0), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("config.yaml").write_text(CONFIG)
        write_text("train.txt", 0, 100)
        write_text("valid.txt", 1, 50)
        here(*TRAIN, "whole")
        expected = outcome("whole")
        seconds = json.loads(Path("whole/metrics.jsonl").read_text().splitlines()[-1])["seconds"]
        if "newbob: back" not in Path("whole/train.log").read_text():
            raise click.ClickException("the undisturbed run has no rollback to aim at")
        while landed.total() < kills:
            while landed.total() < kills:
                aimed = chance.random() < 1 / 3
                if not (place := attempt(aimed, chance.uniform(0, 0.005 if aimed else 0.1 + seconds / 3))):
                    break
                landed[place] += 1
            here(*TRAIN, "run")
            if differing := [name for name, found in outcome("run").items() if found != expected[name]]:
                raise click.ClickException(f"after {dict(landed)}, these differ: {', '.join(differing)}")
            shutil.rmtree("run")
            runs += 1
    click.echo(f"{kills} kills {dict(landed)}; all {runs} runs ended as the undisturbed one")


if __name__ == "__main__":
    main()
