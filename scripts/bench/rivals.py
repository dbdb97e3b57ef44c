"""The benchmark's models as a PyTorch user would write them for speed. They start from nnlm's weights."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def parameter(values):
    return nn.Parameter(torch.from_numpy(np.require(values, np.float32, "CW")))


def linear(weights, name):
    layer = nn.Linear(*weights[f"{name}.weight"].shape)
    layer.weight, layer.bias = parameter(weights[f"{name}.weight"].T), parameter(weights[f"{name}.bias"])
    return layer


def normalized(x, gain):
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), 1e-5)


def dropout(graph, name):
    return nn.Dropout(graph.nodes[name].layer.rate)


class Memory(nn.Module):
    """A depthwise convolution over [batch, time, width], which is channels-last as it stands.

    It is faster on the CPU than conv1d, unfold, a Toeplitz product, or conv2d with time as the width.
    """

    def __init__(self, taps):
        super().__init__()
        self.filter = parameter(taps[::-1].T[:, None, :, None])
        self.order = len(taps) - 1

    def forward(self, x, history):
        padded = torch.cat([history, x], 1)
        memory = F.conv2d(padded.transpose(1, 2)[..., None], self.filter, groups=x.shape[2])
        return memory[..., 0].transpose(1, 2), padded[:, -self.order :].detach()


def strided_filter(x, taps, stride):
    """Frames a stride apart form a column of an image; dilation would be far slower on the CPU."""
    lanes, _, width = x.shape
    image = x.view(lanes, -1, stride, width).permute(0, 3, 1, 2)
    return F.conv2d(image, taps, groups=width).permute(0, 2, 3, 1).reshape(lanes, -1, width)


class Softmax(nn.Module):
    sparse = False

    def __init__(self, weights):
        super().__init__()
        self.weight, self.bias = parameter(weights["output.weight"]), parameter(weights["output.bias"][:, 0])

    def draw(self):
        return None

    def look_up(self, targets, noise):
        return (targets,)

    def forward(self, hidden, targets):
        return F.cross_entropy(F.linear(hidden, self.weight, self.bias), targets, ignore_index=-1)


class Nce(nn.Module):
    def __init__(self, weights, graph, tied=None):
        super().__init__()
        settings = graph.outputs["output"]
        self.table = parameter(weights["output.weight"]) if tied is None else tied
        self.bias = parameter(weights["output.bias"])
        q = np.maximum(graph.schema["tokens"].counts, 1) ** settings.power
        q = torch.tensor(q / q.sum())
        self.register_buffer("cumulative", q.cumsum(0))
        self.register_buffer("baseline", (settings.ln_z + torch.log(settings.noise * q)).float())
        self.noise, self.sparse = settings.noise, settings.update == "rows"
        self.register_buffer("phase", torch.zeros((), dtype=torch.float64))
        self.even = settings.draw == "even"

    def draw(self):
        like = {"dtype": torch.float64, "device": self.cumulative.device}
        if self.even:
            uniform = (torch.arange(self.noise, **like) + self.phase % 1) / self.noise
            self.phase += (5**0.5 - 1) / 2
        else:
            uniform = torch.rand(self.noise, **like)
        return torch.searchsorted(self.cumulative, uniform).clamp_(max=len(self.cumulative) - 1)

    def look_up(self, targets, noise):
        ids = torch.cat([targets.clamp(min=0), noise])  # holes count as word 0
        offsets = F.embedding(ids, self.bias, sparse=self.sparse)[:, 0] - self.baseline[ids]
        return F.embedding(ids, self.table, sparse=self.sparse), offsets

    def forward(self, hidden, rows, offsets):
        (target_rows, noise_rows), (target_offsets, noise_offsets) = (
            part.split([len(hidden), self.noise]) for part in (rows, offsets)
        )
        target_scores = (hidden * target_rows).sum(1) + target_offsets
        noise_scores = F.linear(hidden, noise_rows, noise_offsets)
        noise_losses = F.softplus(noise_scores).sum(1)
        return (F.softplus(-target_scores) + noise_losses).mean()


class Rival(nn.Module):
    """Table look-ups stand apart from the dense work, because torch.compile refuses sparse gradients."""

    sparse = True
    signals = torch.float32  # autocast alone would leave the residual path and the history in float32

    def zeros(self, *shape):
        return self.table.new_zeros(shape, dtype=self.signals)

    def use_dense_gradients(self):
        """On a GPU they cost less than sparse ones, and let the whole model be compiled."""
        self.sparse = self.output.sparse = False

    def sparse_parameters(self):
        """Those with sparse gradients, which fused optimizers refuse."""
        return [self.table] * self.sparse + list(self.output.parameters()) * self.output.sparse

    def embed(self, tokens):
        return F.embedding(tokens, self.table, sparse=self.sparse)

    def dense(self, x, state, targets, *looked_up):
        hidden, state = self.body(x.to(self.signals), state, targets)
        return self.output(hidden.flatten(0, 1), *looked_up), state

    def forward(self, inputs, targets, state, noise):
        return self.dense(self.embed(inputs), state, targets, *self.output.look_up(targets.flatten(), noise))

    def compile_dense_part(self, **options):
        if self.sparse:
            self.dense = torch.compile(self.dense, **options)
        else:
            self.compile(**options)


class Fsmn(Rival):
    def __init__(self, weights, graph):
        super().__init__()
        self.table = parameter(weights["embedding1.table"])
        names = [name.removesuffix(".memory.filter") for name in weights if name.endswith(".filter")]
        self.memories = nn.ModuleList(Memory(weights[f"{name}.memory.filter"]) for name in names)
        self.linears = nn.ModuleList(linear(weights, f"{name}.linear") for name in names)
        self.top = linear(weights, "linear1")
        self.output = Nce(weights, graph) if graph.outputs["output"].type == "nce" else Softmax(weights)

    def initial_state(self, lanes):
        histories = [self.zeros(lanes, memory.order, len(memory.filter)) for memory in self.memories]
        return [self.zeros(lanes, 1, self.table.shape[1]), *histories]

    def body(self, x, state, targets):
        carried = [x[:, -1:].detach()]
        x = torch.cat([torch.cat([state[0], x[:, :-1]], 1), x], 2)
        for memory, layer, history in zip(self.memories, self.linears, state[1:], strict=True):
            remembered, history = memory(x, history)
            x = F.relu(layer(torch.cat([x, remembered], 2)))
            carried.append(history)
        return F.relu(self.top(x)), carried


class GatedBlock(nn.Module):
    def __init__(self, weights, graph, name):
        super().__init__()
        self.switch = linear(weights, f"{name}.switch") if f"{name}.switch" in graph.nodes else None
        norms = "z", "y" if self.switch else "rmsnorm1"
        self.gains = nn.ParameterList(parameter(weights[f"{name}.{norm}.gain"]) for norm in norms)
        self.memory = Memory(weights[f"{name}.memory.filter"])
        self.gate, self.up, self.down = (linear(weights, f"{name}.{part}") for part in ("gate", "up", "down"))
        self.dropout = dropout(graph, f"{name}.mixed")
        self.history = self.memory.order

    def forward(self, x, words, history):
        z = normalized(x, self.gains[0])
        memory, history = self.memory(z, history)
        x = x + self.dropout(memory * torch.sigmoid(self.gate(z)))
        z = normalized(x, self.gains[1])
        hidden = F.relu(self.switch(z)) * self.up(z) if self.switch else F.relu(self.up(z))
        return x + self.dropout(self.down(hidden)), history


class TopicBlock(nn.Module):
    """Its history is the short filter's, and then the long one's."""

    def __init__(self, weights, graph, name):
        super().__init__()
        self.gain, self.dropout = parameter(weights[f"{name}.z.gain"]), dropout(graph, f"{name}.mixed")
        self.write, self.read = linear(weights, f"{name}.write"), linear(weights, f"{name}.read")
        self.dozen = Memory(np.repeat(weights[f"{name}.dozen.filter"][:, None], len(self.gain), 1))
        self.dozen.requires_grad_(False)
        self.memory, settings = Memory(weights[f"{name}.memory.filter"]), graph.nodes[f"{name}.memory"].layer
        self.memory.filter.rate_scale, self.stride = settings.learning_rate_scale, settings.stride
        self.history = self.dozen.order + settings.history(0)

    def forward(self, x, words, history):
        z, frames = normalized(x, self.gain), x.shape[1]
        sums, short = self.dozen(words * torch.sigmoid(self.write(z)), history[:, : self.dozen.order])
        sums = torch.cat([history[:, self.dozen.order :], sums], 1)
        memory = strided_filter(
            F.pad(sums, (0, 0, 0, -frames % self.stride)), self.memory.filter, self.stride
        )
        x = x + self.dropout(memory[:, :frames] * torch.sigmoid(self.read(z)))
        return x, torch.cat([short, sums[:, frames:].detach()], 1)


class Pointer(nn.Module):
    """Its state is the earlier matches, the earlier words' vectors, and how many frames there have been.

    scaled_dot_product_attention has no fast kernel for a CPU that gives a bias its gradient.
    """

    def __init__(self, weights, name):
        super().__init__()
        self.match, self.gate = linear(weights, f"{name}.match"), linear(weights, f"{name}.gate")
        self.bias = parameter(weights[f"{name}.heads.bias"][0])
        self.order = len(self.bias) - 1

    def forward(self, x, vectors, matches, earlier, seen):
        match, frames = self.match(x), x.shape[1]
        matches, vectors = torch.cat([matches, match], 1), torch.cat([earlier, vectors], 1)
        times = torch.arange(-self.order, frames, device=x.device)
        distance = times[self.order :, None] - times
        unseen = (distance < 0) | (distance > self.order) | (times < -seen)
        bias = self.bias[distance.clamp(0, self.order)].masked_fill(unseen, -torch.inf)
        scores = torch.baddbmm(bias, match, matches[:, :-1].mT, alpha=x.shape[2] ** -0.5)
        state = matches[:, frames:].detach(), vectors[:, frames:].detach(), seen + frames
        return scores.softmax(2) @ vectors * torch.sigmoid(self.gate(x)), state


class Gated(Rival):
    sparse = False

    def __init__(self, weights, graph):
        super().__init__()
        # The layers outside the blocks: the embedding, a dropout, the last norm and another dropout.
        embedding, first, norm, last, *_ = (name for name in graph.nodes if "." not in name)
        self.table, self.gain = parameter(weights[f"{embedding}.table"]), parameter(weights[f"{norm}.gain"])
        self.scale = graph.nodes[embedding].layer.scale
        self.blocks = nn.ModuleList(
            (GatedBlock if "gated" in name else TopicBlock)(weights, graph, name)
            for name in (name.removesuffix(".z.gain") for name in weights if name.endswith(".z.gain"))
        )
        self.first_dropout, self.last_dropout = dropout(graph, first), dropout(graph, last)
        self.pointer = Pointer(weights, "recalled") if "recalled.heads" in graph.nodes else None
        self.output = Nce(weights, graph, self.table)

    def initial_state(self, lanes):
        lengths = [block.history for block in self.blocks]
        if not self.pointer:
            return [self.zeros(lanes, length, len(self.gain)) for length in lengths]
        lengths += self.pointer.order + 1, self.pointer.order
        seen = self.table.new_zeros((), dtype=torch.int64)
        return [*(self.zeros(lanes, length, len(self.gain)) for length in lengths), seen]

    def body(self, x, state, targets):
        vectors = x * self.scale
        x = words = self.first_dropout(vectors)
        carried = []
        for block, history in zip(self.blocks, state, strict=False):
            x, history = block(x, words, history)
            carried.append(history)
        x = normalized(x, self.gain)
        if not self.pointer:
            return self.last_dropout(x), carried
        recalled, pointer_state = self.pointer(x, vectors, *state[len(carried) :])
        return self.last_dropout(x) + recalled, [*carried, *pointer_state]


class Lstm(Rival):
    def __init__(self, weights, graph):
        super().__init__()
        self.table = parameter(weights["embedding1.table"])
        width = self.table.shape[1]
        self.lstm = nn.LSTM(
            width, width, sum(name.endswith(".recurrent") for name in weights), batch_first=True
        )
        for layer in range(self.lstm.num_layers):
            own = {role: weights[f"lstm{layer + 1}.{role}"].T for role in ("weight", "recurrent", "bias")}
            names = {
                "weight_ih": own["weight"],
                "weight_hh": own["recurrent"],
                "bias_ih": own["bias"],
                "bias_hh": 0,
            }
            for name, values in names.items():
                getattr(self.lstm, f"{name}_l{layer}").data[:] = torch.tensor(values)
            getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False)  # it would double the bias's rate
        self.output = Softmax(weights)

    def initial_state(self, lanes):
        return [self.zeros(self.lstm.num_layers, lanes, self.lstm.hidden_size) for _ in "hc"]

    def body(self, x, state, targets):
        hidden, state = self.lstm(x, tuple(state))
        return hidden, [part.detach() for part in state]


class DfsmnBlock(nn.Module):
    def __init__(self, weights, graph, name):
        super().__init__()
        memory, taps = graph.nodes[f"{name}.memory"].layer, weights[f"{name}.memory.filter"]
        self.hidden, self.projection = (
            linear(weights, f"{name}.hidden"),
            linear(weights, f"{name}.projection"),
        )
        self.dropout = dropout(graph, f"{name}.dropout")
        self.filter = parameter(np.r_[taps[memory.order :: -1], taps[memory.order + 1 :]].T[:, None, :, None])
        self.padding, self.stride = (memory.history(0), memory.future()), memory.stride

    def project(self, x, real):
        return self.projection(self.dropout(F.relu(self.hidden(x)))) * real

    def forward(self, x, real):
        p = self.project(x, real)
        frames, (before, after) = p.shape[1], self.padding
        padded = F.pad(p, (0, 0, before, after + -frames % self.stride))
        return p + strided_filter(padded, self.filter, self.stride)[:, :frames]


class Dfsmn(Rival):
    def __init__(self, weights, graph):
        super().__init__()
        names = [name.removesuffix(".hidden.bias") for name in weights if name.endswith(".hidden.bias")]
        self.blocks = nn.ModuleList(DfsmnBlock(weights, graph, name) for name in names)
        self.top, self.output = linear(weights, "linear1"), Softmax(weights)

    def initial_state(self, lanes):
        return []

    def sparse_parameters(self):
        return []

    def compile_dense_part(self, **options):
        """Not the convolutions, whose backward pass would be compiled again for each length."""
        for block in self.blocks:
            block.project = torch.compile(block.project, **options)

    def embed(self, features):
        return features

    def body(self, features, state, targets):
        real = targets[..., None] >= 0
        x = self.blocks[0](features, real)
        for block in self.blocks[1:]:
            x = x + block(x, real)
        return F.relu(self.top(x)), state
