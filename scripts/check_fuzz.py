#!/usr/bin/env python3
"""Damage each kind of input at random, and check that nnlm gives no traceback, crash or hang.

A corpus or checkpoint with checksums must also either be refused or give its old result.
"""

import random
import re
import shutil
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

import click
import h5py
import numpy as np
import soundfile
from forked import ONE_CORE, exit_code, forked, here, write_text

CONFIG = """\
model:
  blocks:
    mix: [{name: m, type: fsmn, size: 8, order: 3, stride: 2}, {type: add, from: [input, m@-1]}]
  layers:
    - {type: embedding, size: 4, context: 2, scale: 2}
    - {block: mix, repeat: 2, clip: {threshold: 1}}
    - {type: nce, noise: 16, power: 0.75, ln_z: 0}
  initial: {mix1.m.linear: 0.5}
  warmup: 0
data: {train: text.txt, valid: text.txt, vocabulary: {size: 20}, units: words}
training:
  batch_size: 4
  chunk_size: 8
  accumulate: 1
  seed: 1
  optimizer: {type: adamw, learning_rate: 0.01, betas: [0.9, 0.99]}
  schedule: {type: cosine, warmup_steps: 1}
"""
ODD_WORDS = (
    *("0", "-1", "2147483647", "99999999999999999999", "1e308", "1e-320", "nan", "inf", "null", "true", "''"),
    *(
        "[]",
        "{}",
        "[[1]]",
        "{1: 2}",
        "*a",
        "&a",
        "!!binary x",
        "!!set {a}",
        "? [a]",
        "<<",
        "m@-999999",
        "input",
    ),
    *('"\\0"', "é", "٣", "²", "\ufeff", "\0", "\n", "\t", ",", '"', "[", "]", ""),
)
TRAIN = "train", "config.yaml", *ONE_CORE, "--set=training.max_steps=2", "--output"
READERS = {  # each file, and a command that reads it
    "corpus.h5": ("eval", "run", "corpus.h5", "--json", *ONE_CORE),
    "model.h5": ("eval", "model.h5", "corpus.h5", "--json", *ONE_CORE),
    "old-corpus.h5": ("eval", "old-model.h5", "old-corpus.h5", *ONE_CORE),
    "old-model.h5": ("eval", "old-model.h5", "old-corpus.h5", *ONE_CORE),
    "config.yaml": (*TRAIN, "out/run"),
    "text.txt": ("prepare", "text", "text.txt", "-o", "out/x.h5"),
    "words.txt": ("prepare", "text", "text.txt", "--vocab=words.txt", "-o", "out/x.h5"),
    "table.csv": ("prepare", "table", "table.csv", "--targets=y", "--sequence=id", "-o", "out/x.h5"),
    "list.nbest": ("rescore", "run", "list.nbest", *ONE_CORE),
    "nbest/text": ("rescore", "run", "nbest", *ONE_CORE),
    "nbest/ac_cost": ("rescore", "run", "nbest", *ONE_CORE),
    "text.ark": ("prepare", "kaldi", "text.ark", "-o", "out/x.h5"),
    "binary.ark": ("prepare", "kaldi", "binary.ark", "-o", "out/x.h5"),
    "feats.scp": ("prepare", "kaldi", "feats.scp", "-o", "out/x.h5"),
    "labels": ("prepare", "kaldi", "text.ark", "--alignments=labels", "-o", "out/x.h5"),
    "features.h5": ("prepare", "kaldi", "features.h5", "-o", "out/x.h5"),
    "sound.wav": ("prepare", "audio", "sound.wav", "-o", "out/x.h5"),
}
RELEASED = Path(__file__).resolve().parents[1] / "tests/released/v1"  # these lack most checksums
GUARDED = "corpus.h5", "model.h5"
BINARY = ".h5", "binary.ark", ".wav"


def write_samples():
    Path("nbest").mkdir()
    for name, text in {
        "config.yaml": CONFIG,
        "words.txt": "a 0\nb 1\nc 2\n",
        "table.csv": "id,x,y\na,1.5,2\na,3,4e1\nb,-5,6\n",
        "list.nbest": "-1 -2 2 a b\n-1.5 -3 1 c\n",
        "nbest/text": "u-1 a b\nu-2 c\n",
        "nbest/ac_cost": "u-1 1.5\nu-2 2\n",
        "nbest/ref": "u a b\n",
        "text.ark": "u [\n 1 2\n 3 4 ]\nv [\n 5 6 ]\n",
        "labels": "u 0 1\nv 2\n",
        "feats.scp": "u binary.ark:2[0:1]\n",
    }.items():
        Path(name).write_text(text)
    write_text("text.txt", 0, 20)
    Path("binary.ark").write_bytes(b"u \0BFM \4\2\0\0\0\4\2\0\0\0" + np.ones(4, "<f4").tobytes())
    soundfile.write("sound.wav", [0.1, -0.1] * 120, 8000)
    with h5py.File("features.h5", "w") as file:
        file["u"], file["v"] = np.ones((2, 3, 2))
    here("prepare", "text", "text.txt", "-o", "corpus.h5")
    here(*TRAIN, "run")
    shutil.copy("run/best.h5", "model.h5")
    shutil.copy(RELEASED / "text.h5", "old-corpus.h5")
    shutil.copy(RELEASED / "text-last.h5", "old-model.h5")


def damaged(name, original, chance):
    if not name.endswith(BINARY) and chance.random() < 0.8:
        pattern = r"(?<=: )[\w.]+|[\w.@-]+(?=[],])" if name.endswith(".yaml") else r"[\w.]+"
        text = original.decode()
        word = chance.choice(list(re.finditer(pattern, text)))
        return (text[: word.start()] + chance.choice(ODD_WORDS) + text[word.end() :]).encode()
    data = bytearray(original)
    at = max(0, chance.choice(np.flatnonzero(data)) + chance.randint(-2, 0))  # much of HDF5 is padding
    kind = chance.choice(["bit", "bit", "run", "zeros", "cut"])
    if kind == "bit":
        data[at] ^= 1 << chance.randrange(8)
    else:
        size = len(data[at : at + chance.randint(1, 64)])
        data[at : None if kind == "cut" else at + size] = (
            chance.randbytes(size) if kind == "run" else bytes(size * (kind == "zeros"))
        )
    return data


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(READERS))
@click.option("--cases", default=200, help="For each kind of input.")
@click.option("--seed", default=0)
@click.option("--keep", type=Path, default="exp/fuzz", help="A folder for the inputs that fail.")
def main(names, cases, seed, keep):
    keep, failures = keep.absolute(), 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_samples()
        for name in names or READERS:
            original, expected, codes = Path(name).read_bytes(), here(*READERS[name]), Counter()
            for case in range(cases):
                shutil.rmtree("out", ignore_errors=True)
                Path(name).write_bytes(damaged(name, original, random.Random(f"{name} {seed} {case}")))
                with forked(*READERS[name]) as (process, log):
                    message, code = log.read(), exit_code(process)
                codes[code] += 1
                wrong = name in GUARDED and not code and Path("stdout").read_text() != expected
                if (
                    wrong
                    or "Traceback" in message
                    or not (code in (0, 2) or (code == 1 and "diverged" in message))
                ):
                    failures += 1
                    keep.mkdir(parents=True, exist_ok=True)
                    kept = shutil.copy(name, keep / f"{case}-{Path(name).name}")
                    click.echo(f"{kept}: {'another result' if wrong else f'exit {code}'}\n{message[-400:]}")
            Path(name).write_bytes(original)
            click.echo(f"{name}: {codes[0]} read, {codes[2]} refused, of {cases}")
    if failures:
        raise click.ClickException(f"{failures} inputs were mishandled")


if __name__ == "__main__":
    main()
