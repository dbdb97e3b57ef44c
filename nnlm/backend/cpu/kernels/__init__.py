"""All that the CPU runs as compiled code. Only the compiler's processes import it, since it imports Numba."""

from typing import Any

from nnlm.backend.codes import Operand  # noqa: F401 (the compiler looks for it here)
from nnlm.backend.cpu.kernels import (  # noqa: F401 (importing them declares their kernels)
    bfloat16,
    cells,
    dense,
    encoder,
    features,
    filters,
    heads,
    losses,
    products,
    tables,
    temporal,
    updates,
    utterances,
)
from nnlm.backend.cpu.kernels.jit import KERNELS
from nnlm.backend.cpu.kernels.team import work  # noqa: F401


def __getattr__(name: str) -> Any:
    if name not in KERNELS:
        raise AttributeError(name)
    return KERNELS[name]
