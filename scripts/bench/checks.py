"""The benchmark's measurements of nnlm alone."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from bench.decoding import decoding
from bench.feeding import feeding
from bench.ngrams import ngrams
from bench.remote import NNLM, Remote, medians
from bench.runtime import lengths, stepping
from bench.start import start
from bench.workloads import CONFIGS, WORKLOADS, Workload, write_words
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import Weighted
from nnlm.data.text.prepare import write_text_corpus
from nnlm.metrics.curves import read_metrics
from nnlm.training.start import Start
from nnlm.training.step import profile as step_profile

REPEATING_MUON = (
    "import nnlm.__main__, nnlm.optim.optimizer as o; o.SharedDirections = lambda *_: None; "
    "nnlm.__main__.main()"
)
LARGE_VOCABULARY = 800_000


def vocabulary(options):
    """A step's cost with many more words, none of which the text uses."""
    small, large = options.corpus("ptb-nce"), options.folder / "large.h5"
    shutil.copy(small, large)
    with h5py.File(large, "r+") as file:
        words = list(file["tokens"].pop("vocabulary").asstr())
        file["tokens/vocabulary"] = words + [
            f"<unused{index}>" for index in range(len(words), LARGE_VOCABULARY)
        ]
    for optimizer in ("sgd", "adamw"):
        workload = replace(WORKLOADS["ptb-nce"], settings=(f"training.optimizer={optimizer}",))
        with (
            Remote(NNLM, workload, small, options.device, options.threads) as few,
            Remote(NNLM, workload, large, options.device, options.threads) as many,
        ):
            for trainer in (few, many):
                trainer("start")
                trainer("warm_up", 3 * options.seconds)
            speeds = medians(options.rounds, lambda: [each("time", options.seconds) for each in (few, many)])
        yield (
            f"{optimizer}: {speeds[0]:,.0f} tokens/s with {len(words):,} words, {speeds[1]:,.0f} with "
            f"{LARGE_VOCABULARY:,}; a step costs {speeds[0] / speeds[1]:.2f} times as much"
        )


def evaluation(options):
    for name in ("ptb-softmax", "ptb-gated"):
        with Remote(NNLM, WORKLOADS[name], options.corpus(name), options.device, options.threads) as trainer:
            trainer("start")
            speed, limit = medians(options.rounds, lambda: trainer("evaluate", options.seconds / 2))
        yield f"{name}: {speed:,.0f} tokens/s, {speed / limit:.0%} of the limit"


def prepare(options):
    text = options.folder / "text.txt"
    with Corpus(options.corpus("ptb-nce")) as corpus:
        tokens = corpus.streams["tokens"]
        words = np.array(tokens.vocabulary, object)[np.concatenate(list(tokens.blocks()))]
        text.write_text(
            5 * "".join(" ".join(line) + "\n" for line in np.split(words, tokens.offsets[1:-1])), "utf-8"
        )

    def turn():
        begun = time.perf_counter()
        return [
            write_text_corpus([text], options.folder / "prepared.h5").words / (time.perf_counter() - begun)
        ]

    yield f"{medians(options.rounds, turn)[0]:,.0f} words/s"


def ranks(options):
    """`nnlm train` itself, with one thread a rank. The unconnected jobs have half the lanes each."""
    mpiexec = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    if not mpiexec:
        yield "not measured: there is no mpiexec"
        return
    for name, steps in ("ptb-softmax", 20), ("ptb-quick", 80):
        yield f"{name}: {_on_ranks(options, [mpiexec, '-n', '2'], name, steps)}"


def _on_ranks(options, launcher, name, steps):
    workload, corpus = WORKLOADS[name], options.corpus(name)
    settings = workload.load(corpus).training
    train = ["train", workload.config, f"--set=data.train={corpus}", "--set=data.valid=null", "--threads=1"]
    train += [f"--device={options.device}", "--set=training.check_learning=false"]
    train += [f"--set=training.max_steps={steps}", f"--set=training.validate_every={steps // 4}"]
    alone = [sys.executable, "-m", "nnlm", *train]
    half = [*alone, f"--set=training.batch_size={settings.batch_size // 2}"]
    commands = [alone, [*launcher, *alone]]
    if settings.optimizer.type == "muon":
        commands.append([*launcher, sys.executable, "-c", REPEATING_MUON, *train])

    def speed(command):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            run = Path(folder, "run")
            job = subprocess.run([*command, "--output", run], capture_output=True, text=True)
            if job.returncode:
                raise RuntimeError(job.stderr)
            lines = read_metrics(run)[1:]  # the first steps warm up
        return statistics.median(line["tokens_per_second"] for line in lines)

    def turn():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(speed, [half, half])), *map(speed, commands)

    limit, one, two, *repeating = medians(options.rounds, turn)
    return (
        f"{one:,.0f} tokens/s on one rank, {two:,.0f} on two; {two / one:.2f} times as fast, "
        f"and {two / limit:.0%} as fast as two unconnected jobs"
        + "".join(f"; sharing Muon makes it {two / each:.2f} times as fast" for each in repeating)
    )


def billion_words(options):
    """configs/billion-words.yaml as it stands, on made-up text with its vocabulary."""
    corpus = options.folder / "billion-words.h5"
    write_words(corpus, LARGE_VOCABULARY, tokens=10_000_000)
    settings = "data.valid=null", "data.vocabulary={}"
    workload = Workload(CONFIGS / "billion-words.yaml", "", LARGE_VOCABULARY, settings)
    with Remote(NNLM, workload, corpus, options.device, options.threads) as trainer:
        trainer("start")
        trainer("warm_up", options.seconds)
        speed = medians(options.rounds, lambda: [trainer("time", 2 * options.seconds)])[0]
        yield f"{speed:,.0f} tokens/s, in {trainer('gpu_megabytes'):,.0f} MB of the GPU's memory"


def profile(options):
    """What `nnlm train --profile` prints for ptb-fast, at a GPU's batch size."""
    settings = f"training.batch_size={options.batch_size or 2000}", f"training.precision={options.precision}"
    path = options.corpus("ptb-fast")
    config = replace(WORKLOADS["ptb-fast"], settings=settings).load(path)
    with Corpus(path) as corpus:
        graph, ops = (
            Start(config).graph([Weighted(corpus)]),
            Ops(open_device(options.device, options.threads)),
        )
        yield from step_profile(ops, graph, graph.examples(corpus), config.training).splitlines()


GPU_CHECKS = {"billion-words": billion_words, "profile": profile}
CHECKS = {
    check.__name__: check
    for check in (vocabulary, evaluation, prepare, feeding, ranks, stepping, lengths, start, decoding, ngrams)
}
