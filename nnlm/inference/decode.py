"""From log-probabilities to symbols."""

from collections.abc import Iterable

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.schema import StreamSpec
from nnlm.data.units import SPACE


def symbol_names(spec: StreamSpec) -> list[str]:
    return spec.vocabulary or list(map(str, range(spec.width)))


def collapse(best: HostArray, before: int = 0) -> HostArray:
    """CTC's greedy decoding: the symbols' ids, from each frame's best class and that of the frame before."""
    return np.asarray(best[(best != np.append(before, best[:-1])) & (best > 0)] - 1)


def spell(symbols: Iterable[str], characters: bool) -> list[str]:
    """The words that the symbols make."""
    if not characters:
        return list(symbols)
    return list(filter(None, "".join(" " if symbol == SPACE else symbol for symbol in symbols).split(" ")))
