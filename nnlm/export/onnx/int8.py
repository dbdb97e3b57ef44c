"""Weights in eight bits: a matrix is whole numbers up to ±127, times a scale for each row or column.

Signals stay float32. Quantizing them takes a range from the whole chunk, so that an output would depend on
later frames and on the other sequences of its batch.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.network.checkpoint import Checkpoint

_LARGEST = 127
_FEWEST = 8  # weights to a scale; with fewer, the scales take back most of what is saved


@final
class Packed(NamedTuple):
    steps: HostArray  # int8
    scales: HostArray  # float32; it broadcasts over the steps

    @property
    def values(self) -> HostArray:
        return np.asarray(self.steps * self.scales, np.float32)


def _pack(weights: HostArray, axis: int) -> Packed:
    scales = np.abs(weights).max(axis, keepdims=True) / np.float32(_LARGEST)
    scales[scales < np.finfo(np.float32).tiny] = 1
    return Packed(np.rint(weights / scales).astype(np.int8), scales)


def _is_packable(weights: HostArray) -> bool:
    return weights.dtype == np.float32 and weights.ndim > 1 and bool(np.isfinite(weights).all())


def matrices(checkpoint: Checkpoint) -> list[str]:
    """The parameters that are worth rounding."""
    biases = {node.parameters.get("bias") for node in checkpoint.graph.nodes.values()}
    return [
        name
        for name, weights in checkpoint.parameters.items()
        if name not in biases and _is_packable(weights) and min(weights.shape) >= _FEWEST
    ]


def rounded(checkpoint: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """The model with these matrices rounded to eight bits. Each has as many scales as its longer side."""
    parameters = dict(checkpoint.parameters)
    for name in names:
        parameters[name] = _pack(parameters[name], int(np.argmin(parameters[name].shape))).values
    return replace(checkpoint, parameters=parameters)


def packed_exactly(constant: HostArray) -> Packed | None:
    """None if eight bits would lose anything. A layer's form may have transposed a rounded matrix."""
    if not _is_packable(constant):
        return None
    packings = (_pack(constant, axis) for axis, size in enumerate(constant.shape) if size >= _FEWEST)
    return next((each for each in packings if np.allclose(each.values, constant, rtol=1e-6, atol=0)), None)
