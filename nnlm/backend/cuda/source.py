"""The kernels' source as one unit: the .cu files, with parameters and entry points made from `Ops`."""

import functools
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from nnlm.backend import codes, ops  # noqa: F401 (importing ops declares the operations)
from nnlm.backend.cuda import bfloat16, shapes  # noqa: F401 (and bfloat16 one more)
from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.signature import SIGNATURES, Kind, Parameter

OPTIONS = ("--std=c++17",)

_SCALAR_READERS = {Kind.REAL: "real", Kind.INDEX: "index"}  # methods of fused.cuh's Rows
_FOLDER = Path(__file__).parent
_SIZES = "WARP", "STRIP", "TILE", "GRADIENT_TAPS", "ATTENTION_KEYS", "FUSED_BLOCK", "SHARED_BYTES", "SLOTS"


def pack_sizes(kernel: str, real: np.dtype[Any]) -> tuple[int, ...]:
    """Those that the kernel is compiled for."""
    return (1, PACK) if LAYOUTS[kernel].packed is not None and real == np.float32 else (1,)


def entry_name(kernel: str, pack: int) -> str:
    return kernel if pack == 1 else f"{kernel}_packed"


def _enum(kind: type[IntEnum]) -> str:
    members = ", ".join(f"{name} = {code.value}" for name, code in kind.__members__.items())
    return f"namespace {kind.__name__} {{ enum {{ {members} }}; }}"


@functools.cache
def member_codes(real: np.dtype[Any]) -> dict[tuple[str, int], int]:
    """How the fused kernel knows each kernel that works row by row, at each size of pack."""
    fusable = [kernel for kernel in LAYOUTS if any(each.by_row for each in SIGNATURES[kernel])]
    members = [(kernel, pack) for kernel in fusable for pack in pack_sizes(kernel, real)]
    return {member: code for code, member in enumerate(members)}


def _type(kernel: str, parameter: Parameter, pack: str) -> str:
    packed = parameter.kind is Kind.REALS and LAYOUTS[kernel].is_packed(parameter.name)
    name = f"Array<{pack}>" if packed else parameter.kind.value
    return f"Out<{name}>" if parameter.written else name


def _parameters(kernel: str, pack: str) -> str:
    return ", ".join(f"{_type(kernel, each, pack)} {each.name}" for each in SIGNATURES[kernel])


def _run_member(real: np.dtype[Any]) -> str:
    cases = []
    for (kernel, pack), code in member_codes(real).items():
        pack_type, arguments = f"PackOf<{pack}>", list[str]()
        for each in SIGNATURES[kernel]:
            reader = _SCALAR_READERS.get(each.kind, f"array<{_type(kernel, each, pack_type)}>")
            arguments.append(f"rows.{reader}(slots[{1 + len(arguments)}])")
        body = f"{kernel}_body<{pack_type}, true>({', '.join(arguments)})"
        cases.append(f"case {code}: {body}; return {1 + len(arguments)};")
    head = "__device__ inline int run_member(const Slot* slots, Rows rows) { switch (int(slots[0].value)) {"
    return "\n".join([head, *cases, "default: return SLOTS; } }"])


def _entry_point(kernel: str, pack: int) -> str:
    """Without the 1 in its launch bounds, the compiler spills registers to fit more blocks."""
    pack_type, names = f"PackOf<{pack}>", ", ".join(parameter.name for parameter in SIGNATURES[kernel])
    threads = LAYOUTS[kernel].most_threads
    return (
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {entry_name(kernel, pack)}'
        f"({_parameters(kernel, pack_type)}) {{ {kernel}_body<{pack_type}, false>({names}); }}"
    )


@functools.cache
def source(real: np.dtype[Any]) -> str:
    """Every kernel at this precision. It includes no header, so it needs no CUDA toolkit."""
    files = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu")), _FOLDER / "fused.cuh"]
    lines = [
        f"typedef {'float' if real == np.float32 else 'double'} Real;",
        *(_enum(kind) for kind in IntEnum.__subclasses__() if kind.__module__ == codes.__name__),
        *(f"constexpr int {name} = {getattr(shapes, name)};" for name in _SIZES),
        *(f"#define PARAMETERS_{kernel} {_parameters(kernel, 'Pack')}" for kernel in LAYOUTS),
        *(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files),
        '#line 1 "entry points"',
        _run_member(real),
        *(_entry_point(kernel, pack) for kernel in LAYOUTS for pack in pack_sizes(kernel, real)),
    ]
    return "\n".join(lines) + "\n"
