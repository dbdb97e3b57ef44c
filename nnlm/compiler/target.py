"""The processor that code is made for."""

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm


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
