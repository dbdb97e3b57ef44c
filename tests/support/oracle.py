"""The layers' formulas in PyTorch, for one plain sequence, a frame at a time.

It shares with nnlm only the settings, the unfolding of blocks and the widths. A layer type is the method of
its name, which returns the output at frame t and asks for whatever that depends on.
"""

import itertools
import zlib
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from nnlm.network.nodes import flatten

torch.set_num_threads(1)

_ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


class Oracle:
    """After the first `known` frames, if that is given, a model reads its predictions in place of targets."""

    def __init__(self, graph, weights, known=None, error_clip=None):
        self.model, self.schema, self.outputs = graph.model, graph.schema, list(graph.outputs)
        self.known, self.error_clip = known, error_clip
        self.widths = {name: each.width for name, each in (self.schema | graph.nodes).items()}
        self.layers = {placed.name: placed for placed in flatten(self.model, self.schema)}
        self.weights = {
            name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
            for name, values in weights.items()
        }

    def run(self, streams, training):
        """Each (output, figure) with a row a frame, and the streams, which have one too, as tensors.

        Training needs more streams: `chunk`, across whose changes no gradient flows, and under a random
        layer's name what it drew (the elements that a mask kept, or NCE's noise words).
        """
        sequence, figures = _Sequence(self, streams, training), defaultdict(list)
        for t, name in itertools.product(range(sequence.length), self.outputs):
            for figure, value in sequence.figures(name, t).items():
                figures[name, figure].append(value)
        return {key: torch.stack(values) for key, values in figures.items()}, sequence.streams


class _Sequence:
    def __init__(self, oracle, streams, training):
        vars(self).update(vars(oracle))
        self.streams = {
            name: torch.tensor(values, requires_grad=values.dtype.kind == "f")
            for name, values in streams.items()
        }
        self.length, self.training = len(next(iter(streams.values()))), training
        self.regressions = {
            name: placed.layer.target
            for name, placed in self.layers.items()
            if placed.layer.type in ("mse", "mae")
        }
        self._outputs = {}

    def output(self, name, t):
        if (name, t) not in self._outputs:
            layer = self.layers[name].layer
            value = getattr(self, layer.type)(name, layer, t)
            self._outputs[name, t] = (
                value if layer.type in ("softmax", "nce", "ctc", "maxpool") else self._clipped(value)
            )
        return self._outputs[name, t]

    def _clipped(self, value):
        if limit := value.requires_grad and self.error_clip:
            value.register_hook(lambda error: error.clamp(-limit, limit))
        return value

    def _earlier(self, signal, t, lag, width=None):
        """signal(t - lag) as frame t sees it: zero before the start, a constant if from another chunk."""
        if lag > t:  # on a loop, frame t is not yet there to give the width
            return torch.zeros(width or len(signal(t)), dtype=torch.float64)
        carried = lag and self.training and self.streams["chunk"][t - lag] != self.streams["chunk"][t]
        return signal(t - lag).detach() if carried else signal(t - lag)

    def _previous(self, name, t):
        return self._earlier(partial(self.output, name), t, 1, self.widths[name])

    def _initial(self, name, t, frames_back):
        given, width = self.model.initial[name], self.widths[name]
        if isinstance(given, str):
            frames = self.streams[f"{name}:initial"][t].view(-1, width)
        else:
            frames, spec = (
                np.atleast_2d(given) * np.ones(width),
                self.schema.get(self.regressions.get(name, name)),
            )
            frames = torch.tensor(
                frames if not spec or spec.scale is None else (frames - spec.shift) / spec.scale
            )
        return frames[-min(frames_back, len(frames))]

    def _taught(self, output, frames, t):
        truth = self.streams[self.regressions[output]][t]
        known = ~truth.isnan() & (t < (frames if self.known is None else self.known))
        return torch.where(known, truth, self.output(output, t))

    def _source(self, source, t):
        name, lag, predictors = source.name, source.lag, {v: k for k, v in reversed(self.regressions.items())}
        if lag > t and name in self.model.initial:
            return self._initial(name, t, lag - t)
        if lag and name in predictors:
            signal = partial(self._taught, predictors[name], self.length)
        elif lag and name in self.regressions:
            signal = partial(self._taught, name, self.model.warmup)
        else:
            signal = self.streams[name].__getitem__ if source.stream else partial(self.output, name)
        return self._earlier(signal, t, lag, self.widths[name])

    def _sources(self, name, t):
        return [self._source(source, t) for source in self.layers[name].sources]

    def _input(self, name, t):
        return torch.cat(self._sources(name, t))

    def _affine(self, name, x, matrix="weight", bias="bias"):
        return x @ self.weights[f"{name}.{matrix}"] + self.weights.get(f"{name}.{bias}", 0)

    def embedding(self, name, layer, t):
        table, words = self.weights[f"{name}.table"], self.streams[self.layers[name].sources[0].name]
        lags = reversed(range(layer.context))
        return layer.scale * torch.cat([self._earlier(lambda at: table[words[at]], t, lag) for lag in lags])

    def bigram(self, name, layer, t):
        words, prime = self.schema["tokens"].symbols, 2**24 - 3
        first, second = (
            1 + zlib.crc32(words[self.streams["tokens"][at]].encode()) % prime if at >= 0 else 0
            for at in (t - 1, t)
        )
        return layer.scale * self.weights[f"{name}.table"][(first * prime + second) % layer.buckets]

    def fofe(self, name, layer, t):
        x, before = self._input(name, t), self._previous(name, t).chunk(len(layer.alpha))
        return torch.cat([alpha * z + x for alpha, z in zip(layer.alpha, before, strict=True)])

    def linear(self, name, layer, t):
        return _ACTIVATIONS[layer.activation](self._affine(name, self._input(name, t)))

    def memory(self, name, layer, t):
        taps, x = self.weights[f"{name}.filter"], partial(self._input, name)
        past = [self._earlier(x, t, i * layer.stride) for i in range(layer.order + 1)]
        future = map(x, range(t + layer.stride, self.length, layer.stride)[: layer.lookahead])
        return sum(tap * frame for tap, frame in zip(taps, [*past, *future], strict=False))

    def attention(self, name, layer, t):
        """Between the projections, which are layers of their own."""
        query, key, value = (partial(self._source, source) for source in self.layers[name].sources)
        seen = range(max(0, t - layer.order), min(self.length, t + layer.lookahead + 1))
        keys, values = (
            torch.stack([x(at) if at > t else self._earlier(x, t, t - at) for at in seen])
            .view(len(seen), layer.heads, -1)
            .transpose(0, 1)
            for x in (key, value)
        )
        bias = self.weights[f"{name}.bias"][:, None, [layer.lookahead + t - at for at in seen]]
        queries = query(t).view(layer.heads, 1, -1)
        return functional.scaled_dot_product_attention(queries, keys, values, bias).ravel()

    def _cell_sums(self, name, t):
        recalled = self._affine(name, self._previous(name, t), "recurrent", "recurrent_bias")
        return self._affine(name, self._input(name, t)), recalled

    def rnn(self, name, layer, t):
        return _ACTIVATIONS[layer.activation](sum(self._cell_sums(name, t)))

    def gru(self, name, layer, t):
        x, h = (sums.chunk(3) for sums in self._cell_sums(name, t))
        reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        return (1 - update) * (x[2] + reset * h[2]).tanh() + update * self._previous(name, t)

    def lstm(self, name, layer, t):
        i, f, g, o = sum(self._cell_sums(name, t)).chunk(4)
        before = self._earlier(lambda at: self._outputs[f"{name}:cell", at], t, 1, layer.size)
        cell = f.sigmoid() * before + i.sigmoid() * g.tanh()
        self._outputs[f"{name}:cell", t] = self._clipped(
            cell.clone()
        )  # only the next frame's error is clipped
        hidden = o.sigmoid() * cell.tanh()
        return hidden @ self.weights[f"{name}.projection"] if layer.projection else hidden

    def dropout(self, name, layer, t):
        return self._input(name, t) * (
            self.streams[name][t].double() / (1 - layer.rate) if self.training else 1
        )

    def specaugment(self, name, layer, t):
        return self._input(name, t) * (self.streams[name][t] if self.training else 1)

    def reverse(self, name, layer, t):
        return self._input(name, self.length - 1 - t)

    def taps(self, name, layer, t):
        return self._input(name, t)

    def rmsnorm(self, name, layer, t):
        gain = self.weights[f"{name}.gain"]
        return functional.rms_norm(self._input(name, t), gain.shape, gain, layer.epsilon)

    def layernorm(self, name, layer, t):
        gain, bias = self.weights[f"{name}.gain"], self.weights[f"{name}.bias"]
        return functional.layer_norm(self._input(name, t), gain.shape, gain, bias, layer.epsilon)

    def add(self, name, layer, t):
        return torch.stack(self._sources(name, t)).sum(0)

    def multiply(self, name, layer, t):
        return torch.stack(self._sources(name, t)).prod(0)

    def softmax(self, name, layer, t):
        if layer.tie is True:
            [table] = (values for key, values in self.weights.items() if key.endswith(".table"))
        else:
            table = self.weights[f"{layer.tie}.table" if layer.tie else f"{name}.weight"]
        return table @ self._input(name, t) + self.weights[f"{name}.bias"][:, 0]

    def nce(self, name, layer, t):
        return self.softmax(name, layer, t) - layer.ln_z

    ctc = maxpool = softmax

    def _counts(self, t):
        return t >= self.model.warmup and ("train" not in self.streams or self.streams["train"][t])

    def _pooled_loss(self, name, layer, t, label):
        frames = list(filter(self._counts, range(self.length)))
        if label < 0 or t not in frames:
            return torch.zeros((), dtype=torch.float64)
        log_probs = torch.stack([self.output(name, at) for at in frames]).log_softmax(1)
        symbols, own = self.schema[layer.target].vocabulary, frames.index(t)
        none = symbols.index("<none>")
        timely = [index for index, at in enumerate(frames) if at >= layer.earliest] or [len(frames) - 1]
        if layer.negatives == "all" if label == none else own == timely[log_probs[timely, label].argmax()]:
            return -log_probs[own, label]
        rivals = [index for index in range(len(symbols)) if index not in (label, none)]
        is_worst = bool(rivals) and own == log_probs[:, rivals].amax(1).argmax()
        return -log_probs[own, [int(label), none]].max() * is_worst

    def _ctc_loss(self, name, layer):
        """A frame's share of its utterance's loss, and whether that counts."""
        if (name, "loss") not in self._outputs:
            log_probs = torch.stack([self.output(name, t) for t in range(self.length)]).log_softmax(1)
            labels = self.streams[layer.target][self.streams[layer.target] > 0]
            loss = functional.ctc_loss(log_probs, labels, [self.length], [len(labels)], reduction="sum")
            share = loss / self.length if loss.isfinite() else torch.zeros((), dtype=torch.float64)
            self._outputs[name, "loss"] = {"loss": share, "counts": loss.isfinite()}
        return self._outputs[name, "loss"]

    def mse(self, name, layer, t):
        return self._affine(name, self._input(name, t))

    mae = mse

    def figures(self, name, t):
        layer, output = self.layers[name].layer, self.output(name, t)
        target = self.streams["next" if layer.target == "tokens" else layer.target][t].detach()
        if self.training:
            counts = self._counts(t)
            weight = self.streams[layer.error_weights][t] if layer.error_weights else 1
            return {
                "loss": (counts * weight * self._loss(name, layer, t, output, target)).sum() * layer.weight
            }
        if name in self.regressions:
            return {"outputs": output}
        if layer.target == "tokens":
            return {"log_prob": output.log_softmax(0)[target], "ln_z": output.logsumexp(0)}
        return {"log_probs": output.log_softmax(0)} | (
            self._ctc_loss(name, layer) if layer.type == "ctc" else {}
        )

    def _loss(self, name, layer, t, output, target):
        spec = self.schema[layer.target]
        if name in self.regressions:
            units = (1 if spec.scale is None else spec.scale) / (
                spec.span if layer.error_scale == "range" else 1
            )
            error = torch.where(target.isnan(), 0, output - target) * torch.tensor(units)
            return error.square() if layer.type == "mse" else error.abs()
        if layer.type == "ctc":
            return self._ctc_loss(name, layer)["loss"]
        if layer.type == "maxpool":
            return self._pooled_loss(name, layer, t, target)
        if layer.type == "softmax":
            return -output.log_softmax(0)[target] * (target >= 0)
        q = torch.tensor(np.maximum(spec.counts, 1.0) ** layer.power)
        d = output - torch.log(layer.noise * q / q.sum())
        noise = d[self.streams[name][t]]
        return -(functional.logsigmoid(d[target]) + functional.logsigmoid(-noise).sum()) * (target >= 0)
