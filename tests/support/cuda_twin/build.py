"""Compiles CUDA source for the host, once for each version of it."""

import ctypes
import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

HEADERS = [Path(__file__).with_name(name) for name in ("fibers.h", "races.h")]
CACHE = Path(__file__).with_name(".build_cache")
# A fortified _longjmp refuses to change stacks.
COMPILE = [
    "g++",
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
# These make it call races.h.
COMPILE += [
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "--param=tsan-distinguish-volatile=1",
]


def build(source):
    exports = [f"EXPORT_KERNEL({name})" for name in re.findall(r"__launch_bounds__\(.*?\) (\w+)", source)]
    text = "\n".join([*(header.read_text() for header in HEADERS), source, *exports])
    library = CACHE / f"{hashlib.sha256(repr((COMPILE, text)).encode()).hexdigest()[:20]}.so"
    CACHE.mkdir(exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes wait for this build
        if not library.exists():
            code, partial = library.with_suffix(".o"), library.with_suffix(".partial")
            subprocess.run([*COMPILE, "-c", "-x", "c++", "-", "-o", code], input=text, text=True, check=True)
            subprocess.run(
                ["g++", "-shared", code, "-o", partial], check=True
            )  # without the sanitizer's library
            code.unlink()
            partial.rename(library)
    return ctypes.CDLL(str(library))
