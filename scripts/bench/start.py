"""How long commands take to start, each in a new process."""

import compileall
import subprocess
import tempfile
import time
from pathlib import Path

from bench.earlier import PYTHON, ROOT, environment
from bench.remote import medians
from bench.workloads import WORKLOADS

LIBRARIES = "numpy, h5py, click, yaml, pydantic"


def _seconds(*arguments, tree=ROOT, **variables):
    begun = time.perf_counter()
    job = subprocess.run([*PYTHON, *arguments], env=environment(tree) | variables, capture_output=True)
    if job.returncode:
        raise RuntimeError(job.stderr.decode())
    return time.perf_counter() - begun


def _compute(options):
    return f"--device={options.device}", f"--threads={options.threads}"


def _warm(options, folder):
    settings = f"data={{train: {options.corpus('ptb-fast')}, valid: null}}", "training.max_steps=2"
    train = "train", WORKLOADS["ptb-fast"].config, f"--output={folder / 'run'}"
    _seconds("-m", "nnlm", *train, *(f"--set={setting}" for setting in settings), *_compute(options))
    (folder / "line.txt").write_text("the price of the stock rose\n")
    score = "-m", "nnlm", "score", folder / "run", folder / "line.txt", *_compute(options)

    def turn():
        return _seconds(*score), _seconds("-c", f"import {LIBRARIES}")

    turn()  # fills the caches
    own, floor = medians(options.rounds, turn)
    return f"score on one line: {own:.2f} s, {own / floor:.2f} times the {floor:.2f} s to import {LIBRARIES}"


def _cold(options, folder):
    _seconds("-m", "nnlm", "init", folder / "demo")

    def train(tree):
        with tempfile.TemporaryDirectory(dir=folder) as new:
            command = "train", folder / "demo/config.yaml", f"--output={new}/run", *_compute(options)
            return _seconds("-m", "nnlm", *command, tree=tree, NUMBA_CACHE_DIR=f"{new}/cache")

    own, earlier = medians(options.rounds, lambda: (train(ROOT), train(options.earlier)))
    share = f"{own / earlier:.2f} of the {earlier:.1f} s of {options.against}"
    return f"the demo's train with a cold cache: {own:.1f} s, {share}"


def start(options):
    compileall.compile_dir(ROOT / "nnlm", quiet=1)  # as an install does
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        yield _warm(options, Path(folder))
        if options.against:
            yield _cold(options, Path(folder))
