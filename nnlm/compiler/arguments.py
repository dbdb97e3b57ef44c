"""How arguments reach a compiled function: as 64-bit words, whose meaning it was compiled for.

An array is its address and then its shape, a float is the bits of a float64, and None takes no room.
A named tuple of such values is its members in order. Its class lies in the function's own module.
Each word is followed by what is added to it at every turn of a loop.
"""

import functools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

NONE, INTEGER = "none", "int64"
PART = "part"  # takes no room either: (index, count), as given to the entry point


@functools.cache
def _array_kind(dtype: np.dtype[Any], dimensions: int) -> str:
    return f"{dtype.name}/{dimensions}"


def pack(arguments: Iterable[Any], real: str = "float64") -> tuple[tuple[str, ...], list[int]]:
    """Each argument's kind, and the words. Arrays are contiguous, and have an `address` or are NumPy's."""
    kinds, words = list[str](), list[int]()
    for argument in arguments:
        if argument is None:
            kinds.append(NONE)
        elif isinstance(argument, float):
            kinds.append(real)
            words += struct.unpack("q", struct.pack("d", argument))
        elif isinstance(argument, int | np.generic):
            kinds.append(INTEGER)
            words.append(int(argument))
        elif isinstance(argument, tuple):
            members, their_words = pack(argument, real)
            kinds.append(" ".join([type(argument).__name__, *members]))
            words += their_words
        else:
            on_host = isinstance(argument, np.ndarray)
            assert not on_host or argument.flags.c_contiguous
            kinds.append(_array_kind(argument.dtype, len(argument.shape)))
            words += argument.ctypes.data if on_host else argument.address, *argument.shape
    return tuple(kinds), words
