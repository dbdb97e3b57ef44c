"""The kernels' source as one unit: the .cu files, with parameters and entry points made from `Ops`."""

import functools
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from nnlm.backend import codes, ops  # noqa: F401 (importing ops declares the operations)
from nnlm.backend.cuda import programs, shapes  # noqa: F401 (and importing programs one more)
from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.device import FUSED
from nnlm.backend.signature import SIGNATURES, KernelParameter, Kind

OPTIONS = ("--std=c++17",)

_SCALAR_READERS = {Kind.REAL: "real", Kind.INDEX: "index"}  # methods of fused.cuh's Rows
_FOLDER = Path(__file__).parent
_SIZES = "WARP", "STRIP", "TILE", "GRADIENT_TAPS", "ATTENTION_KEYS", "FUSED_BLOCK", "SLOTS"


def pack_sizes(kernel: str, real: np.dtype[Any]) -> tuple[int, ...]:
    """The sizes of pack that the kernel is compiled for."""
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


def _type(kernel: str, parameter: KernelParameter, pack: str) -> str:
    packed = parameter.kind in (Kind.REALS, Kind.SIGNALS) and LAYOUTS[kernel].is_packed(parameter.name)
    name = f"Array<{pack}>" if packed else parameter.kind.value
    return f"Out<{name}>" if parameter.written else name


def _parameters(kernel: str, pack: str) -> str:
    return ", ".join(f"{_type(kernel, each, pack)} {each.name}" for each in SIGNATURES[kernel])


def member_call(kernel: str, pack: int, slots: Sequence[str]) -> str:
    """Runs a member of a fused call on the `rows` at hand. `slots` has an expression for each argument."""
    pack_type, arguments = f"PackOf<{pack}>", []
    for each, slot in zip(SIGNATURES[kernel], slots, strict=True):
        reader = _SCALAR_READERS.get(each.kind, f"array<{_type(kernel, each, pack_type)}>")
        arguments.append(f"rows.{reader}({slot})")
    # The next member may share the rows out differently.
    return f"{kernel}_body<{pack_type}, true>({', '.join(arguments)}); __syncthreads();"


def fused_entry_point(name: str, blocks: int, shared_bytes: int, body: str, facts: str = "") -> str:
    """It has few enough registers for this many `blocks` to share a multiprocessor."""
    return (
        f'extern "C" __global__ void __launch_bounds__(FUSED_BLOCK, {blocks}) {name}'
        f"(const Plan __grid_constant__ plan) {{ {facts}\n"
        f"run_fused<{shared_bytes}>(plan, [&](Rows rows) {{\n{body}\n}}); }}"
    )


def _any_fused_call(real: np.dtype[Any]) -> str:
    """The kernel that reads from its plan which members to run."""
    cases = []
    for (kernel, pack), code in member_codes(real).items():
        slots = [f"slots[{1 + number}]" for number in range(len(SIGNATURES[kernel]))]
        cases.append(f"case {code}: {member_call(kernel, pack, slots)} at += {1 + len(slots)}; break;")
    head = "for (int at = 0; at < plan.member_slots;) switch (auto slots = plan.slots + at; slots->value) {"
    body = "\n".join([head, *cases, "default: return; }"])
    return fused_entry_point(FUSED, 4, shapes.SHARED_BYTES, body)


def _entry_point(kernel: str, pack: int) -> str:
    """Without the 1 in its launch bounds, the compiler spills registers to fit more blocks."""
    pack_type, names = f"PackOf<{pack}>", ", ".join(parameter.name for parameter in SIGNATURES[kernel])
    threads = LAYOUTS[kernel].most_threads
    return (
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {entry_name(kernel, pack)}'
        f"({_parameters(kernel, pack_type)}) {{ {kernel}_body<{pack_type}, false>({names}); }}"
    )


@functools.cache
def definitions(real: np.dtype[Any]) -> str:
    """The kernels' bodies at this precision. They include no header, so they need no CUDA toolkit."""
    files = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu")), _FOLDER / "fused.cuh"]
    lines = [
        f"typedef {'float' if real == np.float32 else 'double'} Real;",
        *(_enum(kind) for kind in IntEnum.__subclasses__() if kind.__module__ == codes.__name__),
        *(f"constexpr int {name} = {getattr(shapes, name)};" for name in _SIZES),
        *(f"#define PARAMETERS_{kernel} {_parameters(kernel, 'Pack')}" for kernel in LAYOUTS),
        *(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files),
        '#line 1 "entry points"',
    ]
    return "\n".join(lines) + "\n"


@functools.cache
def source(real: np.dtype[Any]) -> str:
    """Every kernel at this precision."""
    entries = (_entry_point(kernel, pack) for kernel in LAYOUTS for pack in pack_sizes(kernel, real))
    return definitions(real) + "\n".join([_any_fused_call(real), *entries]) + "\n"
