"""Arrays on a device, and kernel calls that either run at once or are recorded."""

import gc
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlm.backend.device import (
    BFLOAT16,
    Argument,
    Array,
    Call,
    Device,
    HostArray,
    Loop,
    Precision,
    from_bfloat16,
    to_bfloat16,
    unrolled,
)


class Recorder:
    def __init__(
        self, device: Device, real: DTypeLike = np.float32, precision: Precision = "float32"
    ) -> None:
        self.device = device
        self.real = np.dtype(real)
        self.precision = precision
        self.label = ""  # goes with the calls made from now on
        self.strand: int | None = None  # so does this
        self.lock = threading.RLock()  # threads that share these arrays and programs hold it while they work
        self._recording: list[Call | Loop] | None = None

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        kind = self.real if dtype is None else np.dtype(dtype)
        nbytes = math.prod(shape) * kind.itemsize
        try:
            owner = self.device.allocate(nbytes)
        except MemoryError:
            gc.collect()  # a network's buffers refer to each other, so they outlive it until now
            owner = self.device.allocate(nbytes)
        return Array(owner.address, shape, kind, owner)

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        array = self.zeros(*np.shape(values), dtype=dtype)
        self.write(array, values)
        return array

    def write(self, target: Array, values: ArrayLike) -> None:
        if target.dtype == BFLOAT16:
            values = to_bfloat16(np.ascontiguousarray(values, np.float32))
        self.device.write(target, np.ascontiguousarray(values, target.dtype).reshape(target.shape))

    def read(self, source: Array) -> HostArray:
        """To the host, bfloat16 is float32."""
        values = self.device.read(source)
        return from_bfloat16(values) if source.dtype == BFLOAT16 else values

    def collect(self, *steps: Callable[[], None]) -> list[Call | Loop]:
        """The operations that `steps` ask for, without running them."""
        outer, calls = self._recording, list[Call | Loop]()
        self._recording = calls
        try:
            for step in steps:
                step()
        finally:
            self._recording = outer
        return calls

    def repeat(self, indices: range, body: Callable[[int], None]) -> None:
        """Ask for body(index) for each index, but record only one turn, however many there are.

        Every turn must ask for the same operations, on rows that move on evenly.
        """
        if self._recording is None or len(indices) < 3:
            for index in indices:
                body(index)
            return
        first, second, last = (list(unrolled(self.collect(partial(body, indices[at])))) for at in (0, 1, -1))
        loop = Loop(first, second, len(indices))
        if len(first) != len(second) or list(loop.turn(len(indices) - 1)) != last:
            raise RuntimeError(f"the turns of a loop in '{self.label}' differ by more than their rows")
        self._recording.append(loop)

    def call(self, kernel: str, *arguments: Argument, rows: int = 0) -> None:
        rows = 0 if kernel in self.device.unfusable else rows
        call = Call(kernel, arguments, self.real, self.precision, self.label, rows, self.strand)
        if self._recording is None:
            self.device.compile([call])()
        else:
            self._recording.append(call)


@final
class Port:
    """An array that the host writes or reads at each of many short replays. It is not bfloat16.

    On the CPU that happens in place, since `write` and `read` would take as long as a small network.
    """

    def __init__(self, recorder: Recorder, array: Array) -> None:
        self._recorder, self._array, self._in_place = recorder, array, recorder.device.in_place(array)

    def write(self, first_rows: HostArray | Sequence[int]) -> None:
        if self._in_place is None:
            self._recorder.write(self._array[: len(first_rows)], first_rows)
        else:
            self._in_place[: len(first_rows)] = first_rows

    def read(self, rows: slice) -> HostArray:
        if self._in_place is None:
            return self._recorder.read(self._array[rows])
        return self._in_place[rows].copy()
