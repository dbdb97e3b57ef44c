"""Attention in ONNX. Queries go in blocks, so memory grows with the frames, not their square."""

import math

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.export.onnx_scope import Scope

_BLOCK = 32
_UNSEEN = -1e30  # finite, since a row that stands for no frame may see no key


def attend(scope: Scope, query: str, key: str, value: str, present: str, bias: HostArray, width: int) -> str:
    """Query t sees rows t to t + window - 1 of the others. `present` is 1 for a frame, and 0 for padding."""
    op, (heads, window) = scope.op, bias.shape
    frames = op("Gather", op("Shape", query), 0)
    block = op("Clip", frames, 1, _BLOCK)
    starts = op("Unsqueeze", op("Range", 0, frames, block), [1])
    queries, keys = op("Range", 0, block, 1), op("Range", 0, op("Add", block, window - 1), 1)

    def blocks(x: str, offsets: str, parts: int, flipped: bool = False) -> str:
        """[batch, blocks, parts, rows, columns], or the last two flipped. The last row fills up a block."""
        rows = op("Min", op("Add", starts, offsets), op("Sub", op("Shape", x, end=1), 1))
        split = op("Reshape", op("Gather", x, rows), [0, 0, 0, parts, -1])
        return op("Transpose", split, perm=[2, 0, 3, 4, 1] if flipped else [2, 0, 3, 1, 4])

    padded = np.pad(bias, [(0, 0), (1, 1)], constant_values=_UNSEEN)
    columns = op("Add", op("Sub", op("Unsqueeze", queries, [1]), keys), window)
    by_distance = op("Gather", padded, op("Clip", columns, 0, window + 1), axis=1)  # [heads, queries, keys]
    absent = blocks(op("Mul", op("Sub", 1.0, present), _UNSEEN), keys, 1, flipped=True)

    scaled = op("Mul", query, 1 / math.sqrt(width // heads))
    dots = op("MatMul", blocks(scaled, queries, heads), blocks(key, keys, heads, flipped=True))
    weights = op("Softmax", op("Add", op("Add", dots, by_distance), absent), axis=4)
    means = op("Transpose", op("MatMul", weights, blocks(value, keys, heads)), perm=[1, 3, 0, 2, 4])
    rows = op("Reshape", means, scope.joined([[-1], op("Shape", query, start=1)], axis=0))
    return op("Slice", rows, [0], op("Shape", query, end=1), [0])
