"""Training corpora, each with the number of times that an epoch sees it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus

_GREATEST_RATIO = 1e8  # so that weighted counts fit in 64 bits


class Weighted(NamedTuple):
    corpus: Corpus
    weight: float = 1.0


def as_parts(data: Corpus | Sequence[Weighted]) -> Sequence[Weighted]:
    return [Weighted(data)] if isinstance(data, Corpus) else data


def relative_weights(parts: Sequence[Weighted]) -> list[float]:
    """The lightest is 1, so that whatever was seen counts at least once."""
    lightest = min(part.weight for part in parts)
    return [min(part.weight / lightest, _GREATEST_RATIO) for part in parts]


def weighted_counts(parts: Sequence[Weighted], counts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """The sum of each corpus's counts of the same symbols."""
    scaled = [weight * each for weight, each in zip(relative_weights(parts), counts, strict=True)]
    return np.asarray(np.rint(np.sum(scaled, axis=0)), np.int64)
