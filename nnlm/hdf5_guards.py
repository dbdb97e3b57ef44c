"""File objects that keep HDF5 from the failures at which it crashes or hangs.

h5py has no setting for either, and both occur in h5py 3.11 and 3.15 (HDF5 1.14) as in 3.16 (HDF5 2.0):

- Reading a string from a damaged heap can loop for ever, in C, where Ctrl-C does not reach.
- After a failed write, as on a full disk, the process can end in a segmentation fault.

To see whether a later version still needs them, take them out of hdf5.py and run tests/test_files.py.
"""

import io
import os
import signal
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# A "global heap collection", in the words of HDF5's file format specification, is a header and then entries.
_HEAP_SIGNATURE = b"GCOL"
_HEAP_HEADER = struct.Struct("<4s4xQ")  # the signature, and the size of the whole heap
_ENTRY_HEADER = struct.Struct("<H6xQ")  # the entry's number, and its size
_FREE_SPACE = 0  # the number of the entry that stands for it
_ALIGNMENT = 8


class HeapCheckingFile(io.FileIO):
    """A file for reading, which checks each heap of strings as HDF5 asks for it.

    Heaps have no checksum in any of HDF5's layouts, and it never gets past an entry that takes no room.
    """

    damaged = False

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        view = memoryview(buffer).cast("B")
        filled = super().readinto(view) or 0
        if filled >= _HEAP_HEADER.size:
            signature, size = _HEAP_HEADER.unpack_from(view)
            if signature == _HEAP_SIGNATURE and not _is_sound(self._peek(start, size)):
                self.damaged = True
                view[: len(signature)] = bytes(len(signature))  # HDF5 does refuse a heap without one
        return filled

    def _peek(self, start: int, size: int) -> bytes:
        file_size = os.fstat(self.fileno()).st_size  # a damaged `size` may be more than memory holds
        return os.pread(self.fileno(), min(size, file_size), start)


def _is_sound(heap: bytes) -> bool:
    """Whether a walk from entry to entry always moves on, and ends inside the heap."""
    position = _HEAP_HEADER.size
    while position + _ENTRY_HEADER.size <= len(heap):
        number, size = _ENTRY_HEADER.unpack_from(heap, position)
        padding = -size % _ALIGNMENT
        room = size if number == _FREE_SPACE else _ENTRY_HEADER.size + size + padding
        if room < _ENTRY_HEADER.size:
            return False
        position += room
    return position <= len(heap)


class ErrorKeepingFile(io.FileIO):
    """A file for writing, which tells HDF5 that every write succeeded.

    It keeps the first failure in `error` and writes nothing more. Raise that once HDF5 has closed the file.
    """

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

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # Ctrl-C raises no KeyboardInterrupt here
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
