"""What an output layer says about itself and can be asked, and the output for real numbers."""

from abc import abstractmethod
from enum import Enum, auto
from typing import ClassVar, Literal, NamedTuple, Self, final

import numpy as np

from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import NEXT, TARGETS, TOKENS, WEIGHTS, Schema, StreamSpec
from nnlm.layers.base import Layer, Sizing
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, Value
from nnlm.layers.linear import Affine
from nnlm.settings import NonNegative

FIRST_OUTPUT = "output"


class Task(Enum):
    """What an output predicts."""

    TEXT = auto()  # the next token
    FRAME_LABELS = auto()
    SEQUENCE_LABEL = auto()
    KEYWORD = auto()  # a label of the sequence, which holds only somewhere inside it
    TRANSCRIPT = auto()  # symbols that are not aligned with the frames
    VALUES = auto()  # real numbers


class Pooling(NamedTuple):
    """Which frames of a clip may be targets of a keyword output."""

    earliest: int  # the first that may be a keyword's best
    all_negatives: bool  # whether all of a clip without a keyword are, and not only its worst


class Output(Layer):
    """Outside training, `forward` computes only what other layers read. The rest is asked for afterwards."""

    readable: ClassVar[bool] = False  # whether other layers may read it
    self_normalizing: ClassVar[bool] = False  # whether its scores can stand in for log-probabilities
    whole_sequences: ClassVar[bool] = False  # whether training needs each sequence in one chunk
    target: str | None = None
    weight: NonNegative = 1.0
    error_weights: str | None = None  # a stream, or "none"
    auxiliary: bool = False  # whether it only helps to train the others, and runs nowhere else

    def default_name(self) -> str:
        return FIRST_OUTPUT

    def with_defaults(self, schema: Schema) -> Self:
        target = self.target or (TOKENS if TOKENS in schema and TARGETS not in schema else TARGETS)
        weights = self.error_weights or (WEIGHTS if WEIGHTS in schema else None)
        weights = None if weights == "none" else weights
        return self.model_copy(update={"target": target, "error_weights": weights})

    @property
    def stream(self) -> str:
        assert self.target is not None
        return self.target

    @property
    def target_key(self) -> str:
        """The target's name in a chunk."""
        return NEXT if self.stream == TOKENS else self.stream

    @abstractmethod
    def task(self, schema: Schema) -> Task: ...

    def symbols(self, schema: Schema) -> list[str] | None:
        """The symbol of each column, if they have names."""
        return schema[self.stream].vocabulary

    def columns(self, schema: Schema) -> list[str]:
        """A heading for each column, whatever they hold."""
        spec = schema[self.stream]
        if names := spec.columns or spec.vocabulary:
            return names
        return [self.stream] if spec.width == 1 else [f"{self.stream}{index}" for index in range(spec.width)]

    def prior_counts(self, schema: Schema) -> HostArray | None:
        """How many training frames had each column as their target, if that is known."""
        return schema[self.stream].counts

    # Training

    def exact(self) -> "Output":
        """With the same parameters, an output that trains on the very loss that it is evaluated by."""
        return self

    def pooling(self) -> Pooling:
        raise self._lacks("keywords")

    def weigh(self, io: LayerIO, span: Span, *arrays: Array) -> None:
        """Multiply losses and their gradients by the error weights."""
        if self.error_weights:
            spec = io.space.schema[self.error_weights]
            weights = io.space.stream(self.error_weights, 1 if spec.symbolic else spec.width)
            for array in arrays:
                io.ops.weigh(array, weights[span])

    def inject(self, io: LayerIO, span: Span) -> None:
        """Before the backward pass, add the loss's own error to a readable output's."""

    @abstractmethod
    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        """After a training pass, add the loss and the number of targets to the optimizer's status."""

    # After a pass without training. These ask for operations, and return where the result will be.

    @abstractmethod
    def predict(self, io: LayerIO, span: Span) -> Value:
        """Every column: values in normalized units, or log-probabilities."""

    def all_scores(self, io: LayerIO, span: Span) -> Value:
        """Every symbol's score: its log-probability plus the frame's ln Z."""
        raise self._lacks("scores")

    def chosen_scores(self, io: LayerIO, span: Span, pairs: Array, out: Array) -> None:
        """Only the scores of these (row, symbol) pairs."""
        raise self._lacks("scores")

    def summarize(self, io: LayerIO, span: Span) -> Value:
        """A `Summary` of each frame's scores, which gives its ln Z."""
        raise self._lacks("scores")

    def assumed_ln_z(self) -> float:
        """What training has taught ln Z to be near."""
        return 0.0

    def transcript_losses(self, io: LayerIO, span: Span) -> tuple[Value, Value]:
        """After `predict`: each frame's share of the loss of its "transcripts", and -1 where it has none."""
        raise self._lacks("transcripts")

    def value_losses(self, differences: HostArray, target: StreamSpec) -> HostArray:
        """On the host: the losses of predictions that are this far off, in normalized units."""
        raise self._lacks("real values")

    def _lacks(self, what: str) -> TypeError:
        return TypeError(f"a '{self.type}' output has no {what}")


@final
class Regression(Affine, Output):
    """x W + b, in the target's normalized units. Its error is measured in the user's."""

    readable: ClassVar[bool] = True
    type: Literal["mse", "mae"]
    error_scale: Literal["none", "range"] = "none"

    def task(self, schema: Schema) -> Task:
        return Task.VALUES

    def width(self, sizing: Sizing) -> int:
        if sizing.schema[self.stream].symbolic:
            raise ValueError(f"'{self.type}' predicts real numbers, but '{self.stream}' holds integers")
        return sizing.schema[self.stream].width

    def units(self, target: StreamSpec) -> HostArray:
        """What turns a difference in normalized units into an error."""
        units = np.ones(target.width) if target.scale is None else target.scale
        return units / target.span if self.error_scale == "range" and target.span is not None else units

    def _results(self, io: LayerIO, span: Span) -> tuple[Array, Array, Array]:
        width = io.output.width
        marks = io.signal("marks", width, dtype=np.int32)
        return io.signal("losses", width)[span], io.signal("slopes", width)[span], marks[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        self.project(io, span)
        if io.training:
            targets = io.space.target(self.stream, io.output.width)[span]
            units = io.array("units", lambda: io.ops.array(self.units(io.space.schema[self.stream])))
            results = self._results(io, span)
            io.ops.regression_loss(io.output[span], targets, units, self.type == "mse", self.weight, *results)
            self.weigh(io, span, *results[:2])

    def onnx(self, io: OnnxIO) -> str:
        return self.onnx_sums(io)

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        losses, _, marks = self._results(io, span)
        io.ops.tally(losses, marks, status)

    def inject(self, io: LayerIO, span: Span) -> None:
        io.ops.total(self._results(io, span)[1], None, *io.output.sink(span))

    def predict(self, io: LayerIO, span: Span) -> Value:
        return io.output

    def value_losses(self, differences: HostArray, target: StreamSpec) -> HostArray:
        errors = np.abs(differences) * self.units(target)
        return np.asarray(errors * errors if self.type == "mse" else errors)
