"""The kernels' source as one unit, and what each kernel declares about itself."""

import functools
import re
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnlm.backend import codes

OPTIONS = ("--std=c++17",)

_FOLDER = Path(__file__).parent
_DECLARATION = re.compile(r"^KERNEL\((\w+),\s*(\w+)(\(.*?\))\)\((.*?)\)\s*\{", re.MULTILINE | re.DOTALL)


class Declaration(NamedTuple):
    shape: str  # the name of a function in shapes.py
    extents: str  # its arguments, in parentheses
    parameters: dict[str, str]  # C types by name


def _enum(kind: type[IntEnum]) -> str:
    members = ", ".join(f"{name} = {code.value}" for name, code in kind.__members__.items())
    return f"namespace {kind.__name__} {{ enum {{ {members} }}; }}"


@functools.cache
def _kernel_text() -> str:
    files = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu"))]
    return "".join(f'#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files)


def source(real: np.dtype[Any]) -> str:
    """Every kernel at this precision. It includes no header, so it needs no CUDA toolkit."""
    enums = [_enum(kind) for kind in IntEnum.__subclasses__() if kind.__module__ == codes.__name__]
    precision = {"float32": "float", "float64": "double"}[real.name]
    return "\n".join([f"typedef {precision} Real;", *enums, _kernel_text()])


@functools.cache
def declarations() -> dict[str, Declaration]:
    return {
        name: Declaration(
            shape, extents, {word: kind for kind, word in map(str.split, parameters.split(","))}
        )
        for name, shape, extents, parameters in _DECLARATION.findall(_kernel_text())
    }
