"""PyTorch's training loop in the benchmark."""

import ctypes
import platform
import time

import numpy as np
import torch
from torch.nn import functional as F

from bench import rivals
from bench.contestants import Contestant
from nnlm.data.batching.chunker import Chunker
from nnlm.data.corpus.reader import Corpus
from nnlm.network.parameters import initial_values
from nnlm.training.progress import Progress


def orthogonalized(x, iterations):
    """Newton-Schulz on [matrices, short side, long side], from nnlm's bound on the singular values."""
    for iteration in range(iterations):
        gram = x @ x.mT
        if not iteration:
            scale = (torch.linalg.matrix_norm(gram, keepdim=True) + 1e-12).rsqrt()
            x, gram = x * scale, gram * scale**2
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """As torch.optim.Muon, but matrices of one shape are multiplied as a batch, which is faster."""

    def __init__(self, matrices, rate, settings, dtype):
        alike = {}
        for matrix in matrices:
            alike.setdefault(tuple(sorted(matrix.shape)), []).append(matrix)
        groups = [
            {"params": own, "velocity": own[0].new_zeros(len(own), *shape)} for shape, own in alike.items()
        ]
        super().__init__(groups, {"lr": rate, "scale": 1})
        self.settings, self.dtype = settings, dtype

    def directions(self, gradients, velocity):
        momentum = self.settings.matrix_momentum
        gradient = torch.stack([each if each.shape == velocity.shape[1:] else each.T for each in gradients])
        velocity.lerp_(gradient, 1 - momentum)
        return orthogonalized(gradient.lerp_(velocity, momentum).to(self.dtype), self.settings.iterations)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            found = self.directions([matrix.grad for matrix in matrices], group["velocity"])
            steps = [x if x.shape == matrix.shape else x.T for x, matrix in zip(found, matrices, strict=True)]
            torch._foreach_mul_(matrices, 1 - rate * self.settings.weight_decay)
            torch._foreach_add_(matrices, steps, alpha=-rate * 0.2 * found.shape[2] ** 0.5)


def _keep_freed_memory():
    """As tcmalloc would, which PyTorch's tuning guide advises. glibc maps large tensors anew at each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


class Torch(Contestant):
    def __init__(self, workload, corpus_path, device, threads, compiled=False):
        super().__init__(workload, corpus_path)
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
        _keep_freed_memory()
        precision = self.settings.precision
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        self.autocast = torch.autocast(torch.device(device).type, torch.bfloat16, precision == "bfloat16")
        self.device, self.compiled = device, compiled
        weights = dict(initial_values(self.graph, 0))
        self.model = getattr(rivals, workload.rival)(weights, self.graph).to(device)
        if precision == "bfloat16":
            self.model.signals = torch.bfloat16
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
        with self.autocast, torch.no_grad():
            loss, _ = self.model.eval()(*self.tensors(self.first_chunk), self.state, noise)
        return loss.item()

    def compile_mode(self):
        """On a GPU, the forward and the backward pass each become a CUDA graph."""
        return "default" if self.device == "cpu" else "reduce-overhead"

    def start(self):
        self.trained = [p for p in self.model.train().parameters() if p.requires_grad]
        self.optimizers = list(self.make_optimizers(self.settings.optimizer))
        if self.compiled:
            from torch._inductor import config

            config.cpp.threads = torch.get_num_threads()  # so that its cache tells the counts apart
            config.autotune_local_cache = False  # a choice made on a busy card must not be kept
            self.model.compile_dense_part(mode=self.compile_mode(), dynamic=self.chunker.whole)
            if isinstance(muon := self.optimizers[0], Muon):
                muon.directions = torch.compile(muon.directions, dynamic=False)

    def make_optimizers(self, settings):
        others, on_gpu = self.trained, self.device != "cpu"
        if settings.type == "muon":
            matrices = [layer.weight for layer in self.model.modules() if isinstance(layer, torch.nn.Linear)]
            others = [p for p in others if not any(p is matrix for matrix in matrices)]
            yield Muon(matrices, self.rate, settings, self.model.signals)
        sparse, groups = self.model.sparse_parameters(), {}
        for p in others:
            options = {
                "weight_decay": settings.weight_decay * (p.ndim == 2 and p.shape[1] > 1),
                "scale": getattr(p, "rate_scale", 1),
                "fused": not any(p is each for each in sparse),
            }
            group = {"params": [], "lr": self.rate * options["scale"], **options}
            groups.setdefault(tuple(options.values()), group)["params"].append(p)
        if settings.type == "sgd":
            yield torch.optim.SGD(groups.values(), momentum=settings.momentum)
        else:
            yield torch.optim.AdamW(groups.values(), betas=settings.betas, fused=True, capturable=on_gpu)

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
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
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
                for group in (group for each in self.optimizers for group in each.param_groups):
                    group["lr"] = group["scale"] * progress.learning_rate(self.settings, self.epoch_steps)
                self.step(chunk)
                progress.step += 1
            perplexity = self.perplexity()
            curve.append((time.perf_counter() - start, perplexity))
        return curve

    def perplexity(self):
        """Exactly normalized, also for NCE."""
        model, total, count = self.model.eval(), 0.0, 0
        state = [part.float() if part.is_floating_point() else part for part in model.initial_state(1)]
        output = model.output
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
