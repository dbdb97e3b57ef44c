#!/usr/bin/env python
"""Time `nnlm ngram` and KenLM's lmplz on one text, and compare every number in their files.

    python scripts/check_ngram.py train.txt --lmplz path/to/lmplz --order 4 --prune "0 2 3"

The text is plain, with one sentence a line. It fails if the files differ by over 1e-4 in log10.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

TOLERANCE = 1e-4


def timed(name, command):
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{shlex.join(map(str, command))} failed:\n{log.read().decode()}")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss >> 10:,} MB", flush=True)


def entries(path):
    """Each n-gram's hash, and its probability and backoff weight, sorted by the hash."""
    with path.open("rb") as file:
        lines = (fields for line in file if len(fields := line.rstrip(b"\n").split(b"\t")) > 1)
        rows = ((hash(each[1]), float(each[0]), float(each[2]) if each[2:] else 0) for each in lines)
        table = np.fromiter(rows, [("key", "i8"), ("probability", "f4"), ("backoff", "f4")])
    return table[np.argsort(table["key"])]


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, dir_okay=False))
@click.option("--lmplz", default="lmplz", help="The program.")
@click.option("--order", default="4")
@click.option("--prune", default="", help="The counts, in quotes.")
@click.option("--memory", default="512", help="Megabytes, for both.")
@click.option("--rounds", default=1, help="How often to time each.")
def main(text, lmplz, order, prune, memory, rounds):
    options = ["--order", order, *(["--prune", *prune.split()] if prune else [])]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "nnlm.arpa"), Path(folder, "lmplz.arpa")
        own = [sys.executable, "-m", "nnlm", "ngram", text, "-o", ours, "--memory", memory]
        rival = [lmplz, "--discount_fallback", "--text", text, "--arpa", theirs]
        rival += ["--memory", f"{memory}M", "--temp_prefix", folder]
        for _ in range(rounds):
            timed("nnlm", own + options)
            timed("lmplz", rival + options)
        found, expected = entries(ours), entries(theirs)
    if not np.array_equal(found["key"], expected["key"]):
        sys.exit(f"the n-grams differ: nnlm has {len(found):,}, and lmplz {len(expected):,}")
    worst = {name: np.abs(found[name] - expected[name]).max() for name in ("probability", "backoff")}
    print(f"{len(found):,} n-grams; largest differences:", *(f"{k} {v:.1e}" for k, v in worst.items()))
    sys.exit(int(not max(worst.values()) <= TOLERANCE))


if __name__ == "__main__":
    main()
