"""Writing HDF5 so that damage shows, and opening only what can be trusted.

HDF5 can checksum its own structures and chunked arrays, but not strings of variable length or single
numbers. Those get a CRC-32 in an attribute, which is checked whenever the file is opened.
"""

import io
import math
import os
import signal
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, final

import h5py

from nnlm.errors import InputError
from nnlm.files import atomic_path, first_bytes
from nnlm.outputs import is_stream, note_input

CHECKSUM = "nnlm_crc32"  # this attribute has a dataset's checksum, and NAME.nnlm_crc32 its attribute NAME's
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CACHE_BYTES = 1 << 20  # for each dataset; HDF5 2 would fill eight times that with frames used once
_LAYOUT = "v110", "v110"  # the oldest in which all of HDF5's own structures carry checksums
_NUMBERS = h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.ENUM
_ENTRIES_AT_ONCE = 1 << 16
_ALWAYS_READ, _MOST_GROWTH = 32 << 20, 1100  # gzip packs up to 1,032 bytes into one
# h5py reports damage with whichever exception is nearest to HDF5's error code.
_DAMAGE = OSError, LookupError, RuntimeError, TypeError, ValueError, AttributeError, OverflowError

# A "global heap collection", in the words of HDF5's file format specification, is a header and then entries.
_HEAP_SIGNATURE = b"GCOL"
_HEAP_HEADER = struct.Struct("<4s4xQ")  # the signature, and the size of the whole heap
_ENTRY_HEADER = struct.Struct("<H6xQ")  # the entry's number, and its size
_FREE_SPACE = 0  # the number of the entry that stands for it
_ALIGNMENT = 8


@contextmanager
def write_hdf5(path: Path) -> Iterator[h5py.File]:
    """An HDF5 file that replaces `path` if the block succeeds. Give its arrays `fletcher32`."""
    with atomic_path(path) as temporary, ErrorKeepingFile(temporary, "w+") as raw:
        try:
            with (
                keeping_interrupts(raw),
                h5py.File(raw, "w", libver=_LAYOUT, rdcc_nbytes=_CACHE_BYTES) as file,
            ):
                yield file
                if not raw.error:
                    _add_checksums(file, path)
        finally:
            if raw.error:  # also the cause of whatever HDF5 raised on reading back the lost bytes
                raise raw.error


def stated_format(path: Path) -> str | None:
    """The attribute `format` of an existing HDF5 file; empty if it has none, as a corpus does."""
    with suppress(OSError, ValueError, TypeError):
        if is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:
                return str(file.attrs.get("format", ""))
    return None


def is_hdf5(path: Path) -> bool:
    """Whether the file starts as HDF5 does, even if it is truncated."""
    return first_bytes(Path(path), len(_SIGNATURE)) == _SIGNATURE


@final
class _FileThroughPython(h5py.File):  # type: ignore[misc]
    """Slower than HDF5's own reading, but it takes no lock and shares nothing with other open files."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            super().__init__(stack.enter_context(io.FileIO(path)), "r", rdcc_nbytes=_CACHE_BYTES)
            self._raw = stack.pop_all()

    def close(self) -> None:
        with self._raw:
            super().close()


def _is_being_written(path: Path) -> bool:
    """Whether h5py has the file open for writing, in this process."""
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(OSError, ValueError):
            if handle.get_intent() != h5py.h5f.ACC_RDONLY and Path(path).samefile(os.fsdecode(handle.name)):
                return True
    return False


def _open(path: Path) -> h5py.File:
    """HDF5 refuses `locking=False` if h5py has the file open, and HDF5_USE_FILE_LOCKING overrules it."""
    try:
        return h5py.File(path, "r", locking=False, rdcc_nbytes=_CACHE_BYTES)
    except OSError:
        if not is_hdf5(path) or _is_being_written(path):
            raise
    return _FileThroughPython(path)


def read_hdf5(path: Path, what: str) -> h5py.File:
    """Open read-only and without locks, which cluster file systems lack. `what` is for messages."""
    note_input(path)
    try:
        file = _open(path)
    except OSError as error:
        if _is_being_written(path) or "already open for write" in str(error):
            cause = "a program has it open for writing, or ended without closing it; close it first"
        elif is_stream(path):
            cause = "HDF5 is read out of order, so it can't come from a pipe; give a file"
        elif is_hdf5(path):
            cause = f"it is truncated or damaged; copy or make it again. HDF5 says: {error}"
        elif error.errno:
            cause = f"{os.strerror(error.errno)}; check the path"
        else:
            cause = f"it is not an HDF5 file; give the path of a {what} (.h5)"
        raise InputError(f"cannot read the {what} {path}: {cause}") from None
    try:
        with reading(f"the {what} {path}"):
            _check_strings_and_numbers(path)
    except BaseException:
        file.close()
        raise
    return file


def _add_checksums(file: h5py.File, path: Path) -> None:
    for item in list(_items(file, path)):
        item.attrs.update({key: _checksum(item, key) for key in _checksum_keys(item)})


def _check_strings_and_numbers(path: Path) -> None:
    """Read every string once through the guard, so that later reads can do without it and not hang."""
    with HeapCheckingFile(path) as raw, h5py.File(raw, "r") as file:
        room = max(_ALWAYS_READ, _MOST_GROWTH * Path(path).stat().st_size)
        for item in _items(file, path):
            if (room := room - _bytes_when_read(item)) < 0:
                raise InputError(
                    f"{path}: with '{item.name}', of shape {item.shape}, it claims over {_MOST_GROWTH:,} "
                    "times its size, so its data was probably never written; write it again"
                )
            for key in _checksum_keys(item):
                found = None
                with suppress(OSError):  # it may only lack a compression filter, and never be needed
                    found = _checksum(item, key)
                if raw.damaged:
                    raise ValueError(f"the strings of '{item.name}' cannot be read")
                if key in item.attrs and item.attrs[key] != found:
                    raise ValueError(f"'{item.name}' fails its '{key}'; after an edit, delete that attribute")


def _bytes_when_read(item: Any) -> int:
    """HDF5 makes up whatever was not written, and unpacks a whole chunk for one entry."""
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        return 0
    entries = math.prod(max(1, length) for length in item.shape)  # rows cost something even without columns
    size = item.id.get_type().get_size()
    fill = item.id.get_create_plist().fill_value_defined() if _is_text(item.id) else None
    if fill == h5py.h5d.FILL_VALUE_USER_DEFINED:
        size += len(item.fillvalue)
    return int(size * max(entries, math.prod(item.chunks or ())))


@contextmanager
def reading(what: str, failure: type[InputError] = InputError) -> Iterator[None]:
    """Turns h5py's errors in the block into a message that `what` is damaged."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:200]
        raise failure(f"{what} is damaged ({cause}); copy or make it again") from error


def _items(file: h5py.File, path: Path) -> Iterator[Any]:
    """Yield all groups and datasets. Data in other files is refused: without those, HDF5 may give zeros."""
    links: list[tuple[bytes, int]] = [(b"/", h5py.h5l.TYPE_HARD)]
    file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
    for name, kind in links:
        item = file[name] if kind == h5py.h5l.TYPE_HARD else None
        spread = isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)
        if spread or kind == h5py.h5l.TYPE_EXTERNAL:
            shown = name.decode(errors="replace")
            raise InputError(
                f"{path}: '{shown}' is an external link or lies in another file; copy its data in"
            )
        if item is not None:
            yield item


def _checksum_keys(item: Any) -> list[str]:
    """The names of the checksum attributes that a group or dataset should have."""
    texts = [name for name in item.attrs if isinstance(name, str) and _is_text(item.attrs.get_id(name))]
    keys = [f"{name}.{CHECKSUM}" for name in texts]
    if isinstance(item, h5py.Dataset) and item.shape is not None:
        is_one_number = not item.shape and item.id.get_type().get_class() in _NUMBERS
        if is_one_number or (item.ndim <= 1 and _is_text(item.id)):
            keys.append(CHECKSUM)
    return keys


def _is_text(handle: Any) -> bool:
    kind = handle.get_type()
    return kind.get_class() == h5py.h5t.STRING and bool(kind.is_variable_str())


def _checksum(item: Any, key: str) -> int:
    """The value that the attribute `key` should have."""
    if key != CHECKSUM:
        text = str(item.attrs[key.removesuffix(f".{CHECKSUM}")])
        return zlib.crc32(text.encode(errors="surrogateescape"))
    if not item.shape:
        return zlib.crc32(item[()])
    total = 0
    for start in range(0, len(item), _ENTRIES_AT_ONCE):
        strings = item[start : start + _ENTRIES_AT_ONCE]
        total = zlib.crc32(b"\0".join(strings) + b"\0", total)
    return total


# The rest keeps HDF5 from two failures, which occur in h5py 3.11 and 3.15 (HDF5 1.14) as in 3.16 (HDF5 2.0),
# and for which it has no setting:
# - Reading a string from a damaged heap can loop for ever, in C, where Ctrl-C does not reach.
# - After a failed write, as on a full disk, the process can end in a segmentation fault.
# To see whether a later version needs these guards, take them out and run tests/system/test_files.py.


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
