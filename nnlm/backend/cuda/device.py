"""A GPU as a device. Programs and copies go in order into one stream, and only `read` waits for it."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import final

import numpy as np

from nnlm.backend.cuda.driver import Driver
from nnlm.backend.cuda.fused import as_launches, fused_launch, tailor
from nnlm.backend.cuda.launch import gemm_arguments, is_narrow, kernel_launch
from nnlm.backend.cuda.programs import STREAMS, place_in_streams, with_early_claims, with_rounded_operands
from nnlm.backend.cuda.source import definitions, source
from nnlm.backend.device import (
    COLLECTIVES,
    Allocation,
    Array,
    Call,
    Device,
    HostArray,
    Loop,
    Precision,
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
class _GraphProgram:
    """Launches its steps one by one the first time, which loads their code, and as one graph from then on.

    Once it has run often enough to repay the compiling, it starts again with tailored kernels.
    """

    def __init__(self, device: "CudaDevice", items: list[Call | Loop]) -> None:
        self._device = device
        self._items = items  # a graph holds addresses, not the arrays behind them
        self._runs = 0
        self._start(device.steps(items, tailored=False))

    def _start(self, steps: list[Program]) -> None:
        self._steps, self._warm = steps, False
        self._graph: Program | None = None

    def __call__(self) -> None:
        device = self._device
        if self._runs == device.tailor_after:
            self._start(device.steps(self._items, tailored=True))
        if self._warm and device.graphs and self._items and not self._graph:
            self._graph = device.driver.capture(self._steps, place_in_streams(self._items))  # runs nothing
        for step in [self._graph] if self._graph else self._steps:
            step()
        self._warm = True
        self._runs += 1


def _pairs(item: Call | Loop) -> list[tuple[Call, Call]]:
    """Each call, with the same call in the next turn of its loop."""
    return [(item, item)] if isinstance(item, Call) else list(zip(item.first, item.second, strict=True))


@final
class CudaDevice(Device):
    uses_host_memory = False
    fuses_loops = True
    streams = STREAMS

    def __init__(self, driver: Driver, graphs: bool = True, tailor_after: int | None = None) -> None:
        """`tailor_after` counts a program's runs before its fused calls get kernels of their own."""
        self.driver = driver
        self.graphs, self.tailor_after = graphs, tailor_after
        self.ranks = Ranks()
        self.description = driver.description
        self._staging = _Staging(driver)
        self._module = cache(driver.load)  # by its source

    def has(self, precision: Precision) -> bool:
        """Tensor cores have taken tf32 and bfloat16 since Ampere."""
        return precision == "float32" or self.driver.capability >= (8, 0)

    def connect(self, ranks: Ranks) -> None:
        """All ranks must call this together."""
        self.driver.connect(ranks)
        self.ranks = ranks

    def allocate(self, nbytes: int) -> Allocation:
        try:
            address, memory = self.driver.allocate(max(1, nbytes))  # to a kernel, a null address is None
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

    def before_fusion(self, calls: Sequence[Call | Loop]) -> list[Call | Loop]:
        return list(with_rounded_operands(with_early_claims(calls), self.allocate))

    def launches(self, calls: Sequence[Call | Loop]) -> list[Call | Loop]:
        """Calls that have not been through fusion still need their operands rounded."""
        return list(with_rounded_operands(as_launches(calls), self.allocate))

    def compile(self, calls: Sequence[Call | Loop]) -> Program:
        return _GraphProgram(self, self.launches(calls))

    def steps(self, items: Sequence[Call | Loop], tailored: bool) -> list[Program]:
        """A function for each item, which queues it."""
        kernels = self._tailored_kernels(items) if tailored else {}
        return [self._step(item, kernels) for item in items]

    def _tailored_kernels(self, items: Sequence[Call | Loop]) -> dict[int, int]:
        """A kernel for each fused call, by the call's id. They are compiled together."""
        pairs = [(call, following) for item in items for call, following in _pairs(item) if call.members]
        if not pairs:
            return {}
        kernels = {id(call): tailor(call, following) for call, following in pairs}
        text = "\n".join(kernel.text for kernel in sorted(set(kernels.values())))
        module = self._module(f"{definitions(pairs[0][0].real)}{text}\n")
        return {number: module(kernel.entry) for number, kernel in kernels.items()}

    def _step(self, item: Call | Loop, tailored: Mapping[int, int]) -> Program:
        """A loop's body is planned once, however many turns it takes."""
        body = [self._plan(call, following, tailored.get(id(call))) for call, following in _pairs(item)]
        if isinstance(item, Call):
            return partial(body[0], 0)

        def run_loop() -> None:
            for turn in range(item.turns):
                for launch in body:
                    launch(turn)

        return run_loop

    def _plan(self, call: Call, following: Call, tailored: int | None) -> Callable[[int], None]:
        """A function that queues the call of a given turn."""
        if call.kernel == "gemm":
            arguments = gemm_arguments(call, following)
            return lambda turn: self.driver.gemm(*arguments(turn))
        if call.kernel in COLLECTIVES:
            exchange = getattr(self.driver, call.kernel)  # without a count, since a graph's sizes are fixed
            return lambda turn: exchange(*next(Loop([call], [following], turn + 1).turn(turn)).arguments[:2])
        launch = fused_launch(call, following) if call.members else kernel_launch(call, following)
        if 0 in launch.shape.grid:
            return lambda turn: None
        kernel = tailored or self._module(source(call.real, is_narrow(call)))(launch.entry)

        def queue(turn: int) -> None:
            launch.move_to(turn)
            self.driver.launch(kernel, launch)

        return queue
