"""The gated FSMN that suits a text and a number of steps. docs/reference/init.md explains the rules."""

import math
from dataclasses import dataclass
from typing import NamedTuple, final

from nnlm.backend.device import Precision

_SMALL_TEXT = 250_000  # tokens
_MANY_EPOCHS = 2.5  # from here on, a model would learn the text by heart unless it is held back
_DENSE_SYMBOLS = 30_000  # a larger table takes too long to update whole
_BIGRAM_TEXT = 3_000_000  # tokens; in fewer, too few pairs of words recur
_TOKENS_A_BUCKET, _MOST_BUCKETS = 64, 1_000_000


class Size(NamedTuple):
    width: int
    hidden: int
    blocks: int
    least_read: float  # the tokens that it must read, over all epochs, to beat the size before
    least_text: float = 0  # tokens


_SIZES = [
    Size(96, 96, 2, 0),
    Size(128, 160, 2, 5e5),
    Size(192, 224, 3, 3e6),
    Size(256, 288, 3, 2e7),
    Size(320, 384, 4, 5e7, 8e5),
    Size(384, 448, 6, 1.5e8, 5e6),
    Size(512, 608, 8, 5e8, 3e7),
    Size(768, 896, 10, 2e9, 1e8),
    Size(1024, 1216, 12, 6e9, 3e8),
]


def sizes_for(text_tokens: int) -> list[Size]:
    """List the sizes to try, from the smallest. A small text gains from width, and not from depth."""
    if text_tokens < _SMALL_TEXT:
        return [_SIZES[0], Size(128, 384, 1, 6 * text_tokens), Size(256, 768, 1, 8 * text_tokens)]
    return [size for size in _SIZES if size.least_text <= text_tokens]


def most_epochs(text_tokens: int) -> int:
    """More gain nothing."""
    return 15 if text_tokens < _SMALL_TEXT else 40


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
    def rereads(self) -> bool:
        return self.epochs > _MANY_EPOCHS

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
        """It grows with the times that the text is read, and a little faster for a small text."""
        doublings = max(0.0, math.log2(self.epochs / 2))
        return round(0.08 * doublings * math.pow(1e6 / self.text_tokens, 0.08), 2)

    def _layers(self) -> list[str]:
        """Return the inside of each layer's mapping."""
        (width, hidden, blocks, *_), dropout = self.size, self.dropout
        is_small, rereads = self.text_tokens < _SMALL_TEXT, self.rereads
        # Only dense updates decay the vectors of rare words.
        update = f"update: {'dense' if rereads and self.symbols <= _DENSE_SYMBOLS else 'rows'}"
        inner = f", dropout: {round(0.6 * dropout, 2)}" if dropout else ""
        gated = f"type: gated-fsmn, size: {width}, hidden: {hidden}, order: {7 if is_small else 15}{inner}"
        vectors = f"size: {width}, scale: {math.sqrt(width):.1f}, init_std: {0.01 if is_small else 0.03}"
        vectors += "" if rereads else ", learning_rate_scale: 0.6"
        layers, words = [f"name: vectors, type: embedding, {vectors}, {update}"], "vectors"
        if dropout:
            layers, words = [*layers, f"name: words, type: dropout, rate: {dropout}"], "words"
        if self.text_tokens >= _BIGRAM_TEXT and not rereads:
            buckets = round(min(_MOST_BUCKETS, self.text_tokens // _TOKENS_A_BUCKET), -4)
            layers.append(
                f"name: pairs, type: bigram, size: {width}, buckets: {buckets}, scale: 4, from: tokens"
            )
            layers.append(f"type: add, from: [{words}, pairs]")
        layers.append(f"{gated}, repeat: {blocks - blocks // 2}")
        layers.append(f"type: topic, size: {width}, words: {words}{inner}")
        if blocks > 1:
            layers.append(f"{gated}, repeat: {blocks // 2}")
        layers.append("name: last, type: rmsnorm")
        layers.append(
            f"name: recalled, type: pointer, order: {191 if self.read_tokens > 1e7 else 127}, words: vectors"
        )
        layers.append("type: add, from: [last, recalled]")
        if dropout:
            layers.append(f"type: dropout, rate: {dropout}")
        nce = f"type: nce, draw: even, tie: true, {update}"
        layers.append(f"{nce}, noise: {min(512, 4 * self.symbols)}, power: {0.75 if rereads else 0.6}")
        if rereads and not is_small:
            layers.append(f"name: ahead, type: linear, size: {width}, from: last@-1")
            layers.append(f"{nce}, noise: 128, weight: 0.3, auxiliary: true")
        return layers

    def model(self) -> str:
        """Write the config's `model` section."""
        heading = "model:  # a gated FSMN. The topic block and the pointer remember earlier sentences\n"
        return f"{heading}  layers:\n" + "".join(f"    - {{{layer}}}\n" for layer in self._layers())

    def training(self, steps: int, validations: int, saves: int) -> str:
        """Write the config's `training` section. Each validation falls on one of the `saves`."""
        rate = _rounded(8e-3 * min(1, (self.read_tokens / 3e7) ** -0.25))
        # The weights' memory, 1 / (rate x decay) steps, is a fifth of the run, or less than an epoch.
        decay = _rounded(max(5.5, 1.3 * self.epochs) / (rate * steps))
        epochs = math.ceil(steps / math.ceil(self.text_tokens / self.step_tokens))
        momentum = 0.9 if self.rereads else 0.8
        updates = f"learning_rate: {rate}, weight_decay: {decay}, betas: [{momentum}, 0.99]"
        interval = math.ceil(steps / saves)
        return f"""\
training:
  mode: streamed
  reset_share: {0.25 if self.read_tokens < 1e7 else 0.12}  # so that the model serves single sentences too
  batch_size: {self.batch_size}
  chunk_size: {self.chunk_size}
  precision: {self.precision}
  max_steps: {steps}  # a count and not a time, so that the run repeats to the bit
  epochs: {epochs}
  validate_epochs: {epochs}
  validate_every: {interval * (saves // validations)}
  checkpoint_every: {interval}
  optimizer: {{type: muon, {updates}, iterations: 3}}
  schedule: {{type: linear, decay_fraction: 0.8}}
"""
