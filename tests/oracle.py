"""The layers' formulas in PyTorch, for one plain sequence, a frame at a time.

It shares with nnlm only the settings, the unfolding of blocks and the widths. A layer type is the method of
its name, which returns the output at frame t and asks for whatever that depends on.
"""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from nnlm.network.flatten import flatten

torch.set_num_threads(1)

_ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


class Oracle:
    def __init__(self, model, graph, weights):
        self.schema = graph.schema
        self.widths = {name: node.width for name, node in graph.nodes.items()}
        self.layers = {placed.name: placed for placed in flatten(model, self.schema, "tokens")}
        self.weights = {
            name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
            for name, values in weights.items()
        }

    def run(self, streams, output, training):
        """An output layer's figures, each with a value a frame. `streams` have a row a frame too.

        Training needs more of them: `chunk`, across whose changes no gradient flows, and under a random
        layer's name what it drew (the elements that dropout kept, or NCE's noise words).
        """
        sequence = _Sequence(self, streams, training)
        frames = [sequence.output(output, t) for t in range(len(streams["tokens"]))]
        return {figure: torch.stack([frame[figure] for frame in frames]) for figure in frames[0]}


class _Sequence:
    def __init__(self, oracle, streams, training):
        self.schema, self.layers, self.weights = oracle.schema, oracle.layers, oracle.weights
        self.streams = {name: torch.tensor(values) for name, values in streams.items()}
        self.widths, self.training = oracle.widths, training
        self._outputs = {}

    def output(self, name, t):
        if (name, t) not in self._outputs:
            layer = self.layers[name].layer
            self._outputs[name, t] = getattr(self, layer.type)(name, layer, t)
        return self._outputs[name, t]

    def _earlier(self, signal, t, lag):
        """signal(t - lag) as frame t sees it: zero before the start, a constant if from another chunk."""
        if lag > t:
            return torch.zeros_like(signal(t))
        carried = lag and self.training and self.streams["chunk"][t - lag] != self.streams["chunk"][t]
        return signal(t - lag).detach() if carried else signal(t - lag)

    def _delayed(self, name, t, lag):
        if lag > t:  # on a loop, frame t is not yet there to give the shape
            return torch.zeros(self.widths[name], dtype=torch.float64)
        return self._earlier(partial(self.output, name), t, lag)

    def _sources(self, name, t):
        return [self._delayed(source.name, t, source.lag) for source in self.layers[name].sources]

    def _input(self, name, t):
        return torch.cat(self._sources(name, t))

    def embedding(self, name, layer, t):
        table, words = self.weights[f"{name}.table"], self.streams[self.layers[name].sources[0].name]
        lags = reversed(range(layer.context))
        return layer.scale * torch.cat([self._earlier(lambda at: table[words[at]], t, lag) for lag in lags])

    def fofe(self, name, layer, t):
        x, before = self._input(name, t), self._delayed(name, t, 1).chunk(len(layer.alpha))
        return torch.cat([alpha * z + x for alpha, z in zip(layer.alpha, before, strict=True)])

    def linear(self, name, layer, t):
        bias = self.weights[f"{name}.bias"] if layer.bias else 0
        return _ACTIVATIONS[layer.activation](self._input(name, t) @ self.weights[f"{name}.weight"] + bias)

    def memory(self, name, layer, t):
        taps, x = self.weights[f"{name}.filter"], partial(self._input, name)
        return sum(taps[i] * self._earlier(x, t, i * layer.stride) for i in range(layer.order + 1))

    def dropout(self, name, layer, t):
        return self._input(name, t) * (
            self.streams[name][t].double() / (1 - layer.rate) if self.training else 1
        )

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

    def _scores(self, name, layer, t):
        if layer.tie is True:
            [table] = (values for key, values in self.weights.items() if key.endswith(".table"))
        else:
            table = self.weights[f"{layer.tie}.table" if layer.tie else f"{name}.weight"]
        return table @ self._input(name, t) + self.weights[f"{name}.bias"][:, 0]

    def _normalized(self, scores, t):
        return {"log_prob": scores.log_softmax(0)[self.streams["next"][t]], "ln_z": scores.logsumexp(0)}

    def softmax(self, name, layer, t):
        figures = self._normalized(self._scores(name, layer, t), t)
        return {"loss": -layer.weight * figures["log_prob"]} if self.training else figures

    def nce(self, name, layer, t):
        scores = self._scores(name, layer, t) - layer.ln_z
        if not self.training:
            return self._normalized(scores, t)
        q = torch.tensor(np.maximum(self.schema[layer.target].counts, 1.0) ** layer.power)
        d = scores - torch.log(layer.noise * q / q.sum())
        target, noise = d[self.streams["next"][t]], d[self.streams[name][t]]
        return {"loss": -layer.weight * (functional.logsigmoid(target) + functional.logsigmoid(-noise).sum())}
