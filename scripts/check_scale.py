#!/usr/bin/env python3
"""Time and peak memory of prepare, one epoch of train, and eval, on large random texts.

The model is tiny, so that reading the data is much of the work. It needs 1.2 GB in the temporary folder.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import click

CONFIG = """
model:
  layers: [{type: embedding, size: 8}, {type: memory, order: 3}, {type: nce, noise: 8, tie: true}]
data: {train: text.h5}
training: {batch_size: 128, chunk_size: 128, epochs: 1, checkpoint_every: null}
output: run
"""
WORDS = [f"w{index * index % 61}" for index in range(1000)]


def measure(*arguments):
    """In a process of its own. This one stays small, since a child's peak starts at its parent's."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "nnlm", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(log)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{arguments[0]} {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB"


def check(words, one_line):
    block = "".join(f"{word}{' ' if one_line or at % 20 else chr(10)}" for at, word in enumerate(WORDS, 1))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("config.yaml").write_text(CONFIG)
        with Path("text.txt").open("w") as file:
            file.writelines(block for _ in range(words // len(WORDS)))
        mode = "streamed" if one_line else "unordered"
        return [
            measure("prepare", "text", "text.txt", "-o", "text.h5"),
            measure("train", "config.yaml", f"--set=training.mode={mode}"),
            measure("eval", "run", "text.h5", "--chunk-size=1024"),
        ]


@click.command(help=__doc__)
def main():
    for one_line in (False, True):
        check(100_000, one_line)  # compiles the kernels
    for words, one_line in ((10_000_000, False), (100_000_000, False), (17_000_000, True)):
        click.echo(f"{words:,} words, {'on one line' if one_line else '20 a line'}: ", nl=False)
        click.echo("; ".join(check(words, one_line)))


if __name__ == "__main__":
    main()
