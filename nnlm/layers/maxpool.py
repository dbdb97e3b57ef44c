"""The max-pooling loss, for clips whose keyword is somewhere inside."""

from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.device import Array
from nnlm.data.corpus.schema import Schema
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.base import Sizing
from nnlm.layers.buffers import LayerIO, Span
from nnlm.layers.output import Pooling, Task
from nnlm.layers.softmax import FullSoftmax
from nnlm.settings import Natural


@final
class MaxPool(FullSoftmax):
    """A softmax at every frame, trained where a clip's keyword is likeliest and where a wrong one is.

    Without the second, a model can answer every clip by firing all its keywords, each at another frame.
    """

    whole_sequences: ClassVar[bool] = True
    type: Literal["maxpool"] = "maxpool"
    earliest: Natural = 30  # or a model may settle for guessing at frame 0, before it has heard anything
    negatives: Literal["worst", "all"] = "worst"  # the frames of a clip without a keyword that are targets

    def width(self, sizing: Sizing) -> int:
        target = sizing.schema[self.stream]
        if self.tie:
            raise ValueError("'maxpool' cannot be tied")
        if not (target.symbolic and target.per_sequence):
            raise ValueError(f"'maxpool' needs one label a clip in '{self.stream}'; prepare it with --labels")
        if NO_LABEL not in target.symbols or target.width < 2:
            raise ValueError(
                f"'maxpool' needs clips with keywords and clips labelled {NO_LABEL}, "
                f"and '{self.stream}' has only {', '.join(target.symbols):.80}; label the others so"
            )
        return super().width(sizing)

    def task(self, schema: Schema) -> Task:
        return Task.KEYWORD

    def prior_counts(self, schema: Schema) -> None:
        """The counts are of clips, and say nothing of frames."""

    def pooling(self) -> Pooling:
        return Pooling(self.earliest, self.negatives == "all")

    def _chosen(self, io: LayerIO, span: Span) -> Array:
        return io.signal("chosen", dtype=np.int32)[span]

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        log_probs, chosen = self.predict(io, span)[span], self._chosen(io, span)
        none = io.space.schema[self.stream].symbols.index(NO_LABEL)
        targets, (earliest, keep_none) = self.targets(io, span), self.pooling()
        io.ops.pool_targets(log_probs, targets, io.space.lanes, earliest, none, keep_none, chosen)
        no_bias = io.scratch("no_bias", log_probs.shape[1])  # `predict` has added it
        io.ops.softmax_loss(log_probs, no_bias, chosen, self.weight, self.losses(io, span))
        self.weigh(io, span, log_probs, self.losses(io, span))

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self._chosen(io, span), status)
