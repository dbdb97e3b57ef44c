"""Numba's disk cache, made safe for shared, full and read-only file systems."""

import functools
import hashlib
import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba.core.registry import cpu_target

log = logging.getLogger(__name__)


@functools.cache
def _warn_once() -> None:
    log.warning("compiled code cannot be cached, which slows each start; set NUMBA_CACHE_DIR to a new folder")


def compiled(
    jit: Callable[..., Any], function: Any, signature: Any, identity: str = "", **options: Any
) -> Any:
    """`jit` is numba.njit or numba.cfunc. `identity` stands for what else the code depends on.

    Numba numbers one name's variants in an index, where jobs that compile different ones at once can
    overwrite each other's. So each signature, processor and Numba gets a name of its own.
    """
    facts = signature, identity, numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    own = FunctionType(function.__code__, function.__globals__)
    own.__name__ = f"{function.__name__}_{hashlib.sha256(str(facts).encode()).hexdigest()[:16]}"
    own.__qualname__ = own.__name__
    try:
        return jit(signature, cache=True, **options)(own)
    except Exception:  # a damaged pickle can raise anything; a fault in the function is raised again
        result = jit(signature, **options)(own)
        _warn_once()
        return result
