"""cuBLAS and CUDA kernels, through CuPy, which is imported only when a GPU is opened."""

import os

from nnlm.backend.cuda.device import CudaDevice
from nnlm.backend.cuda.driver import Driver, needing
from nnlm.backend.ops import Ops
from nnlm.errors import InputError


def _tailor_after() -> int | None:
    runs = os.environ.get("NNLM_CUDA_TAILOR_AFTER", "never")
    if runs != "never" and not runs.isdecimal():
        raise InputError(f"NNLM_CUDA_TAILOR_AFTER is {runs!r}; give a number of steps, or never")
    return None if runs == "never" else int(runs)


def open_cuda(index: int, wrap: bool = False) -> CudaDevice:
    """The GPU of this number, once it has run a kernel and a product; otherwise InputError."""
    graphs, tailor_after = os.environ.get("NNLM_CUDA_GRAPHS") != "0", _tailor_after()
    driver = Driver(index, wrap)
    with needing("a GPU that can run its kernels", "install the CuPy that matches nvidia-smi's CUDA version"):
        device = CudaDevice(driver, graphs, tailor_after)
        ops = Ops(device)
        x, out = ops.array([[3.0]]), ops.zeros(1, 1)
        ops.gemm(x, x, out, add=False)
        ops.total(x, None, out, add=True)
        if (result := ops.read(out).item()) != 12:
            raise ArithmeticError(f"3 * 3 + 3 gave {result}")
    return device
