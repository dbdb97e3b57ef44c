"""Arrays on a device, and kernel calls that either run at once or are recorded."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlm.backend.device import Argument, Array, Call, Device, HostArray, Precision, Program


class Recorder:
    def __init__(
        self, device: Device, real: DTypeLike = np.float32, precision: Precision = "float32"
    ) -> None:
        self.device = device
        self.real = np.dtype(real)
        self.precision = precision
        self.label = ""  # goes with the calls made from now on
        self._recording: list[Call] | None = None

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        kind = self.real if dtype is None else np.dtype(dtype)
        address, owner = self.device.allocate(math.prod(shape) * kind.itemsize)
        return Array(address, shape, kind, owner)

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        array = self.zeros(*np.shape(values), dtype=dtype)
        self.write(array, values)
        return array

    def write(self, target: Array, values: ArrayLike) -> None:
        self.device.write(target, np.ascontiguousarray(values, target.dtype).reshape(target.shape))

    def read(self, source: Array) -> HostArray:
        return self.device.read(source)

    def record(self, *steps: Callable[[], None]) -> Program:
        """Collect the operations that `steps` ask for, without running them, as a program to replay.

        Numbers are frozen into the program, so whatever changes between runs must be in an array.
        """
        return self.device.compile(self.collect(*steps))

    def collect(self, *steps: Callable[[], None]) -> list[Call]:
        calls: list[Call] = []
        self._recording = calls
        try:
            for step in steps:
                step()
        finally:
            self._recording = None
        return calls

    def _call(self, kernel: str, *arguments: Argument) -> None:
        call = Call(kernel, arguments, self.real, self.precision, self.label)
        if self._recording is None:
            self.device.compile([call])()
        else:
            self._recording.append(call)
