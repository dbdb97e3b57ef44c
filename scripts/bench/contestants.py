"""The trainers that are timed. Each lives in a process of its own, with its own threads and memory."""

import itertools
import resource
import sys
import time

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.data.chunker import Chunker
from nnlm.data.corpus import Corpus
from nnlm.inference.evaluate import Evaluator
from nnlm.layers.classes import Nce
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters, initial_values
from nnlm.training.datasets import training_graph
from nnlm.training.stepper import Stepper, training_chunker

RATE_SCALE = 0.1  # there is no warm-up


class Contestant:
    def __init__(self, workload, corpus_path):
        self.config = workload.load(corpus_path)
        self.settings = settings = self.config.training
        self.rate = settings.optimizer.learning_rate * RATE_SCALE
        corpus = Corpus(corpus_path)
        self.graph = training_graph(self.config, corpus)
        self.chunker = chunker = training_chunker(self.graph, self.graph.examples(corpus), settings)
        self.epoch_steps = chunker.count(0)
        self.first_chunk = next(chunker.epoch(0))
        self.chunks = itertools.chain.from_iterable(map(chunker.epoch, itertools.count()))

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
        for _ in range(self.epoch_steps if self.chunker.whole else 3):
            self.step(next(self.chunks))
        self.time(seconds)

    def peak_megabytes(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e6 if sys.platform == "darwin" else 1e6 / 1024
        )


class Nnlm(Contestant):
    def __init__(self, workload, corpus_path, device, threads):
        super().__init__(workload, corpus_path)
        self.parameters = Parameters(Ops(open_device(device, threads)), self.graph)
        self.numbers = itertools.count()
        self.stepper = None

    def first_loss(self):
        """The first chunk's loss without dropout, and the noise words that it was worked out with."""
        graph = Graph(self.config.model, self.graph.schema)
        graph.switch_off_regularizers()
        self.parameters.graph = graph
        self.start()
        self.step(self.first_chunk)
        output, io = graph.outputs["output"], self.stepper.network.wirings["output"]
        noise = io.ops.read(output.noise_words(io)) if isinstance(output, Nce) else None
        self.parameters.graph = self.graph
        return self.wait(), noise

    def start(self):
        self.stepper = None
        self.parameters.initialize(0)
        self.stepper = Stepper(self.parameters, self.settings, self.chunker.frames)

    def step(self, chunk):
        self.stepper.step(chunk, next(self.numbers), self.rate)

    def perplexity(self):
        return Evaluator(self.parameters, self.settings.mode).evaluate(self.valid)["perplexity"]

    def wait(self):
        status = self.parameters.ops.read(self.stepper.optimizer.status)
        return status[Status.TOTAL_LOSS] / status[Status.TOTAL_COUNT]


class Torch(Contestant):
    def __init__(self, workload, corpus_path, device, threads):
        import torch

        from bench import rivals

        super().__init__(workload, corpus_path)
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
        self.torch, self.device = torch, device
        self.model = getattr(rivals, workload.rival)(dict(initial_values(self.graph, 0)), self.graph).to(
            device
        )
        self.state = self.model.initial_state(self.settings.batch_size)

    def tensors(self, chunk):
        """The inputs and the targets, batch first."""
        if "features" in chunk.streams:
            features = (
                self.torch.from_numpy(chunk.streams["features"]).to(self.device).transpose(0, 1).contiguous()
            )
            return features, self.torch.from_numpy(chunk.streams["targets"].T).to(
                self.device, self.torch.int64
            )
        streams = np.maximum(chunk.streams["tokens"], 0), chunk.streams["next"]
        return [self.torch.from_numpy(ids.T).to(self.device, self.torch.int64) for ids in streams]

    def first_loss(self, noise):
        noise = None if noise is None else self.torch.from_numpy(noise).to(self.device, self.torch.int64)
        loss, _ = self.model.eval()(*self.tensors(self.first_chunk), self.state, noise)
        return loss.item()

    def start(self):
        settings, optim = self.settings.optimizer, self.torch.optim
        self.trained = [p for p in self.model.train().parameters() if p.requires_grad]
        matrices = [p for p in self.trained if p.ndim == 2 and p.shape[1] > 1]
        others = [p for p in self.trained if not (p.ndim == 2 and p.shape[1] > 1)]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": others, "weight_decay": 0},
        ]
        if settings.type == "adamw":
            self.optimizer = optim.AdamW(groups, self.rate, settings.betas, fused=True)
        else:
            self.optimizer = optim.SGD(groups, self.rate, settings.momentum)

    def clip(self):
        """As clip_grad_norm_, which refuses sparse gradients."""
        for parameter in self.trained:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        gradients = [p.grad._values() if p.grad.is_sparse else p.grad for p in self.trained]
        norm = self.torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.torch._foreach_mul_(gradients, (self.settings.clip.threshold / norm).clamp(max=1))

    def step(self, chunk):
        self.loss, self.state = self.model(*self.tensors(chunk), self.state, self.model.output.draw())
        self.loss.backward()
        if self.settings.clip:
            self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def perplexity(self):
        total, count = 0.0, 0
        state = self.model.eval().initial_state(1)
        with self.torch.no_grad():
            for chunk in Chunker(self.valid, lanes=1, frames=512, mode="streamed", seed=None).epoch(0):
                loss, state = self.model(*self.tensors(chunk), state, None)
                total, count = total + loss.item() * chunk.advance[0], count + chunk.advance[0]
        self.model.train()
        return float(np.exp(total / count))

    def wait(self):
        return self.loss.item()
