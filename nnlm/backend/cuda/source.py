"""The kernels' source as one unit: the .cu files, with parameters and entry points made from `Ops`."""

import functools
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from nnlm.backend import codes, ops  # noqa: F401 (importing ops declares the operations)
from nnlm.backend.cuda import bfloat16, shapes  # noqa: F401 (and bfloat16 one more)
from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.signature import SIGNATURES, Kind

OPTIONS = ("--std=c++17",)

_FOLDER = Path(__file__).parent
_SIZES = "WARP", "STRIP", "TILE", "GRADIENT_TAPS"


def pack_sizes(kernel: str, real: np.dtype[Any]) -> tuple[int, ...]:
    """Those that the kernel is compiled for."""
    return (1, PACK) if LAYOUTS[kernel].packed is not None and real == np.float32 else (1,)


def entry_name(kernel: str, pack: int) -> str:
    return kernel if pack == 1 else f"{kernel}_packed"


def _enum(kind: type[IntEnum]) -> str:
    members = ", ".join(f"{name} = {code.value}" for name, code in kind.__members__.items())
    return f"namespace {kind.__name__} {{ enum {{ {members} }}; }}"


def _parameters(kernel: str, pack: str) -> str:
    declared = []
    for name, kind, _, written, *_ in SIGNATURES[kernel]:
        packed = kind is Kind.REALS and LAYOUTS[kernel].is_packed(name)
        type_name = f"Array<{pack}>" if packed else kind.value
        declared.append(f"Out<{type_name}> {name}" if written else f"{type_name} {name}")
    return ", ".join(declared)


def _entry_point(kernel: str, pack: int) -> str:
    """Without the 1 in its launch bounds, the compiler spills registers to fit more blocks."""
    pack_type, names = f"PackOf<{pack}>", ", ".join(parameter.name for parameter in SIGNATURES[kernel])
    return (
        f'extern "C" __global__ void __launch_bounds__({shapes.LARGEST_BLOCK}, 1) {entry_name(kernel, pack)}'
        f"({_parameters(kernel, pack_type)}) {{ {kernel}_body<{pack_type}>({names}); }}"
    )


@functools.cache
def source(real: np.dtype[Any]) -> str:
    """Every kernel at this precision. It includes no header, so it needs no CUDA toolkit."""
    files = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu"))]
    lines = [
        f"typedef {'float' if real == np.float32 else 'double'} Real;",
        *(_enum(kind) for kind in IntEnum.__subclasses__() if kind.__module__ == codes.__name__),
        *(f"constexpr int {name} = {getattr(shapes, name)};" for name in _SIZES),
        *(f"#define PARAMETERS_{kernel} {_parameters(kernel, 'Pack')}" for kernel in LAYOUTS),
        *(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files),
        '#line 1 "entry points"',
        *(_entry_point(kernel, pack) for kernel in LAYOUTS for pack in pack_sizes(kernel, real)),
    ]
    return "\n".join(lines) + "\n"
