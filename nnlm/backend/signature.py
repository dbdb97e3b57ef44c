"""How an operation is declared: as a method of `Ops`, whose annotations say what its kernels take.

The CUDA kernels' parameters are made from these declarations, and the CPU kernels' are checked against them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast, get_args

from nnlm.backend.device import Argument, Array, Call
from nnlm.backend.recorder import Recorder


class Kind(Enum):
    """What an argument is. The value is the name of its type in the CUDA kernels."""

    REALS = "Reals"  # an array of float32 or float64, as the model is
    DOUBLES = "Doubles"
    SHORTS = "Shorts"  # uint16
    INTS = "Ints"  # int32
    LONGS = "Longs"  # int64
    ANY = "any array"  # only for the exchanges between ranks, which are not kernels
    REAL = "Real"  # a Python float
    INDEX = "Index"  # a Python int, bool or enum


class _Use(Enum):
    WRITTEN = auto()
    FLAT = auto()


T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])

Reals: TypeAlias = Annotated[Array, Kind.REALS]
Doubles: TypeAlias = Annotated[Array, Kind.DOUBLES]
Shorts: TypeAlias = Annotated[Array, Kind.SHORTS]
Ints: TypeAlias = Annotated[Array, Kind.INTS]
Longs: TypeAlias = Annotated[Array, Kind.LONGS]
AnyArray: TypeAlias = Annotated[Array, Kind.ANY]
FlatReals: TypeAlias = Annotated[Reals, _Use.FLAT]  # of any shape; the kernel gets a vector
FlatInts: TypeAlias = Annotated[Ints, _Use.FLAT]
Out: TypeAlias = Annotated[T, _Use.WRITTEN]  # the operation writes to it, and may also read it


class Parameter(NamedTuple):
    name: str
    kind: Kind
    optional: bool
    written: bool
    flat: bool

    def convert(self, value: Any) -> Argument:
        if self.kind is Kind.REAL:
            return float(value)
        argument: Argument = value.flat if self.flat and value is not None else value
        return argument


SIGNATURES: dict[str, tuple[Parameter, ...]] = {}


def _parameter(name: str, annotation: Any) -> Parameter:
    optional = type(None) in get_args(annotation)
    if optional:
        annotation = get_args(annotation)[0]
    kind, *uses = get_args(annotation)[1:] or [Kind.REAL if annotation is float else Kind.INDEX]
    return Parameter(name, kind, optional, written=_Use.WRITTEN in uses, flat=_Use.FLAT in uses)


def operation(method: F) -> F:
    """Declare an operation: a call asks for the kernel of the method's name, less a leading underscore."""
    kernel, signature = method.__name__.lstrip("_"), inspect.signature(method)
    _self, *declared = signature.parameters.values()
    SIGNATURES[kernel] = parameters = tuple(_parameter(each.name, each.annotation) for each in declared)

    @functools.wraps(method)
    def ask(recorder: Recorder, *values: Any, **named: Any) -> None:
        if named or len(values) != len(parameters):
            bound = signature.bind(recorder, *values, **named)
            bound.apply_defaults()
            values = bound.args[1:]
        recorder.call(kernel, *map(Parameter.convert, parameters, values))

    return cast(F, ask)


def arrays_of(call: Call) -> Iterator[tuple[Array, bool]]:
    """Each array that a call uses, and whether it is written to."""
    for parameter, argument in zip(SIGNATURES[call.kernel], call.arguments, strict=True):
        if isinstance(argument, Array):
            yield argument, parameter.written
