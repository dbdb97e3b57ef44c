"""Training corpora, each with the number of times that an epoch sees it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus


class Weighted(NamedTuple):
    corpus: Corpus
    weight: float = 1.0


def relative_weights(parts: Sequence[Weighted]) -> list[float]:
    """The lightest is 1, so that whatever was seen counts at least once."""
    lightest = min(part.weight for part in parts)
    return [part.weight / lightest for part in parts]


def weighted_counts(parts: Sequence[Weighted], counts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """The sum of each corpus's counts of the same symbols."""
    scaled = [weight * each for weight, each in zip(relative_weights(parts), counts, strict=True)]
    return np.asarray(np.rint(np.sum(scaled, axis=0)), np.int64)
