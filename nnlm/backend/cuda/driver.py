"""All that touches CuPy, cuBLAS or NCCL. The tests swap this one class for a twin that runs on the host."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

from nnlm.backend.cuda.launch import Launch
from nnlm.backend.cuda.programs import STREAMS, Place
from nnlm.backend.cuda.source import OPTIONS
from nnlm.backend.device import Array, Program
from nnlm.backend.ranks import Ranks
from nnlm.errors import InputError, RunError, option

_INSTALL = (
    "in nnlm's environment, run: pip install 'nnlm[cuda13]' "
    "(or 'nnlm[cuda12]' for a driver older than 580, or a card older than Turing, such as a V100)"
)
_OLDEST_FOR_CUDA_13 = 7, 5  # the compute capability of Turing
_SUMS_IN_FULL = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: no partial sums in bfloat16
_WORKSPACE_BYTES = 32 << 20  # what cuBLAS wants on Hopper

_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
_MATRIX = _POINTER, _INT, _INT  # address, element type, leading dimension
_CUBLAS_PARAMETERS = {
    "cublasCreate_v2": (_POINTER,),
    "cublasSetMathMode": (_POINTER, _INT),
    "cublasSetStream_v2": (_POINTER, _POINTER),
    "cublasSetWorkspace_v2": (_POINTER, _POINTER, ctypes.c_size_t),
    "cublasGemmEx": (_POINTER, *[_INT] * 5, _POINTER, *_MATRIX, *_MATRIX, _POINTER, *_MATRIX, _INT, _INT),
}


@contextmanager
def needing(what: str, fix: str) -> Iterator[None]:
    """CuPy reports a missing part by many kinds of exception; all become one message."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{option('device', 'cuda')} needs {what} ({cause}); {fix}, or use {option('device', 'cpu')}"
        ) from error


def check_supported(card: str, capability: tuple[int, int], cuda_version: int) -> None:
    if cuda_version >= 13 and capability < _OLDEST_FOR_CUDA_13:
        raise InputError(
            f"{card} has compute capability {capability[0]}.{capability[1]}, which CUDA {cuda_version} has "
            f"dropped; install 'nnlm[cuda12]' in a new environment, or use {option('device', 'cpu')}"
        )


@final
class Driver:
    """One GPU. All work goes into one stream, except within a graph.

    Use it from the thread that made it: CUDA's current device is per thread.
    """

    def __init__(self, index: int, wrap: bool = False) -> None:
        """With `wrap`, the index goes round the visible GPUs: a scheduler may show each rank only its own."""
        with needing("CuPy", _INSTALL):
            import cupy
            from cuda.pathfinder import load_nvidia_dynamic_lib
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        with needing("an NVIDIA GPU and driver", "check nvidia-smi and CUDA_VISIBLE_DEVICES"):
            count = self._runtime.getDeviceCount()
            index = index % count if wrap else index
        with needing(f"GPU {index}", f"choose a free one with {option('device', 'cuda:N')}"):
            if index >= count:
                raise IndexError(f"{count} visible, numbered from 0")
            self._runtime.setDevice(index)
            properties = self._runtime.getDeviceProperties(index)
            self.description = f"cuda:{index}, {properties['name'].decode()}"
            self.capability: tuple[int, int] = properties["major"], properties["minor"]
            self.bus: str = self._runtime.deviceGetPCIBusId(index)
            self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._stream = self._streams[0]
            self._pool = cupy.cuda.MemoryPool()  # freed memory is reused in stream order, without a wait
            self._workspaces = [self.allocate(_WORKSPACE_BYTES) for _ in self._streams]
        with needing("NVRTC", _INSTALL):
            compiler = cupy.cuda.nvrtc.getVersion()
        check_supported(self.description, self.capability, compiler[0])
        with needing("cuBLAS", _INSTALL):
            # Not CuPy's binding, which refuses every call during graph capture.
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
            for name, parameters in _CUBLAS_PARAMETERS.items():
                getattr(self._library, name).argtypes = parameters
            self._library.cublasGetStatusString.restype = ctypes.c_char_p
            self._handle = ctypes.c_void_p()
            self._cublas("cublasCreate_v2", ctypes.byref(self._handle))
            self._cublas("cublasSetMathMode", self._handle, _SUMS_IN_FULL)
            self._use_stream(0)

    def _use_stream(self, number: int) -> None:
        self._stream = self._streams[number]
        self._cublas("cublasSetStream_v2", self._handle, self._stream.ptr)  # discards any workspace
        self._cublas("cublasSetWorkspace_v2", self._handle, self._workspaces[number][0], _WORKSPACE_BYTES)

    def _event(self) -> Any:
        return self._stream.record(self._cupy.cuda.Event(disable_timing=True))

    def _cublas(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RunError(f"{name} failed: {self._library.cublasGetStatusString(status).decode()}")

    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Zeroed memory and its owner, or MemoryError."""
        memory = self._pool.malloc(nbytes)
        self._runtime.memsetAsync(memory.ptr, 0, nbytes, self._stream.ptr)
        return memory.ptr, memory

    def memory_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0] + self._pool.total_bytes())

    def allocate_pinned(self, nbytes: int) -> tuple[int, object]:
        memory = self._cupy.cuda.PinnedMemory(nbytes)
        return memory.ptr, memory

    def upload(self, target: Array, pinned: int) -> None:
        """Queue a copy. The pinned bytes must not change until a later mark is reached."""
        direction = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(target.address, pinned, target.nbytes, direction, self._stream.ptr)

    def download(self, host: int, source: Array) -> None:
        """Copy after all queued work, and wait."""
        direction = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(host, source.address, source.nbytes, direction, self._stream.ptr)
        self._stream.synchronize()

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work queued up to now."""
        wait: Callable[[], None] = self._event().synchronize
        return wait

    def load(self, source: str) -> Callable[[str], int]:
        """Compile, or fetch from CuPy's disk cache. The result finds kernels by name, and must be kept."""
        module = self._cupy.RawModule(code=source, options=OPTIONS)
        module.compile()
        return lambda name: int(module.get_function(name).kernel.ptr)

    def launch(self, kernel: int, launch: Launch) -> None:
        grid, block = launch.shape
        self._cupy.cuda.driver.launchKernel(
            kernel, *grid, *block, 0, self._stream.ptr, launch.pointers_address, 0
        )

    def gemm(self, *arguments: Any) -> None:
        self._cublas("cublasGemmEx", self._handle, *arguments)

    def connect(self, ranks: Ranks) -> None:
        with needing("NCCL between ranks", "pip install nvidia-nccl-cu13 (or -cu12)"):
            from cupy.cuda import nccl

            self._nccl = nccl
            unique = ranks.share(nccl.get_unique_id() if ranks.leads else None)
            self._peers = nccl.NcclCommunicator(ranks.size, unique, ranks.rank)
        # Never freed: destroying it waits for the graphs that use it, and for ranks that may have failed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._peers))

    def all_reduce(self, x: Array) -> None:
        element = self._nccl.NCCL_FLOAT32 if x.dtype.itemsize == 4 else self._nccl.NCCL_FLOAT64
        self._peers.allReduce(x.address, x.address, x.size, element, self._nccl.NCCL_SUM, self._stream.ptr)

    def all_gather(self, x: Array, out: Array) -> None:
        self._peers.allGather(x.address, out.address, x.nbytes, self._nccl.NCCL_UINT8, self._stream.ptr)

    def capture(self, steps: Sequence[Program], places: Sequence[Place]) -> Program:
        """Record the steps' launches and products as a graph, without running them."""
        main, done = self._streams[0], list[Any]()
        branches = sorted({place.stream for place in places} - {0})
        with main:
            main.begin_capture()
            try:
                start = self._event()
                for number in branches:
                    self._streams[number].wait_event(start)
                for step, place in zip(steps, places, strict=True):
                    self._use_stream(place.stream)
                    for earlier in place.waits_for:
                        self._stream.wait_event(done[earlier])
                    step()
                    done.append(self._event())
                for number in branches:
                    self._use_stream(number)
                    done.append(self._event())
                    main.wait_event(done[-1])
            finally:
                self._use_stream(0)
                graph = main.end_capture()
        return lambda: graph.launch(main)
