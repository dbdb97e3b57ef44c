"""How fast a model learns from the text that it reads, and how fast it forgets."""

from dataclasses import dataclass
from numbers import Integral
from typing import final

from nnlm.errors import InputError

MAX_SEGMENT = 1000


@final
@dataclass
class Dynamic:
    """The weights take a step after every `segment` tokens.

    `rate` is the step's size. `decay` is the share of the way back to the trained weights, for each token.
    """

    rate: float = 5e-5
    decay: float = 3e-4
    segment: int = 10

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise InputError(f"the dynamic rate is {self.rate}; give one from 0 to 1")
        if not 0 <= self.decay <= 1:
            raise InputError(f"the dynamic decay is {self.decay}; give one from 0 to 1")
        if not isinstance(self.segment, Integral) or not 1 <= self.segment <= MAX_SEGMENT:
            raise InputError(f"the dynamic segment is {self.segment}; give from 1 to {MAX_SEGMENT:,} tokens")
