"""What a layer is handed: a LayerIO with its device memory, or an OnnxIO when it is exported."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike

from nnlm.backend.device import BFLOAT16, Array, HostArray
from nnlm.backend.ops import Ops
from nnlm.data.corpus.schema import Schema

if TYPE_CHECKING:  # only exporting needs the onnx package
    from nnlm.export.onnx.scopes import Scope
    from nnlm.export.onnx.translation import Streams

Operand: TypeAlias = str | float | Sequence[int] | HostArray  # an ONNX tensor's name, or a constant

SLIDING_CHUNKS = 4  # each place needs a recording of the step
LEAST_TO_SLIDE = 32_768  # numbers in a signal's history


@final
class Span(NamedTuple):
    """Frames start..stop of the chunk. Negative frames are history."""

    start: int
    stop: int

    def shifted(self, lag: int) -> "Span":
        return Span(self.start - lag, self.stop - lag)

    def with_history(self, frames: int) -> "Span":
        return Span(self.start - frames, self.stop)


@final
class Value:
    """A signal over one chunk, behind the `history` frames carried from the last, and perhaps its error.

    Most errors are overwritten by the first layer to pass one back, and have a buffer only from then until
    `release`, so that a few buffers, still in cache, serve a whole pass. Where layers write different frames
    (delays and loops), the error is `cleared` beforehand and all of them add.

    A signal that `slides` has room for several chunks. Each is written behind the last, which so becomes its
    history without being copied.
    """

    def __init__(
        self,
        space: "Workspace",
        owner: str,
        width: tuple[int, ...],
        dtype: np.dtype[Any],
        lags: Set[int],
        wants_error: bool,
        cleared: bool,
    ) -> None:
        self._space = space
        self.owner = owner  # the layer or stream that a profile counts it with
        self.lags = lags  # how many frames back it is read
        self.history = max(lags, default=0)
        self.past = Span(-self.history, 0)
        past_rows = self.history * space.most_lanes
        # A history that is small, or short beside the chunk, is not worth the room.
        is_large = past_rows * math.prod(width) >= LEAST_TO_SLIDE and 4 * self.history >= space.frames
        self.slides = space.slides and is_large
        rows = past_rows + space.rows * (SLIDING_CHUNKS if self.slides else 1)
        self.data = space.ops.zeros(rows, *width, dtype=dtype)
        self.wants_error = wants_error
        self.cleared = wants_error and (cleared or self.history > 0)
        self._error_shape = past_rows + space.rows, *width
        self.errors = space.ops.zeros(*self._error_shape, dtype=dtype) if self.cleared else None

    @property
    def width(self) -> int:
        return self.data.shape[1]

    def _rows(self, span: Span) -> slice:
        lanes = self._space.lanes
        return slice((self.history + span.start) * lanes, (self.history + span.stop) * lanes)

    def __getitem__(self, span: Span) -> Array:
        return self.data[self._rows(span.shifted(-self._space.slid) if self.slides else span)]

    def delayed(self, frames: int) -> "Value":
        """Return a view for reading, whose frame t is this one's frame t - frames."""
        view = copy.copy(self)
        view.history -= frames
        return view

    def error(self, span: Span) -> Array:
        assert self.errors is not None
        return self.errors[self._rows(span)]

    def _spares(self) -> list[Array]:
        return self._space.spare_errors[self._error_shape, self.data.dtype]

    def sink(self, span: Span) -> tuple[Array, bool]:
        """Where to pass an error back, and whether to add it. Nothing reads it unless `wants_error`."""
        add = self.errors is not None
        if not add:
            spare, ops = self._spares(), self._space.ops
            self.errors = spare.pop() if spare else ops.zeros(*self._error_shape, dtype=self.data.dtype)
        return self.error(span), add

    def window_sink(self, span: Span, history: int) -> Array:
        """Where to add the error of these frames, and of the earlier ones that they read."""
        # On a feedback loop, a later frame passes errors to the earlier ones of its own chunk.
        error, add = self.sink(span.with_history(history if span.start or self._space.history_errors else 0))
        if not add:
            self._space.ops.clear(error)
        return error

    def release(self) -> None:
        if self.errors is not None and not self.cleared:
            self._spares().append(self.errors)
            self.errors = None


def side_by_side(sources: Sequence[Value]) -> Iterator[tuple[Value, slice]]:
    """Yield each source with the columns that it would have if they were all concatenated."""
    start = 0
    for source in sources:
        yield source, slice(start, start + source.width)
        start += source.width


@final
@dataclass
class DeviceParameter:
    """A view of the flat vector. With `slots`, the gradient has a row for each table row in use only."""

    value: Array
    gradient: Array
    slots: tuple[Array, Array, Array] | None = None  # slot of each row, row of each slot, slots in use

    def add_rows(self, ops: Ops, ids: Array, rows: Array, scale: float = 1.0) -> None:
        if self.slots:
            ops.claim_rows(ids, *self.slots)
        ops.scatter_rows(rows, ids, self.slots[0] if self.slots else None, scale, self.gradient)


@final
@dataclass(eq=False)
class Workspace:
    """What all layers of a network share. Buffers are made on first use, while a step is being recorded."""

    ops: Ops
    schema: Schema
    frames: int
    lanes: int
    training: bool
    error_clip: float | None
    history_errors: bool
    rows: int  # the most frames in all lanes of a chunk
    narrow: Set[str]  # the signals that are stored in bfloat16, with their errors
    slides: bool  # whether signals may

    def __post_init__(self) -> None:
        ops, lanes = self.ops, self.lanes
        self.most_lanes = lanes
        self.first_lane, self.all_lanes = 0, lanes  # where these lanes are among those of all ranks
        self.slid = 0  # frames by which sliding signals are past the front of their buffers
        self.spare_errors: dict[object, list[Array]] = defaultdict(list)  # by shape and type
        self.constants: dict[str, Array] = {}
        self.values: dict[str, Value] = {}
        self.streams: dict[str, Value] = {}  # filled from each chunk
        self.targets: dict[str, Value] = {}  # likewise, but blank at the frames that do not count
        self.position = self.new_value("position", dtype=np.int32)
        self.advance = self._advances = ops.zeros(lanes, dtype=np.int32)  # each lane's real frames
        self.labels = self.frames  # the most in a transcript
        self.random = ops.zeros(2, dtype=np.int64)  # seed, step

    def use_lanes(self, lanes: int) -> None:
        """Lay the buffers out for this many lanes. That garbles the history, so it is for whole sequences."""
        self.lanes, self.advance = lanes, self._advances[:lanes]

    def each_frame(self, span: Span, work: Callable[[Span], None]) -> None:
        """Ask for the work of every frame in turn. It is recorded once, as a loop."""
        self.ops.repeat(range(*span), lambda frame: work(Span(frame, frame + 1)))

    def each_frame_backward(self, span: Span, work: Callable[[Span], None]) -> None:
        """Go from the last frame back. The first stands outside the loop, as errors may stop there."""
        self.ops.repeat(range(span.stop - 1, span.start, -1), lambda frame: work(Span(frame, frame + 1)))
        work(Span(span.start, span.start + 1))

    def new_value(
        self,
        owner: str,
        *width: int,
        lags: Iterable[int] = (),
        error: bool = False,
        cleared: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Value:
        kind = self.ops.real if dtype is None else np.dtype(dtype)
        return Value(self, owner, width, kind, set(lags) - {0}, error and self.training, cleared)

    def storage(self, name: str) -> np.dtype[Any]:
        """Return the type in which a signal of real numbers is kept."""
        return BFLOAT16 if name in self.narrow else self.ops.real

    def _loaded(self, values: dict[str, Value], name: str, width: int | None, error: bool) -> Value:
        if name not in values and width:
            values[name] = self.new_value(name, width, error=error, cleared=True)
        elif name not in values:
            values[name] = self.new_value(name, dtype=np.int32)
        return values[name]

    def stream(self, name: str, width: int | None = None, error: bool = False) -> Value:
        """Return one of the chunk's streams. Without a width, it holds symbols."""
        return self._loaded(self.streams, name, width, error)

    def target(self, name: str, width: int | None = None) -> Value:
        return self._loaded(self.targets, name, width, error=False)


@final
@dataclass
class LayerIO:
    """What one layer reads and writes in one network: inputs, output, parameters and buffers of its own."""

    name: str
    salt: int  # sets the layer's random numbers apart
    space: Workspace
    inputs: Sequence[Value]
    parameters: Mapping[str, DeviceParameter]
    frames_ahead: int = 0  # in live audio, so many at the end of a span are there only as lookahead
    _arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def ops(self) -> Ops:
        return self.space.ops

    @property
    def training(self) -> bool:
        return self.space.training

    @property
    def input(self) -> Value:
        return self.inputs[0]

    @property
    def output(self) -> Value:
        return self.space.values[self.name]

    def position(self, span: Span) -> Array:
        return self.space.position[span]

    def needed(self, span: Span) -> Span:
        """Return the frames whose output is used. A layer that looks ahead may leave out the others."""
        return Span(span.start, span.stop - self.frames_ahead)

    def clip_error(self, value: Value, span: Span) -> None:
        if self.space.error_clip:
            self.ops.clamp(value.error(span), self.space.error_clip)

    def weights(self, role: str) -> Array:
        return self.parameters[role].value

    def gradient(self, role: str) -> Array:
        return self.parameters[role].gradient

    def signal(
        self, role: str, *width: int, history: int = 0, error: bool = False, dtype: DTypeLike | None = None
    ) -> Value:
        """A buffer of the layer's own, with a row a frame. Its history is carried like an output's."""
        name = f"{self.name}:{role}"
        if name not in self.space.values:
            dtype = self.space.storage(name) if dtype is None else dtype
            self.space.values[name] = self.space.new_value(
                self.name, *width, lags=range(history + 1), error=error, cleared=True, dtype=dtype
            )
        return self.space.values[name]

    def array(self, role: str, make: Callable[[], Array]) -> Array:
        """Any other buffer or constant of the layer's own."""
        if role not in self._arrays:
            self._arrays[role] = make()
        return self._arrays[role]

    def scratch(self, role: str, *shape: int, dtype: DTypeLike | None = None) -> Array:
        return self.array(role, lambda: self.ops.zeros(*shape, dtype=dtype))

    def lane_scratch(self, role: str, width: int, rows: int = 1, dtype: DTypeLike | None = None) -> Array:
        """Return a buffer with `rows` for each lane in use."""
        return self.scratch(role, rows * self.space.most_lanes, width, dtype=dtype)[: rows * self.space.lanes]


@dataclass(frozen=True)
class OnnxIO:
    """What one layer's ONNX form reads. `op` adds an operator, and `scope` has the rarer tools.

    A tensor is known by its name, and a signal is float32 [time, batch, width]. In a stream, whatever looks
    ahead answers late instead. A signal's `delay` is how many rows late it is.
    """

    scope: "Scope"
    streams: "Streams"  # the whole model's inputs
    inputs: list[str]  # with the config's delays (x@-2) applied, but not the layer's `input_lags`
    width: int  # of the output
    weights: Mapping[str, HostArray]
    delay: int  # of the inputs

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.scope.op(kind, *operands, **attributes)

    @property
    def input(self) -> str:
        return self.scope.joined(self.inputs)

    def age(self) -> str:
        """Count a sequence's frames from 1. Rows outside it are 0."""
        return self.scope.bring(self.streams.age(self.delay), 1)

    def masked(self, x: str, first: int = 0) -> str:
        """Make x zero before this frame of the sequence, and past its end."""
        return self.op("Where", self.op("Greater", self.age(), float(first)), x, 0.0)

    def keep(self, state: str, value: str) -> str:
        """Carry a cell's state on. It must stay zero until a late signal's first frame has arrived."""
        self.scope.keep(state, self.masked(value) if self.delay else value)
        return value
