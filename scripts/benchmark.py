#!/usr/bin/env python3
"""Train the same models in nnlm and in PyTorch, taking turns, and compare their speed.

By default all workloads run, and on the CPU also the measurements of nnlm alone. The name `training`
stands for all workloads. In the last table, brackets say how many times as fast nnlm is.

\b
Examples:
  python scripts/benchmark.py --text data/ptb/ptb.train.txt ptb-gated
  python scripts/benchmark.py training --precision bfloat16
  python scripts/benchmark.py training --no-pytorch --against HEAD~1
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import click
from bench.checks import CHECKS, GPU_CHECKS
from bench.earlier import check_out
from bench.races import LOSS_TOLERANCES, Race, fill_caches, unrun
from bench.remote import NNLM, TORCH, Remote
from bench.tables import summary
from bench.workloads import WORKLOADS

from nnlm.backend.cpu.device import available_cores
from nnlm.backend.select import open_device
from nnlm.data.text.prepare import write_text_corpus
from nnlm.errors import InputError

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PATH = click.Path(exists=True, path_type=Path)


@dataclass(frozen=True)
class Options:
    folder: Path
    text: Path | None
    speech: Path | None
    curve: Path | None
    posteriors: Path | None
    ngram: Path | None
    lm: Path | None
    device: str
    threads: int
    rounds: int
    seconds: float
    patience: float | None
    pytorch: bool
    compiled: bool
    tailored: bool
    batch_size: int | None
    precision: str
    against: str | None

    @property
    def earlier(self):
        """Where that commit is checked out."""
        return self.folder / "earlier"

    def workload(self, name, precision=None):
        settings = [f"training.precision={precision or self.precision}"]
        if self.batch_size:
            settings.append(f"training.batch_size={self.batch_size}")
        return replace(WORKLOADS[name], settings=tuple(settings))

    def corpus(self, name):
        return WORKLOADS[name].corpus(self.folder, self.text, self.speech)


def check_device(options):
    try:
        device = open_device(options.device, 1)
    except InputError as error:
        raise click.UsageError(str(error)) from None
    if not device.has(options.precision):
        raise click.UsageError(f"--precision: {device.description} has no fast {options.precision}")


def compare(races, record):
    """Run the races one by one, and return their results."""
    for race in races if record else ():  # so that those which time does not allow are seen to be missing
        unrun(*race).append_to(record)
    if races and races[0][1].device != "cpu":
        fill_caches(races)
    results = []
    for name, options in races:
        with Race(name, options) as race:
            report(name, options, race.run())
            if record:
                race.result.append_to(record)
        results.append(race.result)
    return results


def report(name, options, lines):
    click.echo(f"{name}, {options.batch_size} lanes" if options.batch_size else name)
    for line in lines:
        click.echo(f"  {line}")


def follow(name, options):
    valid, curves = options.folder / "valid.h5", []
    write_text_corpus([options.curve], valid)
    arguments = options.workload(name), options.corpus(name), options.device, options.threads
    for kind in (NNLM, TORCH):
        with Remote(kind, *arguments) as trainer:
            curves.append(trainer("follow", valid, 4))
    for (step, own), (_, rival) in zip(*curves, strict=True):
        yield f"step {step:5}: validation perplexity {own:7.2f}, in PyTorch {rival:7.2f}"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(["training", *WORKLOADS, *CHECKS, *GPU_CHECKS]))
@click.option("--text", type=FILE, help="Penn Treebank's training text, or what ngrams scores.")
@click.option("--speech", type=FILE, help="A corpus of labelled utterances; by default, random ones.")
@click.option("--curve", type=FILE, help="Instead of timing, compare an epoch on this validation text.")
@click.option("--posteriors", type=PATH, help="For decoding: tokens.txt, and {dev,test}.{npz,ref}.")
@click.option("--ngram", type=FILE, help="For decoding and ngrams: an ARPA file.")
@click.option("--lm", type=PATH, help="For decoding: a network to fuse as well.")
@click.option("--device", default="cpu", metavar="cpu|cuda[:N]")
@click.option(
    "--batch-size",
    "sizes",
    type=int,
    multiple=True,
    help="Lanes a step; by default the config's. Repeatable.",
)
@click.option(
    "--precision", type=click.Choice(LOSS_TOLERANCES), default="float32", help="Of every contestant."
)
@click.option("--threads", default=available_cores())
@click.option("--rounds", default=7, help="The medians of this many turns are reported.")
@click.option("--seconds", default=1.5, help="The length of a turn.")
@click.option("--patience", type=float, help="A contestant fails if it gives no answer in so many seconds.")
@click.option("--pytorch/--no-pytorch", default=True, help="Whether PyTorch takes part.")
@click.option("--tailored", is_flag=True, help="On a GPU, nnlm also takes part with tailored kernels.")
@click.option("--compiled/--no-compiled", default=True, help="Whether torch.compile takes part.")
@click.option("--against", metavar="REV", help="This commit takes part too: 3d98f7b, or any later one.")
@click.option("--record", type=Path, help="Append each race's result to this file, as a line of JSON.")
def main(names, sizes, record, **given):
    with tempfile.TemporaryDirectory() as folder:
        common = Options(Path(folder), batch_size=None, **given)
        check_device(common)
        if common.against:
            check_out(common.against, common.earlier)
        names = names or ["training", *(CHECKS if common.device == "cpu" else ())]
        names = [each for name in names for each in (WORKLOADS if name == "training" else [name])]
        races = [
            (name, replace(common, batch_size=size))
            for name in names
            if name in WORKLOADS
            for size in sizes or [None]
        ]
        results = [] if common.curve else compare(races, record)
        for name, options in races if common.curve else ():
            report(name, options, follow(name, options))
        for name in names:
            if name not in WORKLOADS:
                options = replace(common, batch_size=sizes[0] if sizes else None)
                report(name, options, (CHECKS | GPU_CHECKS)[name](options))
    if results:
        click.echo(f"\n{summary(results)}")
    sys.exit(any("failed" in result.speeds.values() for result in results))


if __name__ == "__main__":
    main()
