"""What output layers have in common: a target stream, weights, and a loss a frame."""

from abc import abstractmethod
from typing import ClassVar, Self

from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import NEXT, TARGETS, TOKENS, WEIGHTS, Schema
from nnlm.layers.base import Layer
from nnlm.layers.buffers import LayerIO, Span
from nnlm.settings import NonNegative


class Output(Layer):
    readable: ClassVar[bool] = False  # whether other layers may read it
    target: str | None = None
    weight: NonNegative = 1.0
    error_weights: str | None = None  # a stream, or "none"

    def with_defaults(self, schema: Schema) -> Self:
        target = self.target or (TOKENS if TOKENS in schema and TARGETS not in schema else TARGETS)
        weights = self.error_weights or (WEIGHTS if WEIGHTS in schema else None)
        return self.model_copy(
            update={"target": target, "error_weights": None if weights == "none" else weights}
        )

    @property
    def stream(self) -> str:
        assert self.target is not None
        return self.target

    @property
    def target_key(self) -> str:
        """The target's name in a chunk."""
        return NEXT if self.stream == TOKENS else self.stream

    def weigh(self, io: LayerIO, span: Span, *arrays: Array) -> None:
        """Multiply losses and their gradients by the error weights."""
        if self.error_weights:
            spec = io.space.schema[self.error_weights]
            weights = io.space.stream(self.error_weights, 1 if spec.symbolic else spec.width)
            for array in arrays:
                io.ops.weigh(array, weights[span])

    def inject(self, io: LayerIO, span: Span) -> None:
        """Before the backward pass, add the loss's own error to a readable output's."""

    @abstractmethod
    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        """After a training pass, add the loss and the number of targets to the optimizer's status."""

    @abstractmethod
    def measure(self, io: LayerIO, span: Span) -> dict[str, HostArray]:
        """After any other pass, what was found at each frame."""
