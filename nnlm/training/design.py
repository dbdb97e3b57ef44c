"""The gated FSMN that suits a text and a number of steps. docs/reference/init.md explains the rules."""

import math
from dataclasses import dataclass
from typing import NamedTuple, final

from nnlm.backend.device import Precision

MOST_EPOCHS = 30  # more gain nothing
_DENSE_EPOCHS = 2.5  # beyond these, rare words' vectors must decay too
_DENSE_SYMBOLS = 30_000  # a larger table takes too long to update whole


class Size(NamedTuple):
    width: int
    blocks: int
    least_read: float  # the tokens that it must read, over all epochs, to beat the size before
    least_text: float  # the tokens that the text must have


SIZES = [
    Size(96, 2, 0, 0),
    Size(128, 2, 5e5, 0),
    Size(192, 3, 3e6, 1e5),
    Size(256, 3, 15e6, 5e5),
    Size(320, 4, 4e7, 8e5),
    Size(384, 6, 1.5e8, 5e6),
    Size(512, 8, 5e8, 3e7),
    Size(768, 10, 2e9, 1e8),
    Size(1024, 12, 6e9, 3e8),
]


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


@final
@dataclass(frozen=True)
class Design:
    size: Size
    text_tokens: int
    symbols: int
    read_tokens: float  # over all epochs
    precision: Precision

    @property
    def epochs(self) -> float:
        return self.read_tokens / self.text_tokens

    @property
    def chunk_size(self) -> int:
        return 32 if self.read_tokens < 2e6 else 48 if self.read_tokens < 1e7 else 64

    @property
    def batch_size(self) -> int:
        """A longer run gains from larger steps."""
        tokens = 1536 * (self.read_tokens / 5e6) ** 0.4
        return 8 * max(1, round(tokens / self.chunk_size / 8))

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.chunk_size

    @property
    def dropout(self) -> float:
        """It grows with the times that the text is read, and faster for a small text."""
        repeats = max(0.0, math.log2(self.epochs / 2))
        return round(min(0.5, 0.08 * repeats * (1e6 / self.text_tokens) ** 0.2), 2)

    def model(self) -> str:
        """Write the config's `model` section."""
        width, blocks, dropout = self.size.width, self.size.blocks, self.dropout
        is_dense = self.epochs > _DENSE_EPOCHS and self.symbols <= _DENSE_SYMBOLS
        update = f"update: {'dense' if is_dense else 'rows'}"
        inner = f", dropout: {round(0.7 * dropout, 2)}" if dropout else ""
        gated = f"type: gated-fsmn, size: {width}, hidden: {width * 7 // 6 // 32 * 32}{inner}"
        scale = round(math.sqrt(width), 1)
        layers = [
            f"name: vectors, type: embedding, size: {width}, scale: {scale}, init_std: 0.03, {update}",
            f"name: words, type: dropout, rate: {dropout}",
            f"{gated}, repeat: {blocks - blocks // 2}",
            f"type: topic, size: {width}, words: words{inner}",
            f"{gated}, repeat: {blocks // 2}",
            "name: last, type: rmsnorm",
            "name: recalled, type: pointer, order: 127, words: vectors",
            "type: add, from: [last, recalled]",
            f"type: dropout, rate: {dropout}",
            f"type: nce, noise: 512, draw: even, tie: true, {update}",
            f"name: ahead, type: linear, size: {width}, from: last@-1",
            f"type: nce, noise: 128, draw: even, tie: true, {update}, weight: 0.3, auxiliary: true",
        ]
        heading = (
            "model:  # a gated FSMN. The topic block and the pointer remember earlier sentences\n  layers:\n"
        )
        return heading + "".join(f"    - {{{layer}}}\n" for layer in layers)

    def training(self, steps: int, validations: int) -> str:
        """Write the config's `training` section."""
        rate = _rounded(min(1e-2, 8e-3 * (self.read_tokens / 5e6) ** -0.15))
        # The weights' memory, which is 1 / (rate x decay) steps, lasts an epoch or a fifth of the run.
        decay = _rounded(max(5, self.epochs) / (rate * steps))
        epochs = math.ceil(steps / math.ceil(self.text_tokens / self.step_tokens))
        return f"""\
training:
  mode: streamed
  reset_share: 0.25  # so that the model serves single sentences too
  batch_size: {self.batch_size}
  chunk_size: {self.chunk_size}
  precision: {self.precision}
  max_steps: {steps}  # a count and not a time, so that the run repeats to the bit
  epochs: {epochs}
  validate_epochs: {epochs}
  validate_every: {math.ceil(steps / validations)}
  optimizer: {{type: muon, learning_rate: {rate}, weight_decay: {decay}, iterations: 3}}
  schedule: {{type: linear, decay_fraction: 0.8}}
"""
