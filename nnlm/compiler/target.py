"""The processor that code is made for."""

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def machine(self) -> Any:
        # On Intel, LLVM would otherwise use only half of each AVX-512 register.
        x86 = self.triple.startswith("x86")
        features = f"{self.features},-prefer-256-bit" if x86 else self.features
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, features, opt=3, reloc="static" if x86 else "default", jit=True
        )

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Target:
    """This machine's, unless Numba's own variables name an older one."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)


def has_amx() -> bool:
    return sys.platform == "linux" and host().has("amx-bf16")


@functools.cache
def enable_bfloat16() -> bool:
    """Whether this process can multiply in bfloat16: on the AMX unit of recent Xeons, or with AVX-512.

    Linux must be asked for AMX. It then needs more room for each signal, so call this only if it is wanted.
    """
    if not host().has("avx512bf16"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return not has_amx() or not ctypes.CDLL(None).syscall(*request)
