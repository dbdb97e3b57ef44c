"""NVIDIA's own compiler accepts every kernel. It needs no GPU."""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from nnlm.backend.cuda.source import OPTIONS, source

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


def compiled(nvrtc, text, architecture, *more_options):
    """The status, the log and the machine code."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None) == 0
    options = [
        option.encode() for option in (*OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}", *more_options)
    ]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log, cubin = fetch(nvrtc, program, "ProgramLog"), fetch(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.decode().strip("\0\n"), cubin


def test_a_kernel_cannot_write_to_what_its_operation_only_reads(nvrtc):
    text = source(np.dtype("float64")).replace("store(out[i], a[i] * b[i], add)", "a[i] = b[i]")
    status, log, _ = compiled(nvrtc, text, "sm_90")
    assert status and "dense.cu" in log and "const PackOf<1> = " in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("real", "narrow", "architecture"),
    [("float32", False, "sm_90"), ("float32", True, "sm_90"), ("float64", False, "sm_75")],
)
def test_kernels_compile_without_warnings(nvrtc, real, narrow, architecture):
    """For what they are tuned for, a spilled register is a warning too. The others need no optimizing."""
    option = "--ptxas-options=--warn-on-spills" if real == "float32" else "--Ofast-compile=max"
    text = source(np.dtype(real), narrow)
    status, log, cubin = compiled(nvrtc, text, architecture, option)
    assert (status, log) == (0, "")
    entries = re.findall(r"__launch_bounds__\(.*?\) (\w+)", text)
    assert "fused" in entries and all(f".text.{entry}\0".encode() in cubin for entry in entries)
