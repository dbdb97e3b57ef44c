"""Compiles CUDA source for the host, once for each version of it."""

import ctypes
import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

HEADER = Path(__file__).with_name("fibers.h")
CACHE = Path(__file__).with_name(".build_cache")
# A fortified _longjmp refuses to change stacks.
COMMAND = [
    "g++",
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]


def build(source):
    exports = [f"EXPORT_KERNEL({name})" for name in re.findall(r"__launch_bounds__\(.*?\) (\w+)", source)]
    text = "\n".join([HEADER.read_text(), source, *exports])
    library = CACHE / f"{hashlib.sha256(repr((COMMAND, text)).encode()).hexdigest()[:20]}.so"
    CACHE.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes wait for this build
        if not library.exists():
            partial = library.with_suffix(".partial")
            subprocess.run([*COMMAND, "-x", "c++", "-", "-o", partial], input=text, text=True, check=True)
            partial.rename(library)
    return ctypes.CDLL(str(library))
