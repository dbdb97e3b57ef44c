"""Writing files so that no failure damages an old one, and opening HDF5 for reading."""

import io
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO

import h5py

from nnlm.errors import InputError, RunError

TEMPORARY_SUFFIX = ".nnlm-tmp"
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5_CACHE_BYTES = 1 << 20  # for each dataset; HDF5 2 would fill eight times that with frames used once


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


@contextmanager
def write_hdf5(path: Path) -> Iterator[h5py.File]:
    """An HDF5 file that replaces `path` if the block succeeds."""
    with atomic_path(path) as temporary, _ErrorKeepingFile(temporary, "w+") as raw:
        try:
            with _keeping_interrupts(raw), h5py.File(raw, "w", rdcc_nbytes=HDF5_CACHE_BYTES) as file:
                yield file
        finally:
            if raw.error:  # also the cause of whatever HDF5 raised on reading back the lost bytes
                raise raw.error


def remove_leftovers(folder: Path) -> None:
    """Delete the temporaries of a process that was killed while writing into `folder`."""
    for leftover in Path(folder).glob(f".*{TEMPORARY_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def is_hdf5(path: Path) -> bool:
    """Whether the file starts as HDF5 does, even if it is truncated."""
    try:
        if not Path(path).is_file():  # reading from a pipe would use up its first bytes
            return False
        with Path(path).open("rb") as file:
            return file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE
    except OSError:
        return False


def read_hdf5(path: Path, what: str) -> h5py.File:
    """Open read-only and without locks, which cluster file systems lack. `what` is for messages."""
    try:
        return h5py.File(path, "r", locking=False, rdcc_nbytes=HDF5_CACHE_BYTES)
    except OSError as error:
        if is_hdf5(path):
            cause = f"it is truncated or damaged; copy or make it again. HDF5 says: {error}"
        elif error.errno:
            cause = f"{os.strerror(error.errno)}; check the path"
        else:
            cause = f"it is not an HDF5 file; give the path of a {what} (.h5)"
        raise InputError(f"cannot read the {what} {path}: {cause}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _ErrorKeepingFile(io.FileIO):
    """Keeps the first failure to itself: h5py 3.16 segfaults after HDF5 has seen a write fail."""

    error: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # its frames would point into HDF5's freed buffer
        return size

    def readinto(self, buffer: Any) -> int:
        """HDF5 takes the whole buffer as read, so bytes that were never written must be zeros."""
        view = memoryview(buffer).cast("B")
        filled = super().readinto(view) or 0
        view[filled:] = bytes(len(view) - filled)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


@contextmanager
def _keeping_interrupts(raw: _ErrorKeepingFile) -> Iterator[None]:
    """A Ctrl-C that lands in one of `raw`'s methods would reach HDF5 as a failed write, so keep it too."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if frame is None or frame.f_locals.get("self") is not raw:
            raise KeyboardInterrupt
        raw.error = KeyboardInterrupt()

    with ExitStack() as stack:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield
