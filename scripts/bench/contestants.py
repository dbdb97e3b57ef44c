"""The trainers that are timed. Each lives in a process of its own, with its own threads and memory."""

import itertools
import operator
import os
import re
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import Loop
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.compiler import library
from nnlm.compiler.target import has_amx
from nnlm.data.batching.chunker import Position, ReadAhead
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import Weighted
from nnlm.layers.buffers import SLIDING_CHUNKS
from nnlm.layers.softmax import Nce
from nnlm.metrics.evaluate import Evaluator
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime
from nnlm.training.start import Start
from nnlm.training.step import TrainingStep, training_chunker

RATE_SCALE = 0.1  # there is no warm-up


def least_multiply_adds(graph, optimizer, frames):
    """Of the matrix products of a step on so many frames.

    It follows from the model alone, so neither padding nor work that could be saved counts as work done.
    """
    (output,) = (node for node in graph.nodes.values() if node.layer in graph.outputs.values())
    scores = output.layer.noise if isinstance(output.layer, Nce) else output.width
    total = 3 * frames * scores * graph.sizing(output).inputs[0]
    for name, spec in graph.parameters.items():
        if spec.matrix:
            side, length = sorted(spec.shape)
            below = graph.upstream(graph.owners[name].name) - {graph.owners[name].name}
            passes_error = any(graph.nodes[each].parameters for each in below)
            total += (2 + passes_error) * frames * side * length
            if optimizer.type == "muon":  # two of its three products are symmetric
                total += optimizer.iterations * side**2 * (length / 2 + side / 2 + length)
    return total


def products_of(recording):
    for item in recording:
        if not isinstance(item, Loop):
            yield from (call for call in item.unfused() if "gemm" in call.kernel)
        elif first := list(products_of(item.first)):
            yield Loop(first, list(products_of(item.second)), item.turns)


class Contestant:
    first_steps = 3  # that are slow

    def __init__(self, workload, corpus_path):
        self.config = workload.load(corpus_path)
        self.settings = settings = self.config.training
        self.rate = settings.optimizer.learning_rate * RATE_SCALE
        corpus = Corpus(corpus_path)
        self.graph = Start(self.config).graph([Weighted(corpus)])
        self.chunker = chunker = training_chunker(self.graph, self.graph.examples(corpus), settings)
        self.epoch_steps = chunker.count(0)
        self.first_chunk = next(chunker.epoch(0))
        self.chunks = ReadAhead(chunker, Position())

    def time(self, seconds):
        """Train for about this long, reading data as in a real run. Returns the frames a second."""
        start, frames = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            chunk = next(self.chunks)
            self.step(chunk)
            frames += int(chunk.advance.sum())
        if not np.isfinite(self.wait()):
            raise RuntimeError("training diverged, so its speed means nothing")
        return frames / (time.perf_counter() - start)

    def follow(self, valid_path, points):
        """Train for an epoch at the config's rate. Returns the validation perplexity at even intervals."""
        self.valid, self.rate = self.graph.examples(Corpus(valid_path)), self.settings.optimizer.learning_rate
        self.start()
        curve = []
        for steps in np.array_split(range(self.epoch_steps), points):
            for _ in steps:
                self.step(next(self.chunks))
            curve.append((int(steps[-1]) + 1, self.perplexity()))
        return curve

    def padding(self):
        """The share of an epoch's frames that are holes."""
        return 1 - np.concatenate([chunk.mask for chunk in self.chunker.epoch(0)]).mean()

    def warm_up(self, seconds):
        """Utterances come in many lengths, and the first step of each is slow for every contestant."""
        for _ in range(self.epoch_steps if self.chunker.whole else self.first_steps):
            self.step(next(self.chunks))
        self.time(seconds)

    def peak_megabytes(self):
        """Of host memory. Linux's getrusage would include the parent's peak."""
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


class Nnlm(Contestant):
    def __init__(self, workload, corpus_path, device, threads):
        super().__init__(workload, corpus_path)
        self.parameters = Parameters(Ops(open_device(device, threads)), self.graph)
        self.numbers = itertools.count()
        self.stepper, self.products = None, {}
        self.evaluator = None
        if device != "cpu":
            for_a_graph = self.first_steps + (self.parameters.ops.device.tailor_after or 0)
            self.first_steps = SLIDING_CHUNKS * for_a_graph
        chunks = itertools.islice(self.chunker.epoch(0), 101)
        self.typical = statistics.median_low((len(c.position), at, c) for at, c in enumerate(chunks))[2]

    def first_loss(self):
        """The first chunk's loss without dropout, and the noise words that it was worked out with."""
        graph = Graph(self.config.model, self.graph.schema)
        graph.switch_off_regularizers()
        self.parameters.graph = graph
        self.start()
        self.step(self.first_chunk)
        output, io = graph.outputs["output"], self.stepper.network.ios["output"]
        noise = io.ops.read(output.noise_words(io)) if isinstance(output, Nce) else None
        self.parameters.graph = self.graph
        return self.wait(), noise

    def start(self):
        self.stepper = None
        self.parameters.initialize(0)
        self.stepper = TrainingStep(self.parameters, self.settings, self.chunker.frames)

    def step(self, chunk):
        self.stepper.step(chunk, next(self.numbers), self.rate)

    def _products_alone(self, key, collect, frames, seconds):
        """Frames a second if there were nothing to do but the matrix products of these calls."""
        device = self.parameters.ops.device
        if key not in self.products:
            self.products[key] = device.compile(list(products_of(collect())))
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            self.products[key]()
            done += frames
        device.read(self.stepper.optimizer.status)
        return done / (time.perf_counter() - start)

    def limit(self, seconds):
        """On buffers of their own, since they add to the gradients; for utterances, on a median batch."""

        def collect():
            stepper = TrainingStep(self.parameters, self.settings, self.chunker.frames)
            stepper.step(self.typical, 0, 0.0)
            return stepper.engine.calls(self.typical)

        return self._products_alone("train", collect, int(self.typical.advance.sum()), seconds)

    def peak(self):
        """Frames a second at the CPU's multiply-add peak in this precision. AMX's is not known."""
        narrow = self.settings.precision == "bfloat16"
        if narrow and has_amx():
            return None
        threads, count, frames = self.parameters.ops.device.threads, 10**10, int(self.typical.advance.sum())
        sums = [np.zeros(1024, np.float32) for _ in range(threads)]
        kernel = "bfloat16_multiply_adds" if narrow else "multiply_adds"
        calls = [library.bind("bench.peak_kernel", kernel, own, count) for own in sums]
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(operator.call, calls))
        rate = threads * count / (time.perf_counter() - start)
        return frames * rate / least_multiply_adds(self.graph, self.settings.optimizer, frames)

    def evaluate(self, seconds):
        """Frames a second of exactly normalized evaluation, and the same for its products alone."""
        if not self.evaluator:
            examples, frames = self.chunker.examples, int(3 * seconds * self.time(seconds / 4))
            part = SimpleNamespace(offsets=examples.offsets[examples.offsets <= frames], fetch=examples.fetch)
            self.evaluator = Evaluator(Runtime(self.parameters), part, self.settings.mode)
            self.evaluator.evaluate()
        start = time.perf_counter()
        speed = self.evaluator.evaluate().first.tokens / (time.perf_counter() - start)
        network = self.evaluator.sweep.network

        def collect():
            summarize = partial(self.graph.outputs["output"].summarize, network.ios["output"], network.span)
            return network.ops.collect(network.forward, summarize)

        rows = network.space.frames * network.space.lanes
        return speed, self._products_alone("evaluate", collect, rows, seconds)

    def gpu_megabytes(self):
        """All that is in use on the card, CUDA's own share and other programs' included."""
        import cupy

        free, total = cupy.cuda.runtime.memGetInfo()
        return (total - free) / 1e6

    def perplexity(self):
        return Evaluator(Runtime(self.parameters), self.valid, self.settings.mode).evaluate().first.perplexity

    def wait(self):
        status = self.parameters.ops.read(self.stepper.optimizer.status)
        return status[Status.TOTAL_LOSS] / status[Status.TOTAL_COUNT]


class Tailored(Nnlm):
    def __init__(self, *arguments):
        os.environ["NNLM_CUDA_TAILOR_AFTER"] = "1"
        super().__init__(*arguments)
