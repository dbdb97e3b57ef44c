"""Reading files that may be compressed, and writing files so that no failure damages an old one."""

import errno
import gzip
import io
import lzma
import math
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, final

from nnlm.errors import InputError, RunError

# For each suffix, what opens such a file for reading, and what compresses into an open one.
_CODECS: dict[str, tuple[Callable[[Path], Any], Callable[[IO[bytes]], Any]]] = {
    ".gz": (gzip.open, lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),  # no time, so the same bytes
    ".xz": (lzma.open, lambda file: lzma.open(file, "wb")),  # noqa: SIM115
}
_ALWAYS_READ, _MOST_GROWTH = 8 << 20, 200

READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError  # what reading from `open_bytes` may raise
TEMPORARY_SUFFIX = ".nnlm-tmp"

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_PROBE_BYTES = 1 << 20

_scratch: set[Path] = set()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _CODECS


def uncompressed(path: Path) -> Path:
    """The name without the suffix of its compression, if any."""
    return path.with_suffix("") if is_compressed(path) else path


def format_suffix(path: Path) -> str:
    """The suffix that names the format: that of `x.ark.gz` is `.ark`."""
    return uncompressed(path).suffix.lower()


def compressing(file: IO[bytes], name: Path) -> Any:
    """A file that compresses into this one, as the name's suffix says."""
    return _CODECS[name.suffix.lower()][1](file)


def most_bytes(path: Path) -> float:
    """The most that `open_bytes` gives. A pipe has no size to go by."""
    if not path.is_file():
        return math.inf
    size = path.stat().st_size
    return max(_ALWAYS_READ, _MOST_GROWTH * size) if is_compressed(path) else size


def first_bytes(path: Path, size: int) -> bytes:
    """Return a file's start as it is stored. A pipe gives nothing, since reading would use its bytes up."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def open_bytes(path: Path) -> IO[bytes]:
    """A name that ends in .gz or .xz is decompressed."""
    if is_compressed(path):
        return io.BufferedReader(_Bounded(_CODECS[path.suffix.lower()][0](path), path))
    return path.open("rb")


@final
class _Bounded(io.RawIOBase):
    def __init__(self, file: io.BufferedIOBase, path: Path) -> None:
        self._file, self._path, self._most, self._position = file, path, most_bytes(path), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto1(buffer)
        self._position += size
        if self._position > self._most:
            raise InputError(
                f"{self._path} unpacks to over {_MOST_GROWTH} times its size; if it should, unpack it"
            )
        return size

    def close(self) -> None:
        self._file.close()
        super().close()


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Whatever is made at this path is removed after the block, or by `remove_scratch`."""
    _scratch.add(path)
    try:
        yield path
    finally:
        _remove(path)
        _scratch.discard(path)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder in TMPDIR for the block. If that is full, the error says so."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="nnlm-"))
    except OSError as error:
        raise _scratch_error(error) from error
    with scratch(folder):
        try:
            yield folder
        except OSError as error:
            # A failed write does not say whose it was, and the block may write outputs too.
            if error.errno in _NO_ROOM and not _has_room(folder):
                raise _scratch_error(error) from error
            raise


def _has_room(folder: Path) -> bool:
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(_PROBE_BYTES))
        probe.flush()
        return True
    return False


def _scratch_error(error: OSError) -> RunError:
    return RunError(
        f"cannot write temporary files in {tempfile.tempdir or 'any folder'}: {error.strerror or error}; "
        "set TMPDIR to a folder with room"
    )


def remove_scratch() -> None:
    """Remove all scratch files now, for a process that is about to end without unwinding."""
    for path in list(_scratch):
        _remove(path)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. What is written there replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, not over it
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is a folder or a device; give the name of a file to write")
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch(temporary):
            if target.exists():
                temporary.touch(0o600)  # private until it has the old file's permissions
            yield temporary
            _sync(temporary)
            _copy_permissions(target, temporary)
            temporary.replace(target)
    except OSError as error:
        if path.parent in _scratch and path.parent.parent == Path(tempfile.gettempdir()):
            raise _scratch_error(error) from error
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error
    with suppress(OSError):  # makes the rename durable, but some file systems can't sync a folder
        _sync(target.parent)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block succeeds."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield file


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove_leftovers(folder: Path) -> None:
    """Delete the temporaries of a process that was killed while writing into `folder`."""
    for leftover in Path(folder).glob(f".*{TEMPORARY_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old file, or the file system has no permissions
        status = old.stat()
        for owner in (status.st_uid, -1), (-1, status.st_gid):
            with suppress(PermissionError):
                os.chown(new, *owner)
        new.chmod(stat.S_IMODE(status.st_mode))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
