"""Outputs over a set of symbols. They differ in how they train; both are evaluated by the full softmax."""

from typing import Literal, final

import numpy as np

from nnlm.backend.codes import Summary
from nnlm.backend.device import Array, HostArray
from nnlm.backend.ops import Ops
from nnlm.data.corpus.schema import TOKENS
from nnlm.layers.base import ParameterSpec, RowUse, Sizing, TableUpdate, constant, normal
from nnlm.layers.buffers import LayerIO, Purpose, Span
from nnlm.layers.output import Output
from nnlm.settings import Count, NonNegative

TILE_CLASSES = 512  # evaluation holds the logits of this many classes at a time


def _distribution(counts: HostArray | None, power: float = 1.0) -> HostArray:
    assert counts is not None
    weights = np.maximum(counts, 1).astype(np.float64) ** power
    return weights / weights.sum()  # type: ignore[no-any-return]


def summarize(ops: Ops, hidden: Array, table: Array, bias: Array, tile: Array, out: Array) -> None:
    for first in range(0, len(table), TILE_CLASSES):
        rows = slice(first, min(len(table), first + TILE_CLASSES))
        logits = tile.view(len(hidden), rows.stop - first)
        ops.gemm(hidden, table[rows], logits, add=False, transpose_b=True)
        ops.summarize_logits(logits, bias[rows], first > 0, out)


def log_partition(summary: HostArray) -> HostArray:
    return np.asarray(summary[:, Summary.MAXIMUM] + np.log(summary[:, Summary.EXP_SUM], dtype=np.float64))


class SymbolOutput(Output):
    """weight: [symbols, inputs], like an embedding table. bias: [symbols, 1]."""

    tie: str | bool = False
    init_std: NonNegative = 0.02

    def assumed_ln_z(self) -> float:
        return 0.0

    def row_use(self) -> RowUse | None:
        return None

    def width(self, sizing: Sizing) -> int:
        if not sizing.schema[self.stream].symbolic:
            raise ValueError(f"'{self.type}' predicts symbols, but '{self.stream}' holds real numbers")
        return sizing.schema[self.stream].width

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        classes, rows = self.width(sizing), self.row_use()
        unigram = np.log(_distribution(sizing.schema[self.stream].counts))[:, None] + self.assumed_ln_z()
        return {
            "weight": ParameterSpec(
                (classes, sizing.inputs[0]), normal(self.init_std), rows=rows, tie=self.tie
            ),
            "bias": ParameterSpec((classes, 1), constant(unigram), decays=False, rows=rows),
        }

    def targets(self, io: LayerIO, span: Span) -> Array:
        return io.space.target(self.target_key)[span]

    def losses(self, io: LayerIO, span: Span) -> Array:
        return io.signal("losses")[span]

    def logits(self, io: LayerIO, span: Span) -> Array:
        return io.signal("logits", len(io.weights("weight")))[span]

    def _summarizes(self, io: LayerIO) -> bool:
        return io.space.purpose is Purpose.EVALUATE and self.stream == TOKENS

    def infer(self, io: LayerIO, span: Span) -> None:
        if io.space.purpose is Purpose.SCORE:
            return None
        if self._summarizes(io):
            return self._summarize(io, span)
        io.ops.gemm(io.input[span], io.weights("weight"), self.logits(io, span), add=False, transpose_b=True)
        io.ops.log_softmax(self.logits(io, span), io.weights("bias"))

    def _summarize(self, io: LayerIO, span: Span) -> None:
        table, bias = io.weights("weight"), io.weights("bias")
        tile, summary = io.signal("tile", min(len(table), TILE_CLASSES)), io.signal("summary", len(Summary))
        summarize(io.ops, io.input[span], table, bias, tile[span], summary[span])

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self.targets(io, span), status)

    def measure(self, io: LayerIO, span: Span) -> dict[str, HostArray]:
        if io.space.purpose is Purpose.SCORE:
            return {"hidden": io.ops.read(io.input[span])}
        if not self._summarizes(io):
            return {"log_probs": io.ops.read(self.logits(io, span))}
        summary = io.ops.read(io.signal("summary")[span])
        ln_z = log_partition(summary)
        targets = io.ops.read(self.targets(io, span))
        pairs, logits = np.c_[: len(targets), targets], io.ops.zeros(len(targets))
        weights = io.weights("weight"), io.weights("bias")
        io.ops.chosen_logits(io.input[span], *weights, io.ops.array(pairs, np.int32), logits)
        return {"log_prob": io.ops.read(logits) - ln_z, "ln_z": ln_z - self.assumed_ln_z()}


class FullSoftmax(SymbolOutput):
    """Its forward pass in training leaves the error of every logit in `logits`."""

    def multiply_adds(self, sizing: Sizing) -> int:
        return sizing.inputs[0] * self.width(sizing)

    def backward(self, io: LayerIO, span: Span) -> None:
        if io.input.wants_error:
            io.ops.gemm(self.logits(io, span), io.weights("weight"), *io.input.sink(span))

    def gradients(self, io: LayerIO, span: Span) -> None:
        io.ops.gemm(self.logits(io, span), io.input[span], io.gradient("weight"), add=True, transpose_a=True)
        io.ops.column_sums(self.logits(io, span), io.gradient("bias"))


@final
class Softmax(FullSoftmax):
    type: Literal["softmax"] = "softmax"

    def forward(self, io: LayerIO, span: Span) -> None:
        if not io.training:
            return self.infer(io, span)
        logits = self.logits(io, span)
        io.ops.gemm(io.input[span], io.weights("weight"), logits, add=False, transpose_b=True)
        io.ops.softmax_loss(
            logits, io.weights("bias"), self.targets(io, span), self.weight, self.losses(io, span)
        )
        self.weigh(io, span, logits, self.losses(io, span))


@final
class Nce(SymbolOutput):
    """Noise-contrastive estimation, with `noise` words shared by the whole chunk."""

    type: Literal["nce"] = "nce"
    noise: Count = 256
    power: NonNegative = 0.75
    draw: Literal["independent", "even"] = "independent"
    ln_z: float = 0.0
    update: TableUpdate = "rows"

    def assumed_ln_z(self) -> float:
        return self.ln_z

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

    def forward(self, io: LayerIO, span: Span) -> None:
        if not io.training:
            return self.infer(io, span)
        ops, table, bias, hidden = io.ops, io.weights("weight"), io.weights("bias"), io.input[span]
        q = _distribution(io.space.schema[self.stream].counts, self.power)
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
