#!/usr/bin/env python3
"""Train the same models in nnlm and in PyTorch, taking turns, and compare their speed.

\b
Example:
  python scripts/benchmark.py --text data/ptb/ptb.train.txt ptb-gated
"""

import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from bench import contestants
from bench.workloads import WORKLOADS

from nnlm.backend.cpu.device import available_cores
from nnlm.data.prepare_text import prepare_text

_contestant = None


def _create(kind, *arguments):
    global _contestant
    _contestant = kind(*arguments)


def _call(method, *arguments):
    return getattr(_contestant, method)(*arguments)


class Remote(ProcessPoolExecutor):
    """A contestant in another process, which sleeps while it is not its turn."""

    def __init__(self, *arguments):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(_create, *arguments).result()

    def __call__(self, method, *arguments):
        return self.submit(_call, method, *arguments).result()


def compare(name, corpus, device, threads, rounds, seconds):
    arguments = WORKLOADS[name], corpus, device, threads
    with Remote(contestants.Nnlm, *arguments) as nnlm, Remote(contestants.Torch, *arguments) as eager:
        loss, noise = nnlm("first_loss")
        rival_loss = eager("first_loss", noise)
        if not math.isclose(loss, rival_loss, rel_tol=1e-4):
            raise click.ClickException(f"{name}: the losses differ: nnlm {loss}, PyTorch {rival_loss}")
        trainers = {"nnlm": nnlm, "PyTorch eager": eager}
        for trainer in trainers.values():
            trainer("start")
            trainer("warm_up", seconds)
        turns = [[trainer("time", seconds) for trainer in trainers.values()] for _ in range(rounds)]
        speeds = dict(zip(trainers, map(statistics.median, zip(*turns, strict=True)), strict=True))
        click.echo(
            f"{name}: first loss {loss:.5f}, in PyTorch {rival_loss:.5f}; {nnlm('padding'):.1%} padding"
        )
        for label, trainer in trainers.items():
            click.echo(f"  {label:18}{speeds[label]:>10,.0f} tokens/s {trainer('peak_megabytes'):>7,.0f} MB")
        click.echo(f"  nnlm is {speeds['nnlm'] / speeds['PyTorch eager']:.2f} times as fast")


def follow(name, corpus, valid, device, threads):
    curves = []
    for kind in (contestants.Nnlm, contestants.Torch):
        with Remote(kind, WORKLOADS[name], corpus, device, threads) as trainer:
            curves.append(trainer("follow", valid, 4))
    click.echo(f"{name}: validation perplexity over one epoch")
    for (step, own), (_, rival) in zip(*curves, strict=True):
        click.echo(f"  step {step:5}: nnlm {own:7.2f}, PyTorch {rival:7.2f}")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--text",
    type=click.Path(exists=True, path_type=Path),
    help="Penn Treebank's training text; by default, random words.",
)
@click.option(
    "--speech",
    type=click.Path(exists=True, path_type=Path),
    help="A corpus of labelled utterances; by default, random ones.",
)
@click.option(
    "--curve",
    type=click.Path(exists=True, path_type=Path),
    metavar="VALID_TEXT",
    help="Instead of timing, compare validation curves over an epoch (softmax models).",
)
@click.option("--device", default="cpu", metavar="cpu|cuda[:N]")
@click.option("--threads", default=available_cores())
@click.option("--rounds", default=7, help="The medians of this many turns are reported.")
@click.option("--seconds", default=2.0, help="The length of a turn.")
def main(names, text, speech, curve, device, threads, rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        for name in names or WORKLOADS:
            corpus = WORKLOADS[name].corpus(folder, text, speech)
            if curve:
                prepare_text([curve], Path(folder, "valid.h5"))
                follow(name, corpus, Path(folder, "valid.h5"), device, threads)
            else:
                compare(name, corpus, device, threads, rounds, seconds)


if __name__ == "__main__":
    main()
