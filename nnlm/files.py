"""Writing files so that no failure damages an old one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnlm.errors import InputError, RunError

TEMPORARY_SUFFIX = ".nnlm-tmp"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. What is written there replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, not over it
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is a folder or a device; give the name of a file to write")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        _sync(temporary)
        temporary.replace(target)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # makes the rename durable, but some file systems can't sync a folder
        _sync(target.parent)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block succeeds."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield file


def remove_leftovers(folder: Path) -> None:
    """Delete the temporaries of a process that was killed while writing into `folder`."""
    for leftover in Path(folder).glob(f".*{TEMPORARY_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
