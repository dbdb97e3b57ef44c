"""Whether this process can multiply in bfloat16: on the AMX unit of recent Xeons, or with AVX-512."""

import ctypes
import functools
import sys

from nnlm.compiler.target import host

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def has_amx() -> bool:
    return sys.platform == "linux" and host().has("amx-bf16")


@functools.cache
def enable() -> bool:
    """Linux must be asked for AMX. It then needs more room for each signal, so ask only if it is wanted."""
    if not host().has("avx512bf16"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return not has_amx() or not ctypes.CDLL(None).syscall(*request)
