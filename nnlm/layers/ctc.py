"""Connectionist temporal classification."""

from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import TOKENS, Schema
from nnlm.layers.base import ParameterSpec, Sizing, constant, normal
from nnlm.layers.buffers import LayerIO, Span, Value
from nnlm.layers.output import Task
from nnlm.layers.softmax import FullSoftmax

BLANK = "<blank>"


def collapse(best: HostArray, before: int = 0) -> HostArray:
    """CTC's greedy decoding: the symbols' ids, from each frame's best class and that of the frame before."""
    return np.asarray(best[(best != np.append(before, best[:-1])) & (best > 0)] - 1)


@final
class Ctc(FullSoftmax):
    """Class 0 is the blank, and the target's symbols follow. A loss is spread over its frames."""

    whole_sequences: ClassVar[bool] = True
    type: Literal["ctc"] = "ctc"

    def width(self, sizing: Sizing) -> int:
        if self.stream == TOKENS or self.tie:
            raise ValueError("'ctc' needs a stream of transcripts other than 'tokens', and cannot be tied")
        return super().width(sizing) + 1

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        classes = self.width(sizing)
        return {
            "weight": ParameterSpec((classes, sizing.inputs[0]), normal(self.init_std)),
            "bias": ParameterSpec((classes, 1), constant(0), decays=False),
        }

    def task(self, schema: Schema) -> Task:
        return Task.TRANSCRIPT

    def symbols(self, schema: Schema) -> list[str] | None:
        vocabulary = super().symbols(schema)
        return [BLANK, *vocabulary] if vocabulary else None

    def columns(self, schema: Schema) -> list[str]:
        return [BLANK, *super().columns(schema)]

    def prior_counts(self, schema: Schema) -> None:
        """No frame has a target of its own."""

    def _marks(self, io: LayerIO) -> Value:
        return io.signal("marks", dtype=np.int32)

    def _alphas(self, io: LayerIO) -> Value:
        return io.signal("alphas", 2 * io.space.labels + 1, dtype=np.float64)

    def _sum_paths(self, io: LayerIO, span: Span, targets: Array, weight: float) -> None:
        results = self._alphas(io)[span], self.losses(io, span), self._marks(io)[span]
        io.ops.ctc_forward(self.logits(io, span), targets, io.space.advance, weight, *results)

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        log_probs, targets = self.predict(io, span)[span], self.targets(io, span)
        self._sum_paths(io, span, targets, self.weight)
        alphas, marks = self._alphas(io)[span], self._marks(io)[span]
        betas = io.lane_scratch("betas", alphas.shape[1], rows=2, dtype=np.float64)
        io.ops.ctc_backward(log_probs, targets, io.space.advance, self.weight, alphas, marks, betas)
        self.weigh(io, span, log_probs, self.losses(io, span))

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self._marks(io)[span], status)

    def transcript_losses(self, io: LayerIO, span: Span, targets: Array) -> tuple[Value, Value]:
        self._sum_paths(io, span, targets, 1.0)
        return io.signal("losses"), self._marks(io)
