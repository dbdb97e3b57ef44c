"""Noise-contrastive estimation: training a softmax without summing over its symbols."""

from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.device import Array
from nnlm.layers.base import RowUse, Sizing, TableUpdate
from nnlm.layers.buffers import LayerIO, Span
from nnlm.layers.softmax import Softmax, SymbolOutput, distribution
from nnlm.settings import Count, NonNegative


@final
class Nce(SymbolOutput):
    """Learns to tell each target from `noise` words, which the whole chunk shares."""

    self_normalizing: ClassVar[bool] = True
    type: Literal["nce"] = "nce"
    noise: Count = 256
    power: NonNegative = 0.75
    draw: Literal["independent", "even"] = "independent"
    ln_z: float = 0.0
    update: TableUpdate = "rows"

    def assumed_ln_z(self) -> float:
        return self.ln_z

    def exact(self) -> Softmax:
        shared = {name: getattr(self, name) for name in Softmax.model_fields.keys() - {"type"}}
        return Softmax.model_construct(**shared)

    def row_use(self) -> RowUse | None:
        return RowUse(a_frame=1, a_chunk=self.noise) if self.update == "rows" else None

    def multiply_adds(self, sizing: Sizing) -> int:
        return sizing.inputs[0] * (self.noise + 1)

    def noise_words(self, io: LayerIO) -> Array:
        return io.scratch("noise", self.noise, dtype=np.int32)

    def _buffers(self, io: LayerIO, span: Span) -> tuple[Array, Array, Array]:
        """The noise words' vectors; their scores, then errors; the targets' errors."""
        vectors = io.scratch("vectors", self.noise, io.input.width)
        return vectors, io.signal("scores", self.noise)[span], io.signal("target_errors", 1)[span]

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        ops, table, bias, hidden = io.ops, io.weights("weight"), io.weights("bias"), io.input[span]
        q = distribution(io.space.schema[self.stream].counts, self.power)
        cumulative = io.array("cumulative", lambda: ops.array(np.cumsum(q), np.float64))
        baseline = io.array("baseline", lambda: ops.array(self.ln_z + np.log(self.noise * q)))
        noise, offsets = self.noise_words(io), io.scratch("offsets", self.noise)
        vectors, scores, target_errors = self._buffers(io, span)

        ops.draw_noise(cumulative, io.space.random, io.salt, noise, self.draw == "even")
        ops.gather_rows(table, noise, 1.0, vectors)
        ops.noise_offsets(noise, bias, baseline, offsets)
        ops.gemm(hidden, vectors, scores, add=False, transpose_b=True)
        target_side = hidden, table, bias, baseline, self.targets(io, span)
        ops.nce_loss(scores, offsets, *target_side, self.weight, target_errors, self.losses(io, span))
        self.weigh(io, span, scores, target_errors, self.losses(io, span))

    def backward(self, io: LayerIO, span: Span) -> None:
        vectors, scores, target_errors = self._buffers(io, span)
        width = io.input.width
        error, add = (
            io.input.sink(span) if io.input.wants_error else (io.signal("unused", width)[span], False)
        )
        io.ops.gemm(scores, vectors, error, add)
        target_side = self.targets(io, span), io.input[span], io.weights("weight")
        io.ops.nce_target_backward(target_errors, *target_side, error, io.signal("target_rows", width)[span])

    def gradients(self, io: LayerIO, span: Span) -> None:
        ops, table, bias = io.ops, io.parameters["weight"], io.parameters["bias"]
        _, scores, target_errors = self._buffers(io, span)
        noise_rows = io.scratch("noise_rows", self.noise, io.input.width)
        noise_errors = io.scratch("noise_errors", self.noise, 1)
        ops.gemm(scores, io.input[span], noise_rows, add=False, transpose_a=True)
        ops.clear(noise_errors)
        ops.column_sums(scores, noise_errors)
        table.add_rows(ops, self.targets(io, span), io.signal("target_rows")[span])
        table.add_rows(ops, self.noise_words(io), noise_rows)
        bias.add_rows(ops, self.targets(io, span), target_errors)
        bias.add_rows(ops, self.noise_words(io), noise_errors)
