"""A race: the contestants train one workload, taking turns. One that fails loses only its own figures."""

import math
import statistics
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import click

from bench.earlier import Earlier
from bench.remote import NNLM, TORCH, Remote
from bench.tables import CAPTURED, COMPILED, EAGER, FLOAT32, OWN, TAILORED, Result
from bench.workloads import WORKLOADS

LOSS_TOLERANCES = {"float32": 1e-4, "tf32": 1e-3, "bfloat16": 1e-2}


def entrants(name, options):
    """What starts each contestant, by its label."""
    workload, on_gpu = options.workload(name), options.device != "cpu"
    where = options.corpus(name), options.device, options.threads
    remote = partial(Remote, patience=options.patience)
    found = {OWN: partial(remote, NNLM, workload, *where)}
    if options.tailored:
        found[TAILORED] = partial(remote, "bench.contestants:Tailored", workload, *where)
    if options.against:
        found[f"nnlm at {options.against}"] = partial(Earlier, workload, options)
    if not options.pytorch:
        return found
    found[EAGER] = partial(remote, TORCH, workload, *where)
    if options.compiled:
        found[COMPILED] = partial(remote, TORCH, workload, *where, True)
    if options.compiled and on_gpu and WORKLOADS[name].words:  # chunks of one shape
        found[CAPTURED] = partial(remote, "bench.torch_contestant:CapturedTorch", workload, *where)
    if options.precision == "bfloat16" and not on_gpu:  # autocast does not pay on every processor
        found[FLOAT32] = partial(remote, TORCH, options.workload(name, "float32"), *where)
    return found


def unrun(name, options):
    """A race's result before it has any figures."""
    workload = WORKLOADS[name]
    settings = options.workload(name).load(options.corpus(name)).training
    tokens = settings.batch_size * settings.chunk_size if workload.words else None
    return Result(name, options.precision, tokens, dict.fromkeys(entrants(name, options), "not run"))


def fill_caches(races):
    """Compile all contestants side by side, which saves minutes of a GPU's time, and then end them.

    They tuned themselves on a busy card. Their successors find the code in the caches, and tune it alone.
    """

    def compile_one(enter):
        with enter() as contestant:
            contestant("start")
            contestant("warm_up", 0.01)

    found = [enter for race in races for label, enter in entrants(*race).items() if label != EAGER]
    with ThreadPoolExecutor(races[0][1].threads) as pool:
        for enter in found:
            pool.submit(compile_one, enter)  # a failure will recur in its race, and be reported there


class Race(ExitStack):
    """Its contestants end with its `with` block."""

    def __init__(self, name, options):
        super().__init__()
        self.options, self.entrants, self.result = options, entrants(name, options), unrun(name, options)
        self.running = {}

    def _fail(self, label, reason):
        click.echo(f"{self.result.workload}: {label} failed: {reason}", err=True)
        self.result.speeds[label] = "failed"
        self.running.pop(label, None)

    def _attempt(self, label, action):
        try:
            return action()
        except Exception:
            self._fail(label, traceback.format_exc())

    def _ask(self, label, *request):
        """None if the contestant fails, or has failed."""
        if label in self.running:
            return self._attempt(label, partial(self.running[label], *request))

    def _enter(self, label):
        if contestant := self._attempt(label, self.entrants[label]):
            self.running[label] = self.enter_context(contestant)

    def _check_losses(self, loss, noise):
        """If two differ, either may be wrong, so neither is timed."""
        found = {
            label: self._ask(label, "first_loss", noise) for label in (EAGER, COMPILED, CAPTURED, FLOAT32)
        }
        found = {label: other for label, other in found.items() if other is not None}
        for label, other in found.items():
            if not math.isclose(loss, other, rel_tol=LOSS_TOLERANCES[self.options.precision]):
                for each in OWN, label:
                    self._fail(each, f"the first loss is {loss} in nnlm, and {other} in {label}")
        return f"first loss {loss:.5f}" + (f", in PyTorch {found[EAGER]:.5f}" if EAGER in found else "")

    def _warm_up(self, label):
        self._ask(label, "start")
        self._ask(label, "warm_up", self.options.seconds / 2)

    def _prepare(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._enter, self.entrants))
        if first := self._ask(OWN, "first_loss"):
            yield self._check_losses(*first)
        # On a GPU, PyTorch chooses its kernels by timing them, so it must have the card to itself.
        with ThreadPoolExecutor(None if self.options.device == "cpu" else 1) as pool:
            list(pool.map(self._warm_up, list(self.running)))

    def _medians(self, requests):
        """Of those whose contestant lasts to the end."""
        turns = [[self._ask(*request) for request in requests] for _ in range(self.options.rounds)]
        figures = zip(requests, zip(*turns, strict=True), strict=True)
        return {
            (label, method): statistics.median(own)
            for (label, method, *_), own in figures
            if label in self.running and None not in own
        }

    def run(self):
        """Fill in the result, and yield the details that it lacks."""
        yield from self._prepare()
        result, seconds = self.result, self.options.seconds
        memory = {label: self._ask(label, "peak_megabytes") for label in self.entrants}  # `limit` adds to it
        requests = [(label, "time", seconds) for label in self.entrants]
        if self.options.device == "cpu":
            requests += [(OWN, "limit", seconds / 2), (OWN, "peak")]
        found = self._medians(requests)
        for label in filter(self.running.__contains__, self.entrants):
            result.speeds[label] = speed = found[label, "time"]
            yield f"{label:20}{speed:>11,.0f} tokens/s, {memory[label]:>5,.0f} MB on the host"
        if limit := found.get((OWN, "limit")):
            outside, padding = 1 - result.speeds[OWN] / limit, self._ask(OWN, "padding")
            yield f"{outside:.0%} of a step is outside the products; {padding:.1%} padding"
            if peak := found.get((OWN, "peak")):
                result.shares = result.speeds[OWN] / peak, limit / peak
