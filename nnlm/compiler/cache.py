"""Object code on disk, safe for shared, full and read-only file systems."""

import functools
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from nnlm.errors import InputError, RunError
from nnlm.files import atomic_write

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "nnlm")]
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return [Path(__file__).parent / "__pycache__", Path(own, "nnlm")]


def read(name: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(code).digest() == checksum:
                return code
    return None


def write(name: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(InputError, RunError):
            with atomic_write(folder / name) as file:
                file.write(hashlib.sha256(code).digest() + code)
            return
    _warn_once()


@functools.cache
def _warn_once() -> None:
    log.warning("compiled code cannot be cached, which slows each start; set NUMBA_CACHE_DIR to a new folder")
