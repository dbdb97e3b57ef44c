"""A GPU as a device. Programs and copies go in order into one stream, and only `read` waits for it."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

import numpy as np

from nnlm.backend.cuda.bfloat16 import with_rounded_operands
from nnlm.backend.cuda.branches import place_in_streams
from nnlm.backend.cuda.driver import Driver
from nnlm.backend.cuda.fused import FusedLaunch, as_launches
from nnlm.backend.cuda.launch import Launch, Product
from nnlm.backend.cuda.memory import Allocation
from nnlm.backend.cuda.source import source
from nnlm.backend.device import (
    ALL_GATHER,
    ALL_REDUCE,
    Array,
    Call,
    Device,
    HostArray,
    Loop,
    Program,
)
from nnlm.backend.ranks import Ranks
from nnlm.errors import RunError

_STAGE_BYTES = 4 << 20


@final
class _Staging:
    """Two pinned buffers, filled in turn. The host waits only when it is a whole buffer ahead of the GPU."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._buffer, self._spare = (driver.allocate_pinned(_STAGE_BYTES) for _ in range(2))
        self._used = 0
        self._wait_for_spare = driver.mark()

    def write(self, target: Array, address: int) -> None:
        for start in range(0, target.nbytes, _STAGE_BYTES):
            nbytes = min(_STAGE_BYTES, target.nbytes - start)
            if self._used + nbytes > _STAGE_BYTES:
                self._wait_for_spare()
                self._wait_for_spare = self._driver.mark()
                self._buffer, self._spare, self._used = self._spare, self._buffer, 0
            staged = self._buffer[0] + self._used
            ctypes.memmove(staged, address + start, nbytes)
            part = Array(target.address + start, (nbytes,), np.dtype(np.uint8), target.owner)
            self._driver.upload(part, staged)
            self._used += nbytes + -nbytes % 64


@final
class _Replay:
    """Launches its steps one by one the first time, which loads their code, and as one graph from then on."""

    def __init__(self, steps: list[Program], capture: Callable[[], Program] | None, calls: object) -> None:
        self._steps = steps
        self._calls = calls  # a graph holds addresses, not the arrays behind them
        self._capture = capture
        self._warm = False
        self._graph: Program | None = None

    def __call__(self) -> None:
        if self._warm and self._capture and not self._graph:
            self._graph = self._capture()  # records, but runs nothing
        for step in [self._graph] if self._graph else self._steps:
            step()
        self._warm = True


@final
class CudaDevice(Device):
    uses_host_memory = False
    fuses_loops = True
    unfusable = frozenset()

    def __init__(self, driver: Driver, graphs: bool = True) -> None:
        self.driver = driver
        self.graphs = graphs
        self.ranks = Ranks()
        self.description = driver.description
        self._staging = _Staging(driver)
        self._modules: dict[np.dtype[Any], Callable[[str], int]] = {}

    def connect(self, ranks: Ranks) -> None:
        """All ranks must call this together."""
        self.driver.connect(ranks)
        self.ranks = ranks

    def allocate(self, nbytes: int) -> tuple[int, object]:
        allocation = self._allocation(nbytes)
        return allocation.address, allocation

    def _allocation(self, nbytes: int) -> Allocation:
        try:
            address, memory = self.driver.allocate(
                max(1, nbytes)
            )  # a null address would mean None to a kernel
        except MemoryError:
            raise RunError(
                f"{self.description} is out of memory: {nbytes / 2**20:,.0f} MiB more were needed; "
                "lower batch_size or chunk_size, or see in nvidia-smi what else is using it"
            ) from None
        return Allocation(address, nbytes, memory)

    def memory_bytes(self) -> int:
        return self.driver.memory_bytes()

    def write(self, target: Array, source: HostArray) -> None:
        self._staging.write(target, source.ctypes.data)

    def read(self, source: Array) -> HostArray:
        copy = np.empty(source.shape, source.dtype)
        self.driver.download(copy.ctypes.data, source)
        return copy

    def launches(self, calls: Sequence[Call | Loop]) -> list[Call | Loop]:
        return list(with_rounded_operands(as_launches(calls), self._allocation))

    def compile(self, calls: Sequence[Call | Loop]) -> Program:
        items = self.launches(calls)
        steps = [self._step(item) for item in items]

        def capture() -> Program:
            return self.driver.capture(steps, place_in_streams(items))

        return _Replay(steps, capture if self.graphs and items else None, items)

    def _step(self, item: Call | Loop) -> Program:
        """A loop's body is planned once, however many turns it takes."""
        if isinstance(item, Call):
            return partial(self._plan(item, item), 0)
        body = list(map(self._plan, item.first, item.second))

        def run_loop() -> None:
            for turn in range(item.turns):
                for launch in body:
                    launch(turn)

        return run_loop

    def _plan(self, call: Call, following: Call) -> Callable[[int], None]:
        """A function that queues the call of a given turn."""
        if call.kernel == "gemm":
            product = Product(call, following)
            return lambda turn: self.driver.gemm(*product.arguments(turn))
        if call.kernel in (ALL_REDUCE, ALL_GATHER):
            exchange = getattr(self.driver, call.kernel)  # without a count, since a graph's sizes are fixed
            return lambda turn: exchange(*next(Loop([call], [following], turn + 1).turn(turn)).arguments[:2])
        launch = FusedLaunch(call, following) if call.members else Launch(call, following)
        if 0 in launch.shape.grid:
            return lambda turn: None
        if call.real not in self._modules:
            self._modules[call.real] = self.driver.load(source(call.real))
        kernel = self._modules[call.real](launch.entry)

        def queue(turn: int) -> None:
            launch.move_to(turn)
            self.driver.launch(kernel, launch)

        return queue
