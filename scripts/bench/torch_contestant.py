"""PyTorch's training loop in the benchmark."""

import numpy as np
import torch

from bench import rivals
from bench.contestants import Contestant
from nnlm.data.chunker import Chunker
from nnlm.network.parameters import initial_values


class Torch(Contestant):
    def __init__(self, workload, corpus_path, device, threads, compiled=False):
        super().__init__(workload, corpus_path)
        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # nnlm's workloads are in full float32
        torch.set_flush_denormal(True)
        self.device, self.compiled = device, compiled
        self.model = getattr(rivals, workload.rival)(dict(initial_values(self.graph, 0)), self.graph).to(
            device
        )
        self.state = self.model.initial_state(self.settings.batch_size)

    def place(self, values):
        """Batch first, and without making the host wait for a GPU."""
        tensor = torch.from_numpy(values).transpose(0, 1).contiguous()
        tensor = tensor if tensor.is_floating_point() else tensor.long()
        return tensor if self.device == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def tensors(self, chunk):
        """The inputs and the targets."""
        if "features" in chunk.streams:
            return self.place(chunk.streams["features"]), self.place(chunk.streams["targets"])
        return self.place(np.maximum(chunk.streams["tokens"], 0)), self.place(chunk.streams["next"])

    def first_loss(self, noise):
        noise = None if noise is None else torch.from_numpy(noise).to(self.device, torch.int64)
        loss, _ = self.model.eval()(*self.tensors(self.first_chunk), self.state, noise)
        return loss.item()

    def start(self):
        if self.compiled:
            mode = "default" if self.device == "cpu" else "reduce-overhead"
            self.model.compile_dense_part(mode=mode, dynamic=self.chunker.whole)
        settings, optim = self.settings.optimizer, torch.optim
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
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        torch._foreach_mul_(gradients, (self.settings.clip.threshold / norm).clamp(max=1))

    def step(self, chunk):
        self.loss, self.state = self.model(*self.tensors(chunk), self.state, self.model.output.draw())
        self.loss.backward()
        if self.settings.clip:
            self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.compiled and self.device != "cpu":  # the next replay of its graph reuses this memory
            self.state = [part.clone() for part in self.state]

    def perplexity(self):
        total, count = 0.0, 0
        state = self.model.eval().initial_state(1)
        with torch.no_grad():
            for chunk in Chunker(self.valid, lanes=1, frames=512, mode="streamed", seed=None).epoch(0):
                loss, state = self.model(*self.tensors(chunk), state, None)
                total, count = total + loss.item() * chunk.advance[0], count + chunk.advance[0]
        self.model.train()
        return float(np.exp(total / count))

    def wait(self):
        return self.loss.item()
