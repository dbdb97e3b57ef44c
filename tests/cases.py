"""Small models that between them use every layer type and option, and the data to run them on."""

import functools

import numpy as np
import pytest
import yaml

from nnlm.config.model import ModelSettings
from nnlm.data.chunker import Chunker
from nnlm.data.schema import StreamSpec

WORDS = 40
FRAMES, LANES = 4, 3
LENGTHS = (14, 2, 1, 7, 3, 9, 2, 6, 13)

_BLOCKS = """
blocks:
  gate:
    - {name: g, type: linear, size: 4, activation: sigmoid}
    - {type: multiply, from: [input, g]}
  residual:
    - {type: rmsnorm}
    - {type: memory, order: 2}
    - {name: gated, block: gate, repeat: 2}
    - {name: dropped, type: dropout}
    - {type: add, from: [input, dropped]}
"""


@functools.cache
def model(*layers):
    """Each layer is the inside of a YAML mapping."""
    text = _BLOCKS + "layers:\n" + "".join(f"  - {{{layer}}}\n" for layer in layers)
    return ModelSettings.model_validate(yaml.safe_load(text))


_E = "name: e, type: embedding, size: 4"
_A = "name: a, type: linear, size: 4, activation: tanh"


def _around(*layers):
    return _E, *layers, "type: softmax"


# The last layer of each reads the one before it, so that a test can put another between them.
CASES = {
    "embedding-context": (f"{_E}, context: 3, scale: 1.5", "type: softmax"),
    "embedding-long-context": (f"{_E}, context: 6, update: dense", "type: softmax"),
    "embedding-two": _around(
        "name: f, type: embedding, size: 3, from: tokens, scale: 2", "type: linear, size: 4, from: [e, f]"
    ),
    "fofe": _around("type: fofe"),
    "fofe-alphas": _around("type: fofe, alpha: [0, 0.5, 0.9]"),
    **{
        f"linear-{name}": _around(f"type: linear, size: 5, activation: {name}")
        for name in ("none", "relu", "sigmoid", "tanh", "gelu")
    },
    "linear-no-bias": _around(
        "type: linear, size: 5, bias: false", "type: linear, size: 3, bias: false, activation: gelu"
    ),
    **{
        f"{kind}-{taps}-{shape}": _around(f"type: {kind}, filter: {taps}, {options}{size}")
        for kind, size in (("memory", ""), ("fsmn", ", size: 5"))
        for taps in ("scalar", "vector")
        for shape, options in (("long", "order: 6"), ("strided", "order: 2, stride: 3"))
    },
    "memory-order-0": _around("type: memory, order: 0"),
    "fsmn-stack": _around(
        "type: fsmn, size: 5, order: 1, activation: tanh, bias: false", "type: fsmn, size: 3, order: 3"
    ),
    "rmsnorm": _around("type: rmsnorm, epsilon: 0.1"),
    "layernorm": _around("type: layernorm"),
    "dropout": _around("type: dropout, rate: 0.4", "type: memory, order: 3", "type: dropout, rate: 0"),
    **{
        f"{kind}-{label}": _around(_A, "name: b, type: linear, size: 4", f"type: {kind}, from: {sources}")
        for kind in ("add", "multiply")
        for label, sources in (("three", "[e, a, b]"), ("repeated", "[b, a, b, b]"))
    },
    "fan-out": _around(
        _A,
        "name: m, type: memory, order: 2, from: a",
        "name: z, type: fofe, from: a",
        "name: n, type: layernorm, from: a",
        "name: d, type: dropout, from: a",
        "type: add, from: [m, z, n, d, a]",
    ),
    "concatenation": _around(
        "name: a, type: linear, size: 3",
        "name: n, type: rmsnorm, from: [a, e]",
        "name: f, type: fsmn, size: 2, order: 2, from: [e, a]",
        "type: linear, size: 4, from: [n, f, n]",
    ),
    "delays": _around(
        _A, "name: s, type: add, from: [a@-1, e]", "type: linear, size: 4, from: [s, e@-2, a@-5]"
    ),
    "blocks": _around("block: residual, repeat: 2"),
    "softmax-tied": (_E, _A, "type: softmax, tie: true, weight: 0.5"),
    "nce": (_E, "type: nce, noise: 5"),
    "nce-dense": (_E, "type: nce, noise: 60, update: dense, power: 0, weight: 2"),
    "nce-ln-z": (_E, "type: nce, noise: 1, ln_z: 3, power: 1"),
    "nce-tied": (_E, _A, "type: nce, noise: 5, tie: true"),
    "nce-tied-dense": (f"{_E}, update: dense", _A, "type: nce, noise: 5, tie: e"),
    "two-outputs": (_E, "type: nce, noise: 5, tie: true, weight: 0.3", f"{_A}, from: e", "type: softmax"),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_mode = pytest.mark.parametrize("mode", ["unordered", "streamed"])


def schema(words=WORDS):
    """Counts that follow Zipf's law, and a last word that was never seen."""
    return {"tokens": StreamSpec(words, counts=np.append(300 // np.arange(1, words), 0))}


def sentences(lengths=LENGTHS, words=WORDS):
    """Each sentence's streams. Word 0 stands for `</s>`; low ids are the commonest, so that rows repeat."""
    rng = np.random.default_rng(0)
    texts = [np.int32([0, *(1 + (words - 1) * rng.random(length - 1) ** 2), 0]) for length in lengths]
    return [{"tokens": text[:-1], "next": text[1:], "oov": text[1:] == 1} for text in texts]


class InMemory:
    """Sequences as the chunker's Examples."""

    def __init__(self, sequences):
        self.streams = {name: np.concatenate([each[name] for each in sequences]) for name in sequences[0]}
        self.offsets = np.cumsum([0, *(len(next(iter(each.values()))) for each in sequences)])

    def fetch(self, sequence, frame):
        return {name: values[self.offsets[sequence] + frame] for name, values in self.streams.items()}


def chunks(mode="unordered", sequences=None, frames=FRAMES, lanes=LANES):
    examples = InMemory(sequences or sentences())
    return list(Chunker(examples, lanes=lanes, frames=frames, mode=mode, seed=None).epoch(0))
