"""What owns a piece of a GPU's memory."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(eq=False)
class Allocation:
    address: int
    nbytes: int
    memory: object  # the driver's
    halves: "Allocation | None" = None  # room for a bfloat16 copy, once a product has needed one
