#!/usr/bin/env python3
"""Train the same models in nnlm and in PyTorch, taking turns, and compare their speed.

By default all workloads run, and on the CPU also the measurements of nnlm alone.

\b
Example:
  python scripts/benchmark.py --text data/ptb/ptb.train.txt ptb-gated
"""

import math
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click
from bench.checks import CHECKS, GPU_CHECKS
from bench.earlier import Earlier, check_out
from bench.remote import NNLM, TORCH, Remote, medians
from bench.workloads import WORKLOADS

from nnlm.backend.cpu.device import available_cores
from nnlm.data.text.prepare import write_text_corpus

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PATH = click.Path(exists=True, path_type=Path)
CAPTURED_TORCH = "bench.torch_contestant:CapturedTorch"
LOSS_TOLERANCES = {"float32": 1e-4, "tf32": 1e-3, "bfloat16": 1e-2}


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
    compiled: bool
    batch_size: int | None
    precision: str
    against: str | None

    @property
    def earlier(self):
        """Where that commit is checked out."""
        return self.folder / "earlier"

    def workload(self, name):
        # PyTorch computes in float32 on a CPU, so nnlm must too.
        settings = [] if self.device == "cpu" else [f"training.precision={self.precision}"]
        if self.batch_size:
            settings.append(f"training.batch_size={self.batch_size}")
        return replace(WORKLOADS[name], settings=tuple(settings))

    def corpus(self, name):
        return WORKLOADS[name].corpus(self.folder, self.text, self.speech)


class Race:
    """One workload's contestants, compiled and warm. They end with the `stack`."""

    def __init__(self, name, corpus, options, stack):
        self.options = options
        arguments = options.workload(name), corpus, options.device, options.threads
        self.nnlm = stack.enter_context(Remote(NNLM, *arguments))
        self.rivals = rivals = {"PyTorch eager": stack.enter_context(Remote(TORCH, *arguments))}
        if options.compiled:
            rivals["PyTorch compiled"] = stack.enter_context(Remote(TORCH, *arguments, True))
        if options.compiled and options.device != "cpu" and WORKLOADS[name].words:  # chunks of one shape
            rivals["PyTorch captured"] = stack.enter_context(Remote(CAPTURED_TORCH, *arguments))
        loss, noise = self.nnlm("first_loss")
        rival_loss = rivals["PyTorch eager"]("first_loss", noise)
        if not math.isclose(loss, rival_loss, rel_tol=LOSS_TOLERANCES[options.precision]):
            raise click.ClickException(f"{name}: the losses differ: nnlm {loss}, PyTorch {rival_loss}")
        padding = self.nnlm("padding")
        self.heading = f"first loss {loss:.5f}, in PyTorch {rival_loss:.5f}; {padding:.1%} padding"

        self.trainers = {"nnlm": self.nnlm} | rivals
        if options.against:
            earlier = stack.enter_context(Earlier(options.earlier, *arguments))
            self.trainers[f"nnlm at {options.against} "] = earlier
        with ThreadPoolExecutor() as pool:  # compiling takes long, so all do it at once
            list(pool.map(self._warm_up, self.trainers.values()))

    def _warm_up(self, trainer):
        trainer("start")
        trainer("warm_up", self.options.seconds / 2)

    def _turn(self):
        return [
            self.nnlm("limit", self.options.seconds),
            self.nnlm("peak") if self.options.device == "cpu" else math.nan,
            *(each("time", self.options.seconds) for each in self.trainers.values()),
        ]

    def results(self):
        yield self.heading
        memory = [each("peak_megabytes") for each in self.trainers.values()]  # before `limit` adds its own
        limit, peak, *speeds = medians(self.options.rounds, self._turn)
        for label, speed, megabytes in zip(self.trainers, speeds, memory, strict=True):
            ratio = "" if label == "nnlm" else f"; nnlm is {speeds[0] / speed:.2f} times as fast"
            yield f"{label:17}{speed:>11,.0f} tokens/s, {megabytes:>5,.0f} MB on the host{ratio}"
        fastest = max(speeds[1 : 1 + len(self.rivals)])
        yield f"{speeds[0] / fastest:.2f} times the fastest PyTorch"
        yield f"{1 - speeds[0] / limit:.0%} of a step is outside the products"
        if self.options.device == "cpu":
            own, products = speeds[0] / peak, limit / peak
            yield f"{own:.0%} of the multiply-add peak; the products alone reach {products:.0%}"


def compare(name, options):
    with ExitStack() as stack:
        yield from Race(name, options.corpus(name), options, stack).results()


def compare_together(entries):
    """Compile all races side by side, which saves minutes of a GPU's time, and then time them one by one."""
    corpora = [options.corpus(name) for name, options in entries]
    with ExitStack() as stack, ThreadPoolExecutor(len(entries)) as pool:
        races = [
            pool.submit(Race, name, corpus, options, stack)
            for (name, options), corpus in zip(entries, corpora, strict=True)
        ]
        wait(races)
        for (name, options), race in sorted(zip(entries, races, strict=True), key=_failed):
            report(name, options, race.result().results())


def _failed(entry):
    """Failed races are reported last, so that they cost the others nothing."""
    return entry[1].exception() is not None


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
@click.argument("names", nargs=-1, type=click.Choice([*WORKLOADS, *CHECKS, *GPU_CHECKS]))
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
    "--precision", type=click.Choice(LOSS_TOLERANCES), default="float32", help="Of a GPU's products."
)
@click.option("--threads", default=available_cores())
@click.option("--rounds", default=7, help="The medians of this many turns are reported.")
@click.option("--seconds", default=1.5, help="The length of a turn.")
@click.option("--compiled/--no-compiled", default=True, help="Whether torch.compile takes part.")
@click.option("--against", metavar="REV", help="This commit takes part too: 3d98f7b, or any later one.")
def main(names, sizes, **given):
    with tempfile.TemporaryDirectory() as folder:
        common = Options(Path(folder), batch_size=None, **given)
        if common.against:
            check_out(common.against, common.earlier)
        on_cpu = common.device == "cpu"
        names = names or [*WORKLOADS, *(CHECKS if on_cpu else ())]
        entries = [
            (name, replace(common, batch_size=size))
            for name in names
            if name in WORKLOADS
            for size in sizes or [None]
        ]
        if entries and not on_cpu and not common.curve:
            compare_together(entries)
        else:
            for name, options in entries:
                report(name, options, (follow if common.curve else compare)(name, options))
        for name in names:
            if name not in WORKLOADS:
                options = replace(common, batch_size=sizes[0] if sizes else None)
                report(name, options, (CHECKS | GPU_CHECKS)[name](options))


if __name__ == "__main__":
    main()
