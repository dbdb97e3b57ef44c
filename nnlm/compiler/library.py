"""The compiled functions of this process: from the cache or the compiler, and linked in.

Arguments reach them as 64-bit words, whose meaning they were compiled for. An array is its address and then
its shape, a float is the bits of a float64, and None takes no room. A named tuple of such values is its
members in order, and its class lies in the function's own module. Each word is followed by what is added to
it at every turn of a loop. An array of uint16 holds bfloat16.
"""

import ctypes
import functools
import hashlib
import importlib.util
import logging
import struct
import threading
from collections.abc import Callable, Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, final

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from nnlm.compiler import cache
from nnlm.compiler.target import host
from nnlm.machine import usable_cores, usable_memory

NONE, INTEGER = "none", "int64"  # kinds of arguments
PART = "part"  # a kind that takes no room: (index, count), as given to the entry point
ENTRY = "entry"  # void entry(words, turn, part, parts)
_ENTRY_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # which releases the interpreter's lock
_INTEGERS = int, np.generic  # as a union, it would be built anew for every argument
_MOST_PROCESSES = 8
_PROCESS_BYTES = 200 << 20


class Function(NamedTuple):
    """A function of `module`, for these kinds of arguments. It can neither allocate, raise nor return."""

    module: str
    name: str
    kinds: tuple[str, ...]


_addresses: dict[Function, int] = {}
_linking = threading.Lock()

Helper = TypeVar("Helper", bound=Callable[..., Any])
HELPERS: list[Callable[..., Any]] = []  # those that the compiler has yet to register


def helper(function: Helper) -> Helper:
    """Mark a function that compiled ones call. It is inlined there, and marking it does not import Numba."""
    HELPERS.append(function)
    return function


def prefetch(array: Any, row: int) -> None:
    """In compiled code, start to bring an array's row into the cache. A row beyond its end does no harm."""


@functools.cache
def _source_digest(module: str) -> str:
    """A hash of all that a module's code may depend on: its own files, the constants and the compiler."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    origin, own = Path(spec.origin), Path(__file__).parent
    files = sorted(origin.parent.glob("*.py")) if spec.submodule_search_locations else [origin]
    if not spec.submodule_search_locations:
        # Other modules, whose helpers or constants it uses.
        borrowed = getattr(importlib.import_module(module), "COMPILED_WITH", ())
        files += [Path(each.__file__) for each in borrowed]
    files += [own.parent / "backend" / "codes.py", *sorted(own.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _file_name(function: Function) -> str:
    facts = function, _source_digest(function.module), host(), llvmlite.__version__
    return f"{function.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}.o"


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object's sections together. The older linker aborts on ARM if they land 4 GB apart."""
    return llvm.create_lljit_compiler(use_jit_link=True)


def _link(function: Function, code: bytes) -> None:
    with _linking:
        if function not in _addresses:
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
            linked = builder.link(_linker(), _file_name(function))
            _addresses[function] = linked[ENTRY]
            linked.detach()  # never unloaded: at exit, a thread may still be running it


def compiler_processes() -> int:
    """A container may have many cores and little memory, half of which is left to the program."""
    return max(1, min(usable_cores(), _MOST_PROCESSES, usable_memory() // 2 // _PROCESS_BYTES))


def _is_linked(function: Function) -> bool:
    """Link the function if the cache has it, and say whether it is now linked."""
    if function not in _addresses and (code := cache.read(_file_name(function))):
        _link(function, code)
    return function in _addresses


def load(functions: Iterable[Function]) -> None:
    """Link the functions. Those that the cache lacks are compiled side by side, so ask for many at once."""
    missing = list(filterfalse(_is_linked, dict.fromkeys(functions)))
    if not missing:
        return
    with cache.turn_to_compile(is_done=lambda: all(map(_is_linked, missing))):
        if missing := list(filterfalse(_is_linked, missing)):
            from nnlm.compiler.workers import compile_all

            processes = compiler_processes()
            cores = "1 core" if processes == 1 else f"{processes} cores"
            cache.log_once(logging.INFO, f"compiling CPU kernels on {cores}, once for this machine")
            for function, code in zip(missing, compile_all(missing, processes), strict=True):
                cache.write(_file_name(function), code)
                _link(function, code)


def address(function: Function) -> int:
    if function not in _addresses:
        load([function])
    return _addresses[function]


@functools.cache
def _array_kind(dtype: np.dtype[Any], dimensions: int) -> str:
    return f"{dtype.name}/{dimensions}"


@final
class Packed:
    """Arguments that many calls share, packed once. It stands for them all in a list of arguments."""

    def __init__(self, *arguments: Any) -> None:
        self._alive, (self.kinds, self.words) = arguments, pack(arguments)


def pack(arguments: Iterable[Any], real: str = "float64") -> tuple[tuple[str, ...], list[int]]:
    """Each argument's kind, and the words. Arrays are contiguous, and have an `address` or are NumPy's."""
    kinds, words = list[str](), list[int]()
    for argument in arguments:
        if argument is None:
            kinds.append(NONE)
        elif isinstance(argument, float):
            kinds.append(real)
            words += struct.unpack("q", struct.pack("d", argument))
        elif isinstance(argument, _INTEGERS):
            kinds.append(INTEGER)
            words.append(int(argument))
        elif isinstance(argument, Packed):
            kinds += argument.kinds
            words += argument.words
        elif isinstance(argument, tuple):
            members, their_words = pack(argument, real)
            kinds.append(" ".join([type(argument).__name__, *members]))
            words += their_words
        else:
            on_host = isinstance(argument, np.ndarray)
            assert not on_host or argument.flags.c_contiguous
            kinds.append(_array_kind(argument.dtype, len(argument.shape)))
            words += argument.ctypes.data if on_host else argument.address, *argument.shape
    return tuple(kinds), words


def bind(
    module: str, name: str, *arguments: Any, parts: int = 0, real: str = "float64"
) -> Callable[..., None]:
    """A call of the compiled function on integers, floats and NumPy arrays, which it keeps alive.

    With `parts`, the call takes a part's index, and the function gets (index, parts) before the arguments.
    """
    kinds, words = pack(arguments, real)
    entry = _ENTRY_TYPE(address(Function(module, name, (PART, *kinds) if parts else kinds)))
    table = (ctypes.c_int64 * (2 * len(words)))()
    table[::2] = [*words]

    def call(part: int = 0, _alive: object = arguments) -> None:
        entry(ctypes.addressof(table), 0, part, parts)

    return call
