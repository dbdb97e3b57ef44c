"""What output layers have in common: a target stream, and a loss a frame."""

from abc import abstractmethod

from nnlm.backend.device import Array, HostArray
from nnlm.data.schema import NEXT, TOKENS
from nnlm.layers.base import Layer
from nnlm.layers.buffers import Span, Wiring
from nnlm.settings import NonNegative


class Output(Layer):
    target: str = TOKENS
    weight: NonNegative = 1.0

    @property
    def target_key(self) -> str:
        """The target's name in a chunk."""
        return NEXT if self.target == TOKENS else self.target

    def losses(self, io: Wiring, span: Span) -> Array:
        return io.signal("losses")[span]

    @abstractmethod
    def tally(self, io: Wiring, span: Span, status: Array) -> None:
        """After a training pass, add the loss and the number of targets to the optimizer's status."""

    @abstractmethod
    def measure(self, io: Wiring, span: Span) -> dict[str, HostArray]:
        """After an evaluating pass, what was found at each frame."""
