"""File objects that keep HDF5 from the failures at which it crashes or hangs."""

import io
import os
import signal
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_HEAP_SIGNATURE = b"GCOL"
_HEAP_HEADER = struct.Struct("<H6xQ")  # an entry's number and size; at the start, the whole heap's size


class HeapCheckingFile(io.FileIO):
    """HDF5 keeps strings in heaps without checksums, and loops for ever on an entry that takes no room."""

    damaged = False

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        filled = super().readinto(view) or 0
        if view[:4] == _HEAP_SIGNATURE and filled >= _HEAP_HEADER.size:
            size = min(_HEAP_HEADER.unpack_from(view)[1], os.fstat(self.fileno()).st_size)
            if not _is_sound(os.pread(self.fileno(), size, start)):
                self.damaged = True
                view[:4] = bytes(4)  # which HDF5 does refuse
        return filled


def _is_sound(heap: bytes) -> bool:
    at = header = _HEAP_HEADER.size
    while at + header <= len(heap):
        number, size = _HEAP_HEADER.unpack_from(heap, at)
        room = header + size + -size % 8 if number else size  # entry 0 is the free space
        if room < header:
            return False
        at += room
    return at <= len(heap)


class ErrorKeepingFile(io.FileIO):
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
def keeping_interrupts(raw: ErrorKeepingFile) -> Iterator[None]:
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
