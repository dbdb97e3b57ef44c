"""Layers that treat a lane's frames in a chunk as one utterance."""

from typing import Annotated, ClassVar, Literal, final

import numpy as np
from pydantic import Field

from nnlm.backend.device import Array
from nnlm.data.corpus.schema import FEATURES
from nnlm.layers.base import UNBOUNDED, Layer
from nnlm.layers.buffers import LayerIO, Span
from nnlm.settings import Natural

Masks = Annotated[Natural, Field(le=100)]


@final
class Reverse(Layer):
    type: str = "reverse"

    def future(self) -> int:
        return UNBOUNDED

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.reverse(io.input[span], io.space.advance, io.output[span], add=False)

    def backward(self, io: LayerIO, span: Span) -> None:
        io.ops.reverse(io.output.error(span), io.space.advance, *io.input.sink(span))


@final
class SpecAugment(Layer):
    """In training, zeroes a few runs of frames and bands of columns, of random widths up to a limit."""

    regularizes: ClassVar[bool] = True
    type: Literal["specaugment"] = "specaugment"
    time_masks: Masks = 2
    time_width: Natural = 20
    time_share: Annotated[float, Field(ge=0, le=1)] = 0.2  # a further limit, as a part of the utterance
    frequency_masks: Masks = 2
    frequency_width: Natural = 8

    def _mask(self, io: LayerIO, span: Span, x: Array) -> None:
        bins, features = io.input.width, io.space.schema.get(FEATURES)
        if features and features.input_width == bins:
            bins = features.width  # the same band in each of the spliced frames
        times = self.time_masks, self.time_width, round(100 * self.time_share)
        shape = io.array(
            "shape",
            lambda: io.ops.array((*times, self.frequency_masks, self.frequency_width, bins), np.int64),
        )
        io.ops.mask_bands(
            x, io.space.advance, span.start, shape, io.space.random, io.salt, io.space.first_lane
        )

    def forward(self, io: LayerIO, span: Span) -> None:
        io.ops.total(io.input[span], None, io.output[span], add=False)
        if io.training:
            self._mask(io, span, io.output[span])

    def backward(self, io: LayerIO, span: Span) -> None:
        self._mask(io, span, io.output.error(span))
        io.ops.total(io.output.error(span), None, *io.input.sink(span))
