"""Muon's direction for a matrix: its Nesterov momentum, with all singular values brought near to one."""

import math
from collections.abc import Sequence
from typing import final

import numpy as np

from nnlm.backend.device import Array
from nnlm.backend.ops import Ops
from nnlm.optim.pieces import cut


def rate_scale(shape: Sequence[int]) -> float:
    """Gives an orthogonal matrix the root mean square of AdamW's steps, so that the two share a rate."""
    return 0.2 * math.sqrt(max(shape))


@final
class Orthogonalizer:
    """Its buffers serve each matrix in turn."""

    def __init__(self, ops: Ops, shapes: Sequence[Sequence[int]], iterations: int) -> None:
        self._ops, self._iterations = ops, iterations
        largest, sides = max(map(math.prod, shapes)), set(map(min, shapes))
        self._turns = ops.zeros(largest), ops.zeros(largest)
        self._gram, self._factor = ops.zeros(max(sides) ** 2), ops.zeros(max(sides) ** 2)
        self._pieces = {side: ops.array(cut([slice(0, side * side)]), np.int64) for side in sides}
        self._squares = ops.zeros(len(self._pieces[max(sides)]), dtype=np.float64)

    def direct(self, gradient: Array, velocity: Array, rule: Array, status: Array) -> None:
        """Ask for the operations that replace a gradient by the direction of its step."""
        ops, side, tall = self._ops, min(gradient.shape), len(gradient) > gradient.shape[1]
        x, spare = (turn.view(*gradient.shape) for turn in self._turns)
        gram, factor = self._gram.view(side, side), self._factor.view(side, side)
        squares = self._squares[: len(self._pieces[side])]
        ops.nesterov(gradient, velocity, rule, status, x)
        for iteration in range(self._iterations):
            ops.gemm(x, x, gram, add=False, transpose_a=tall, transpose_b=not tall)
            ops.gemm(gram, gram, factor, add=False)
            if not iteration:
                ops.square_sums(gram.flat, self._pieces[side], squares)
            ops.newton_schulz(gram, None if iteration else squares, factor)
            out = gradient if iteration == self._iterations - 1 else spare
            ops.gemm(*((x, factor) if tall else (factor, x)), out, add=False)
            x, spare = out, x
