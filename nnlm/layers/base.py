"""What every layer type provides.

A layer is its settings. It holds no arrays: its methods are handed a LayerIO, and are called only while a
step is being recorded, not at every step.
"""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, final

import numpy as np
from pydantic import BeforeValidator, Field

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import Schema
from nnlm.layers.buffers import LayerIO, OnnxIO, Span
from nnlm.layers.registry import register
from nnlm.settings import Count, UpdateOverrides

UNBOUNDED = 1 << 30  # the lookahead of a layer that may read any later frame

Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][\w-]*$")]
TableUpdate: TypeAlias = Literal["rows", "dense"]
Initializer: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], HostArray]


def as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def constant(value: float | HostArray) -> Initializer:
    return lambda _, shape: np.broadcast_to(value, shape)


def normal(deviation: float | HostArray, mean: float | HostArray = 0.0) -> Initializer:
    def draw(generator: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
        values = generator.standard_normal(shape, np.float32)
        values *= deviation  # in place, since a table may be most of the memory
        values += mean
        return values

    return draw


@final
@dataclass(frozen=True)
class RowUse:
    """A layer reads at most this many rows of a table."""

    a_frame: int
    a_chunk: int = 0


class SymbolRows(Enum):
    """What a parameter holds for each symbol of the stream that its layer reads or predicts."""

    VECTORS = auto()
    BIASES = auto()  # added to the symbols' scores


@final
@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    initialize: Initializer
    decays: bool = True
    matrix: bool = False  # what Muon orthogonalizes
    rows: RowUse | None = None  # None if every element gets a gradient
    embeds: bool = False  # whether it is an embedding's table, with a vector for each symbol
    tie: str | bool = False  # use this embedding's table instead; True for the only one
    by_symbol: SymbolRows | None = None  # its rows must follow a change of vocabulary

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@final
@dataclass(frozen=True)
class Sizing:
    """What a layer needs to know to size itself."""

    inputs: Sequence[int]  # widths; 0 for one that is on a loop and not yet known
    schema: Schema


class Reads(Enum):
    """How a layer takes its sources."""

    JOINED = auto()  # concatenated into one input
    APART = auto()
    EITHER = auto()  # apart where that saves a copy
    SYMBOLS = auto()  # one stream of ids


class Entry(UpdateOverrides):
    """An item in a list of layers. Its fields are its config keys.

    A subclass that declares `type: Literal["name"]` is thereby known to configs under that name.
    """

    type: str
    name: Identifier | None = None
    sources: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(as_list)] = Field(
        default=None, alias="from"
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "type" in inspect.get_annotations(cls):
            register(cls)

    def default_name(self) -> str:
        """If it is given no name, it gets this one and a number."""
        return self.type

    def with_defaults(self, schema: Schema) -> Self:
        """With the settings filled in that depend on the data."""
        return self

    def expand(self) -> list["Entry"]:
        """The block of simpler layers that this one stands for, if it does."""
        return []


class Block(Entry):
    """An entry that may stand several times in a row, each time with its own parameters."""

    repeat: Count = 1


def reads_from(*sources: str) -> dict[str, Any]:
    """The keyword argument for `from`, which Python cannot spell."""
    return {"from": list(sources)}


class Layer(Entry):
    """A layer type with passes of its own. A mistake in its place in the model is a ValueError."""

    reads: ClassVar[Reads] = Reads.JOINED
    own_history: ClassVar[int] = 0  # earlier frames of its output that it reads
    regularizes: ClassVar[bool] = False  # whether it adds noise in training, and otherwise changes nothing
    transparent: ClassVar[bool] = False  # whether its output still stands for its input, as after a norm

    def sources_used(self, feeders: Sequence["Layer | None"]) -> int:
        """How many of its sources, from the first, it keeps.

        A feeder is the layer behind a source, past any transparent ones; None for a stream or a delay.
        """
        return len(feeders)

    def width(self, sizing: Sizing) -> int:
        """The number of columns in its output."""
        return sizing.inputs[0]

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        return {}

    def multiply_adds(self, sizing: Sizing) -> int:
        """For one frame, forward, in training."""
        return 0

    def input_lags(self, source: int) -> Sequence[int]:
        """How many frames back it reads an input, in rising order."""
        return [0]

    def history(self, source: int) -> int:
        return self.input_lags(source)[-1]

    def future(self) -> int:
        """Later frames of its input that it reads."""
        return 0

    @abstractmethod
    def forward(self, io: LayerIO, span: Span) -> None:
        """Write the output. The span is the whole chunk or, on a feedback loop, one frame."""

    @abstractmethod
    def backward(self, io: LayerIO, span: Span) -> None:
        """Pass the output's error, which may be overwritten, to the inputs that want it."""

    def gradients(self, io: LayerIO, span: Span) -> None:
        """Add to the parameters' gradients, once backward has run for every frame of the chunk."""

    def onnx(self, io: OnnxIO) -> str:
        """Add the operators of the forward pass without training, and return the output's tensor."""
        raise ValueError(f"'{self.type}' has no ONNX form; export safetensors, or give its class an `onnx`")

    def onnx_needs_scan(self, delay: int) -> bool:
        """Whether `onnx` handles only one frame at a time, given inputs that are this late."""
        return False
