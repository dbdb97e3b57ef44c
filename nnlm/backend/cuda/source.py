"""The kernels' source: the .cu files, with parameters and entry points made from `Ops`.

Calls with a bfloat16 array have a module of their own, the narrow one. So other steps neither compile its
kernels nor ask how an array is stored.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnlm.backend import codes, ops  # noqa: F401 (importing ops declares the operations)
from nnlm.backend.cuda import shapes
from nnlm.backend.cuda.launch_table import LAYOUTS, PACK
from nnlm.backend.device import FUSED
from nnlm.backend.signature import SIGNATURES, KernelParameter, Kind

OPTIONS = ("--std=c++17",)

_SCALAR_READERS = {Kind.REAL: "real", Kind.INDEX: "index"}  # methods of fused.cuh's Rows
_FOLDER = Path(__file__).parent
_SIZES = "WARP", "STRIP", "TILE", "GRADIENT_TAPS", "ATTENTION_KEYS", "FUSED_BLOCK", "SLOTS"


class Variant(NamedTuple):
    """One of the forms in which a kernel is compiled."""

    pack: int
    storage: Literal["WIDE", "NARROW", "MIXED"] = "WIDE"  # `Storage` of common.cuh


def _takes_signals(kernel: str) -> bool:
    return any(each.kind is Kind.SIGNALS for each in SIGNATURES[kernel])


@functools.cache
def variants(kernel: str, real: np.dtype[Any], narrow: bool) -> tuple[Variant, ...]:
    """The kernel's forms in a module, the fastest first. The last suits every call."""
    layout = LAYOUTS[kernel]
    packed = layout.packed is not None and real == np.float32
    if not (narrow and _takes_signals(kernel)):
        return (Variant(PACK), Variant(1)) if packed else (Variant(1),)
    if not packed:
        return (Variant(1, "MIXED"),)
    return Variant(2 * layout.mixed_pack, "NARROW"), Variant(layout.mixed_pack, "MIXED"), Variant(1, "MIXED")


def entry_name(kernel: str, variant: Variant) -> str:
    storage = "" if variant.storage == "WIDE" else f"_{variant.storage.lower()}"
    return kernel + storage + ("_packed" if variant.pack > 1 else "")


def _enum(kind: type[IntEnum]) -> str:
    members = ", ".join(f"{name} = {code.value}" for name, code in kind.__members__.items())
    return f"namespace {kind.__name__} {{ enum {{ {members} }}; }}"


@functools.cache
def member_codes(real: np.dtype[Any], narrow: bool) -> dict[tuple[str, Variant], int]:
    """How a module's fused kernel knows each form of each kernel that works row by row."""
    fusable = [kernel for kernel in LAYOUTS if any(each.by_row for each in SIGNATURES[kernel])]
    members = [(kernel, each) for kernel in fusable for each in reversed(variants(kernel, real, narrow))]
    return {member: code for code, member in enumerate(members)}


def _type(kernel: str, parameter: KernelParameter, pack: str, storage: str) -> str:
    name, packed = parameter.kind.value, LAYOUTS[kernel].is_packed(parameter.name)
    if parameter.kind is Kind.SIGNALS:
        name = f"Signals<{pack if packed else 'Real'}, {storage}>"
    elif parameter.kind is Kind.REALS and packed:
        name = f"Array<{pack}>"
    return f"Out<{name}>" if parameter.written else name


def _parameters(kernel: str, pack: str, storage: str) -> str:
    return ", ".join(f"{_type(kernel, each, pack, storage)} {each.name}" for each in SIGNATURES[kernel])


def member_call(kernel: str, variant: Variant, slots: Sequence[str]) -> str:
    """Runs a member of a fused call on the `rows` at hand. `slots` has an expression for each argument."""
    pack, arguments = f"PackOf<{variant.pack}>", []
    for each, slot in zip(SIGNATURES[kernel], slots, strict=True):
        array = "signals" if each.kind is Kind.SIGNALS else "array"
        reader = _SCALAR_READERS.get(each.kind, f"{array}<{_type(kernel, each, pack, variant.storage)}>")
        arguments.append(f"rows.{reader}({slot})")
    # The next member may share the rows out differently.
    return f"{kernel}_body<{pack}, {variant.storage}, true>({', '.join(arguments)}); __syncthreads();"


def fused_entry_point(name: str, blocks: int, shared_bytes: int, body: str, facts: str = "") -> str:
    """It has few enough registers for this many `blocks` to share a multiprocessor."""
    return (
        f'extern "C" __global__ void __launch_bounds__(FUSED_BLOCK, {blocks}) {name}'
        f"(const Plan __grid_constant__ plan) {{ {facts}\n"
        f"run_fused<{shared_bytes}>(plan, [&](Rows rows) {{\n{body}\n}}); }}"
    )


def _any_fused_call(real: np.dtype[Any], narrow: bool) -> str:
    """The kernel that reads from its plan which members to run."""
    cases = []
    for (kernel, variant), code in member_codes(real, narrow).items():
        slots = [f"slots[{1 + number}]" for number in range(len(SIGNATURES[kernel]))]
        cases.append(f"case {code}: {member_call(kernel, variant, slots)} at += {1 + len(slots)}; break;")
    head = "for (int at = 0; at < plan.member_slots;) switch (auto slots = plan.slots + at; slots->value) {"
    body = "\n".join([head, *cases, "default: return; }"])
    return fused_entry_point(FUSED, 4, shapes.SHARED_BYTES, body)


def _entry_point(kernel: str, variant: Variant) -> str:
    """Without the 1 in its launch bounds, the compiler spills registers to fit more blocks."""
    pack, names = f"PackOf<{variant.pack}>", ", ".join(parameter.name for parameter in SIGNATURES[kernel])
    threads, storage = LAYOUTS[kernel].most_threads, variant.storage
    return (
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {entry_name(kernel, variant)}'
        f"({_parameters(kernel, pack, storage)}) {{ {kernel}_body<{pack}, {storage}, false>({names}); }}"
    )


@functools.cache
def definitions(real: np.dtype[Any]) -> str:
    """The kernels' bodies at this precision. They include no header, so they need no CUDA toolkit."""
    files = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu")), _FOLDER / "fused.cuh"]
    lines = [
        f"typedef {'float' if real == np.float32 else 'double'} Real;",
        *(_enum(kind) for kind in IntEnum.__subclasses__() if kind.__module__ == codes.__name__),
        *(f"[[maybe_unused]] constexpr int {name} = {getattr(shapes, name)};" for name in _SIZES),
        *(f"#define PARAMETERS_{kernel} {_parameters(kernel, 'Pack', 'STORAGE')}" for kernel in LAYOUTS),
        *(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files),
        '#line 1 "entry points"',
    ]
    return "\n".join(lines) + "\n"


@functools.cache
def source(real: np.dtype[Any], narrow: bool = False) -> str:
    """A module: every kernel at this precision or, if `narrow`, those that take bfloat16 signals."""
    kernels = filter(_takes_signals, LAYOUTS) if narrow else LAYOUTS
    entries = (_entry_point(kernel, each) for kernel in kernels for each in variants(kernel, real, narrow))
    return definitions(real) + "\n".join([_any_fused_call(real, narrow), *entries]) + "\n"
