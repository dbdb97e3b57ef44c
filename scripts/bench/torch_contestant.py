"""PyTorch's training loop in the benchmark."""

import time
from contextlib import nullcontext

import numpy as np
import torch
from torch.nn import functional as F

from bench import rivals
from bench.contestants import Contestant
from nnlm.data.batching.chunker import Chunker
from nnlm.data.corpus.reader import Corpus
from nnlm.network.parameters import initial_values
from nnlm.training.progress import Progress


class Torch(Contestant):
    def __init__(self, workload, corpus_path, device, threads, compiled=False):
        super().__init__(workload, corpus_path)
        torch.set_num_threads(threads)
        precision = "float32" if device == "cpu" else self.settings.precision
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        self.autocast = torch.autocast("cuda", torch.bfloat16) if precision == "bfloat16" else nullcontext()
        torch.set_flush_denormal(True)
        self.device, self.compiled = device, compiled
        self.model = getattr(rivals, workload.rival)(dict(initial_values(self.graph, 0)), self.graph).to(
            device
        )
        if device != "cpu":
            torch.cuda.set_device(torch.device(device).index or 0)
            torch.backends.cudnn.benchmark = not self.chunker.whole
            self.model.use_dense_gradients()
        self.state = self.model.initial_state(self.settings.batch_size)

    def place(self, values):
        """Batch first, and without making the host wait for a GPU."""
        tensor = torch.from_numpy(values)
        if self.device != "cpu":
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        tensor = tensor.transpose(0, 1).contiguous()
        return tensor if tensor.is_floating_point() else tensor.long()

    def tensors(self, chunk):
        """The inputs and the targets."""
        if "features" in chunk.streams:
            return self.place(chunk.streams["features"]), self.place(chunk.streams["targets"])
        return self.place(np.maximum(chunk.streams["tokens"], 0)), self.place(chunk.streams["next"])

    def first_loss(self, noise):
        noise = None if noise is None else torch.from_numpy(noise).to(self.device, torch.int64)
        loss, _ = self.model.eval()(*self.tensors(self.first_chunk), self.state, noise)
        return loss.item()

    def compile_mode(self):
        """On a GPU, the forward and the backward pass each become a CUDA graph."""
        return "default" if self.device == "cpu" else "reduce-overhead"

    def start(self):
        if self.compiled:
            self.model.compile_dense_part(mode=self.compile_mode(), dynamic=self.chunker.whole)
        settings, optim = self.settings.optimizer, torch.optim
        self.trained = [p for p in self.model.train().parameters() if p.requires_grad]
        groups = {}
        for p in self.trained:
            key = settings.weight_decay * (p.ndim == 2 and p.shape[1] > 1), getattr(p, "rate_scale", 1)
            groups.setdefault(key, {"params": [], "weight_decay": key[0], "scale": key[1]})["params"].append(
                p
            )
        groups, on_gpu = list(groups.values()), self.device != "cpu"
        if settings.type == "adamw":
            self.optimizer = optim.AdamW(groups, self.rate, settings.betas, fused=True, capturable=on_gpu)
        else:
            self.optimizer = optim.SGD(groups, self.rate, settings.momentum, fused=on_gpu or None)

    def clip(self):
        """As clip_grad_norm_, which refuses sparse gradients."""
        for parameter in self.trained:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        gradients = [p.grad._values() if p.grad.is_sparse else p.grad for p in self.trained]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        torch._foreach_mul_(gradients, (self.settings.clip.threshold / norm).clamp(max=1))

    def learn(self, inputs, targets):
        """Returns the state to go on from."""
        with self.autocast:
            loss, state = self.model(inputs, targets, self.state, self.model.output.draw())
        loss.backward()
        self.loss = loss.detach()
        if self.settings.clip:
            self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return state

    def step(self, chunk):
        self.state = self.learn(*self.tensors(chunk))
        if self.compiled and self.device != "cpu":  # the next replay of its graph reuses this memory
            self.state = [part.clone() for part in self.state]

    def train(self, valid_path):
        """The config's whole run, with its schedule. Gives the seconds and validation perplexity by epoch."""
        self.valid, progress, curve = self.graph.examples(Corpus(valid_path)), Progress(), []
        self.start()
        start = time.perf_counter()
        for epoch in range(self.settings.epochs):
            self.state = self.model.initial_state(self.settings.batch_size)
            for index, chunk in enumerate(self.chunker.epoch(epoch)):
                progress.epoch, progress.chunk = epoch, index
                for group in self.optimizer.param_groups:
                    group["lr"] = group["scale"] * progress.learning_rate(self.settings, self.epoch_steps)
                self.step(chunk)
                progress.step += 1
            perplexity = self.perplexity()
            curve.append((time.perf_counter() - start, perplexity))
        return curve

    def perplexity(self):
        """Exactly normalized, also for NCE."""
        model, total, count = self.model.eval(), 0.0, 0
        state, output = model.initial_state(1), model.output
        table, bias = output.table if isinstance(output, rivals.Nce) else output.weight, output.bias.flatten()
        with torch.no_grad():
            for chunk in Chunker(self.valid, lanes=1, frames=512, mode="streamed", seed=None).epoch(0):
                inputs, targets = self.tensors(chunk)
                hidden, state = model.body(model.embed(inputs), state, targets)
                logits = F.linear(hidden[0], table, bias)
                total += F.cross_entropy(logits, targets[0], ignore_index=-1, reduction="sum").item()
                count += chunk.advance[0]
        model.train()
        return float(np.exp(total / count))

    def wait(self):
        return self.loss.item()


class CapturedTorch(Torch):
    """Compiled, and then the whole step with its optimizer captured by hand as one CUDA graph.

    It needs chunks of one shape.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments, compiled=True)

    def compile_mode(self):
        return "default"

    def start(self):
        super().start()
        self.placed = self.tensors(self.first_chunk)
        stream, self.captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # compiles, and makes the optimizer's state
                self.learn_in_place()
        with torch.cuda.graph(self.captured, stream=stream):
            self.learn_in_place()

    def learn_in_place(self):
        for part, following in zip(self.state, self.learn(*self.placed), strict=True):
            part.copy_(following)

    def step(self, chunk):
        for placed, tensor in zip(self.placed, self.tensors(chunk), strict=True):
            placed.copy_(tensor)
        self.captured.replay()
