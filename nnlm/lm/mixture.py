"""Mixing a network's probabilities with another model's, token by token. All are natural logs."""

import numpy as np

from nnlm.backend.device import HostArray


def mix(neural: HostArray, other: HostArray, weight: float) -> HostArray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.logaddexp(np.log1p(-weight) + neural, np.log(weight) + other))


def best_weight(neural: HostArray, other: HostArray) -> float:
    """The other's share that makes these tokens likeliest. The log-likelihood is concave in it."""
    share = np.exp(other - np.logaddexp(neural, other))
    low, high = 0.0, 1.0
    for _ in range(30):
        weight = (low + high) / 2
        slope = np.sum((2 * share - 1) / (weight * share + (1 - weight) * (1 - share)))
        low, high = (weight, high) if slope > 0 else (low, weight)
    return weight
