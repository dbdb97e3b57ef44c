"""Opening a file that may be compressed, so that a small one cannot grow into gigabytes."""

import gzip
import io
import lzma
import math
from pathlib import Path
from typing import IO, Any, final

from nnlm.errors import InputError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}
_ALWAYS_READ, _MOST_GROWTH = 8 << 20, 200


def most_bytes(path: Path) -> float:
    """The most that `open_bytes` gives. A pipe has no size to go by."""
    if not path.is_file():
        return math.inf
    size = path.stat().st_size
    return max(_ALWAYS_READ, _MOST_GROWTH * size) if path.suffix.lower() in _OPENERS else size


def open_bytes(path: Path) -> IO[bytes]:
    """A name that ends in .gz or .xz is decompressed."""
    if opener := _OPENERS.get(path.suffix.lower()):
        return io.BufferedReader(_Bounded(opener(path, "rb"), path))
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
