"""Connectionist temporal classification."""

from typing import Literal, final

import numpy as np

from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.layers.base import ParameterSpec, Sizing, constant, normal
from nnlm.layers.buffers import LayerIO, Purpose, Span
from nnlm.layers.softmax import FullSoftmax

BLANK = "<blank>"


def collapse(best: HostArray, before: int = 0) -> HostArray:
    """CTC's greedy decoding: the symbols' ids, from each frame's best class and that of the frame before."""
    return np.asarray(best[(best != np.append(before, best[:-1])) & (best > 0)] - 1)


@final
class Ctc(FullSoftmax):
    """Class 0 is the blank, and the target's symbols follow. A loss is spread over its frames."""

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

    def _marks(self, io: LayerIO, span: Span) -> Array:
        return io.signal("marks", dtype=np.int32)[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        self.infer(io, span)
        if io.space.purpose in (Purpose.PREDICT, Purpose.SCORE):
            return
        states, log_probs, marks = 2 * io.space.labels + 1, self.logits(io, span), self._marks(io, span)
        alphas = io.signal("alphas", states, dtype=np.float64)[span]
        shared = (
            log_probs,
            self.targets(io, span),
            io.space.advance,
            self.weight if io.training else 1.0,
            alphas,
        )
        io.ops.ctc_forward(*shared, self.losses(io, span), marks)
        if io.training:
            io.ops.ctc_backward(
                *shared, marks, io.scratch("betas", 2 * io.space.lanes, states, dtype=np.float64)
            )
            self.weigh(io, span, log_probs, self.losses(io, span))

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self._marks(io, span), status)

    def measure(self, io: LayerIO, span: Span) -> dict[str, HostArray]:
        found = super().measure(io, span)
        if io.space.purpose is Purpose.EVALUATE:
            found |= {
                "loss": io.ops.read(self.losses(io, span)),
                "counts": io.ops.read(self._marks(io, span)) == 0,
            }
        return found
