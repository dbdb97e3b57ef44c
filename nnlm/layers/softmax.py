"""Outputs over a set of symbols. They differ in how they train; both are evaluated by the full softmax."""

from abc import abstractmethod
from typing import Literal, final

import numpy as np

from nnlm.backend.codes import Activation, Summary
from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import TOKENS, Schema
from nnlm.layers.base import ParameterSpec, RowUse, Sizing, SymbolRows, constant, normal
from nnlm.layers.buffers import LayerIO, Span, Value
from nnlm.layers.output import Output, Task
from nnlm.settings import NonNegative

TILE_CLASSES = 512  # evaluation holds the logits of this many classes at a time


def distribution(counts: HostArray | None, power: float = 1.0) -> HostArray:
    assert counts is not None
    weights = np.maximum(counts, 1).astype(np.float64) ** power
    return weights / weights.sum()  # type: ignore[no-any-return]


class SymbolOutput(Output):
    """weight: [symbols, inputs], like an embedding table. bias: [symbols, 1]."""

    tie: str | bool = False
    init_std: NonNegative = 0.02

    def task(self, schema: Schema) -> Task:
        if self.stream == TOKENS:
            return Task.TEXT
        return Task.SEQUENCE_LABEL if schema[self.stream].per_sequence else Task.FRAME_LABELS

    def row_use(self) -> RowUse | None:
        return None

    def width(self, sizing: Sizing) -> int:
        if not sizing.schema[self.stream].symbolic:
            raise ValueError(f"'{self.type}' predicts symbols, but '{self.stream}' holds real numbers")
        return sizing.schema[self.stream].width

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        classes, rows = self.width(sizing), self.row_use()
        unigram = np.log(distribution(sizing.schema[self.stream].counts))[:, None] + self.assumed_ln_z()
        return {
            "weight": ParameterSpec(
                (classes, sizing.inputs[0]),
                normal(self.init_std),
                rows=rows,
                tie=self.tie,
                by_symbol=SymbolRows.VECTORS,
            ),
            "bias": ParameterSpec(
                (classes, 1), constant(unigram), decays=False, rows=rows, by_symbol=SymbolRows.BIASES
            ),
        }

    def targets(self, io: LayerIO, span: Span) -> Array:
        return io.space.target(self.target_key)[span]

    def losses(self, io: LayerIO, span: Span) -> Array:
        return io.signal("losses")[span]

    def logits(self, io: LayerIO, span: Span) -> Array:
        return io.signal("logits", len(io.weights("weight")))[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        if io.training:
            self.loss_forward(io, span)

    @abstractmethod
    def loss_forward(self, io: LayerIO, span: Span) -> None:
        """Work out each frame's loss, and what the backward pass needs."""

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self.targets(io, span), status)

    def products(self, io: LayerIO, span: Span) -> Value:
        """The logits, still without their bias."""
        io.ops.gemm(io.input[span], io.weights("weight"), self.logits(io, span), add=False, transpose_b=True)
        return io.signal("logits")

    def predict(self, io: LayerIO, span: Span) -> Value:
        logits = self.products(io, span)
        io.ops.log_softmax(logits[span], io.weights("bias"))
        return logits

    def all_scores(self, io: LayerIO, span: Span) -> Value:
        logits = self.products(io, span)
        io.ops.activate(logits[span], io.weights("bias").flat, Activation.NONE, None)
        return logits

    def chosen_scores(self, io: LayerIO, span: Span, pairs: Array, out: Array) -> None:
        io.ops.chosen_logits(io.input[span], io.weights("weight"), io.weights("bias"), pairs, out)

    def summarize(self, io: LayerIO, span: Span) -> Value:
        hidden, table, bias = io.input[span], io.weights("weight"), io.weights("bias")
        tile, summary = io.signal("tile", min(len(table), TILE_CLASSES)), io.signal("summary", len(Summary))

        def add_tile(first: int) -> None:
            symbols = slice(first, min(len(table), first + TILE_CLASSES))
            logits = tile[span].view(len(hidden), symbols.stop - first)
            io.ops.gemm(hidden, table[symbols], logits, add=False, transpose_b=True)
            io.ops.summarize_logits(logits, bias[symbols], first > 0, summary[span])

        # The first tile starts the sum and the last may be narrower. Those between are all alike.
        firsts = range(0, len(table), TILE_CLASSES)
        for alike in (firsts[:1], firsts[1:-1], firsts[1:][-1:]):
            io.ops.repeat(alike, add_tile)
        return summary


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

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        logits = self.products(io, span)[span]
        io.ops.softmax_loss(
            logits, io.weights("bias"), self.targets(io, span), self.weight, self.losses(io, span)
        )
        self.weigh(io, span, logits, self.losses(io, span))
