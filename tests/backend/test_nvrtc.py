"""NVIDIA's own compiler accepts every kernel. It needs no GPU."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import pytest

from nnlm.backend.cuda.launch_table import LAYOUTS
from nnlm.backend.cuda.source import OPTIONS, entry_name, pack_sizes, source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra has NVRTC on Linux only")

ADDED_BY_CUPY = "-ftz=true", "--device-as-default-execution-space"


@pytest.fixture(scope="module")
def nvrtc():
    wheels = (file for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libnvrtc.so.*"))
    return ctypes.CDLL(str(next(wheels, "libnvrtc.so")))


def fetch(nvrtc, program, what):
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    return buffer.raw


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_kernels_compile_without_warnings(nvrtc, real, architecture):
    program, text = ctypes.c_void_p(), source(np.dtype(real)).encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"kernels.cu", 0, None, None) == 0
    options = [option.encode() for option in (*OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log, cubin = fetch(nvrtc, program, "ProgramLog"), fetch(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert (status, log.decode().strip("\0\n")) == (0, "")
    entries = [entry_name(kernel, pack) for kernel in LAYOUTS for pack in pack_sizes(kernel, np.dtype(real))]
    assert all(f".text.{entry}\0".encode() in cubin for entry in entries)
