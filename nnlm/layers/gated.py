"""The residual blocks of the gated FSMN, the language model that `nnlm init` chooses."""

import math
from typing import Literal, Self, final

from pydantic import model_validator

from nnlm.layers.base import Block, Entry, reads_from
from nnlm.layers.fsmn import Memory
from nnlm.layers.glue import Add, Dropout, Multiply, Norm
from nnlm.layers.linear import ActivationName, Linear
from nnlm.settings import Count, Fraction, Natural

_INIT_GAIN = 0.55  # a linear layer starts with a deviation of this, over the root of the block's width
_STRETCH = 12  # the frames that a topic block sums into one tap


class _Residual(Block):
    size: Count  # of its input and its output
    dropout: Fraction = 0.0

    def _linear(
        self, name: str, source: str, size: int, activation: ActivationName = "none", scale: float = 1.0
    ) -> Linear:
        deviation = scale * _INIT_GAIN / math.sqrt(self.size)
        return Linear(name=name, size=size, activation=activation, init_std=deviation, **reads_from(source))

    def _added_to(self, source: str, name: str) -> list[Entry]:
        """Add the layer before to `source`, through dropout."""
        dropped = Dropout(name=f"{name}_change", rate=self.dropout)
        return [dropped, Add(name=name, **reads_from(source, f"{name}_change"))]


@final
class GatedFsmn(_Residual):
    """A gated memory of the last `order` frames, and then a gated linear unit."""

    type: Literal["gated-fsmn"] = "gated-fsmn"
    hidden: Count
    order: Natural = 19

    def expand(self) -> list[Entry]:
        return [
            Norm(name="z", type="rmsnorm"),
            Memory(name="memory", order=self.order, weight_decay=0),
            self._linear("gate", "z", self.size, "sigmoid"),
            Multiply(name="mixed", **reads_from("memory", "gate")),
            *self._added_to("input", "x"),
            Norm(name="y", type="rmsnorm"),
            self._linear("switch", "y", self.hidden, "relu"),
            self._linear("up", "y", self.hidden),
            Multiply(name="switched", **reads_from("switch", "up")),
            self._linear("down", "switched", self.size, scale=0.5),
            *self._added_to("x", "sum"),
        ]


@final
class Topic(_Residual):
    """A coarse memory of some hundred words. One gate chooses the words to keep, and another what to read."""

    type: Literal["topic"] = "topic"
    words: str  # the layer that has each frame's own word vector
    order: Natural = 15  # taps, of a dozen frames each

    @model_validator(mode="after")
    def _check_words(self) -> Self:
        if any(entry.name == self.words for entry in self.expand()):
            raise ValueError(f"the block has a layer '{self.words}' of its own; rename the one in 'words'")
        return self

    def expand(self) -> list[Entry]:
        dozen = Memory(
            name="dozen",
            filter="scalar",
            order=_STRETCH - 1,
            init_mean=0.2,
            init_std=0,
            init_decay=1,
            frozen=True,
        )
        memory = Memory(
            name="memory",
            order=self.order,
            stride=_STRETCH,
            init_mean=0.25,
            init_std=0,
            init_decay=0.9,
            weight_decay=0,
            learning_rate_scale=0.3,
        )
        return [
            Norm(name="z", type="rmsnorm"),
            self._linear("write", "z", self.size, "sigmoid"),
            Multiply(name="kept", **reads_from(self.words, "write")),
            dozen,
            memory,
            self._linear("read", "z", self.size, "sigmoid"),
            Multiply(name="mixed", **reads_from("memory", "read")),
            *self._added_to("input", "sum"),
        ]
