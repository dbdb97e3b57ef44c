"""How an operation is declared: as a method of `Ops`, whose annotations say what its kernels take.

The CUDA kernels' parameters are made from these declarations, and the CPU kernels' are checked against them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast, get_args

from nnlm.backend.device import Argument, Array, Call
from nnlm.backend.recorder import Recorder


class Kind(Enum):
    """What an argument is. The value is the name of its type in the CUDA kernels."""

    REALS = "Reals"  # an array of float32 or float64, as the model is
    SIGNALS = "Signals"  # the same, or bfloat16 in a float32 model. Each such argument may be either
    DOUBLES = "Doubles"
    INTS = "Ints"  # int32
    LONGS = "Longs"  # int64
    ANY = "any array"  # only for the exchanges between ranks, which are not kernels
    REAL = "Real"  # a Python float
    INDEX = "Index"  # a Python int, bool or enum


T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])

Reals: TypeAlias = Annotated[Array, Kind.REALS]
Signals: TypeAlias = Annotated[Array, Kind.SIGNALS]
Doubles: TypeAlias = Annotated[Array, Kind.DOUBLES]
Ints: TypeAlias = Annotated[Array, Kind.INTS]
Longs: TypeAlias = Annotated[Array, Kind.LONGS]
AnyArray: TypeAlias = Annotated[Array, Kind.ANY]
# Each string sets the flag of that name in the KernelParameter.
FlatReals: TypeAlias = Annotated[Reals, "flat"]  # of any shape; the kernel gets a vector
FlatSignals: TypeAlias = Annotated[Signals, "flat"]
FlatInts: TypeAlias = Annotated[Ints, "flat"]
Out: TypeAlias = Annotated[T, "written"]  # the operation writes to it, and may also read it
New: TypeAlias = Annotated[Out[T], "fresh"]  # it writes all of it, and reads none unless told to `add`
Sum: TypeAlias = Annotated[Out[T], "summed"]  # it adds a sum over rows to it
# An operation with these can be fused. They have as many rows each, and no row depends on another.
ByRow: TypeAlias = Annotated[T, "by_row"]
RowNumber: TypeAlias = Annotated[int, "by_row"]  # of the first row, among some larger whole


class KernelParameter(NamedTuple):
    name: str
    kind: Kind
    optional: bool
    written: bool = False
    flat: bool = False
    fresh: bool = False
    by_row: bool = False
    summed: bool = False

    def convert(self, value: Any) -> Argument:
        if self.kind is Kind.REAL:
            return float(value)
        argument: Argument = value.flat if self.flat and value is not None else value
        return argument


SIGNATURES: dict[str, tuple[KernelParameter, ...]] = {}


def declared_arguments(call: Call) -> Iterator[tuple[KernelParameter, Argument]]:
    """Each of the call's arguments, with the parameter that it is given for."""
    return zip(SIGNATURES[call.kernel], call.arguments, strict=True)


def _parameter(name: str, annotation: Any) -> KernelParameter:
    optional = type(None) in get_args(annotation)
    if optional:
        annotation = get_args(annotation)[0]
    base, *marks = get_args(annotation) or [annotation]
    kinds = [mark for mark in marks if isinstance(mark, Kind)] or [Kind.REAL if base is float else Kind.INDEX]
    flags = {mark: True for mark in marks if isinstance(mark, str)}
    return KernelParameter(name, kinds[0], optional, **flags)


def operation(method: F) -> F:
    """Declare an operation: a call asks for the kernel of the method's name, less a leading underscore."""
    kernel, signature = method.__name__.lstrip("_"), inspect.signature(method)
    _self, *declared = signature.parameters.values()
    SIGNATURES[kernel] = parameters = tuple(_parameter(each.name, each.annotation) for each in declared)
    by_row = next((index for index, each in enumerate(parameters) if each.by_row), None)

    @functools.wraps(method)
    def ask(recorder: Recorder, *values: Any, **named: Any) -> None:
        if named or len(values) != len(parameters):
            bound = signature.bind(recorder, *values, **named)
            bound.apply_defaults()
            values = bound.args[1:]
        rows = 0 if by_row is None else len(values[by_row])
        recorder.call(kernel, *map(KernelParameter.convert, parameters, values), rows=rows)

    return cast(F, ask)
