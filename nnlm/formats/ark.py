"""Kaldi's archives: reading matrices and integer vectors, also behind scp entries, and writing them.

Kaldi's own readers run commands in file names and trust a file's sizes, and its writer holds a matrix whole.
"""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnlm.errors import InputError
from nnlm.files import READ_ERRORS, is_compressed
from nnlm.formats.kaldi_tables import TableEntry, open_location
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.outputs import KALDI_SPECIFIER, is_stream, open_output

Reader: TypeAlias = Callable[[IO[bytes]], NDArray[Any]]

READ_BYTES = 1 << 22
MAX_KEY_BYTES = 1 << 10
_LONGEST_EMPTY = 1 << 16  # the other side of a matrix without rows or columns, which no bytes back up
ROW_OVERSHOOT = 3  # Kaldi lets a range end this many rows late, for times that were rounded
_LOCATION = re.compile(r"(.*?)(?::(\d{1,18}))?(?:\[([\d:, ]{0,80})\])?", re.ASCII)
_PLAIN_TYPES = {b"FM": "<f4", b"DM": "<f8", b"FV": "<f4", b"DV": "<f8"}
_WRITE_OPTIONS = {"ark", "scp", "t", "b", "f", "nf", "p"}  # the last three need no action


class _BadObject(BadUtterance):
    """The object was read to its end, so the archive can be read on."""


def read_archive(
    file: IO[bytes], name: str, read: Reader, problems: Problems
) -> Iterator[tuple[str, str, NDArray[Any] | None]]:
    """Yield each key, where it is, and its object. A bad object is added to `problems`, and is None."""
    key = None
    try:
        while (next_key := read_key(file)) is not None:
            key, ending = next_key
            try:
                yield key, name, np.empty(0, np.int32) if ending in b"\r\n" else read(file)
            except _BadObject as error:
                problems.add(key, name, error)
                yield key, name, None
    except (BadUtterance, *READ_ERRORS) as error:
        if key is None:
            raise InputError(f"{name} is not a Kaldi archive ({error}); check the path") from None
        problems.add(key, name, f"{error}; the rest of the archive can't be read")
        yield key, name, None


def read_entry(entry: TableEntry, read: Reader, allow_pipes: bool, scratch: Path) -> NDArray[Any]:
    """Read the object at `file`, `file:offset` or `command |`, cut to any `[rows,columns]` after that."""
    match = _LOCATION.fullmatch(entry.value)
    assert match  # all but the path is optional
    location, offset, ranges = match.groups()
    with open_location(location, allow_pipes, scratch) as file:
        try:
            if offset:
                file.seek(int(offset))
            array = read(file)
        except READ_ERRORS as error:
            raise BadUtterance(f"cannot read {location}: {error}") from None
    return array if ranges is None else _cut(array, ranges)


def read_matrix(file: IO[bytes]) -> NDArray[Any]:
    """Read a matrix of [frames, width]. A vector is one frame."""
    line = _text_line(file)
    if line is not None:
        return _text_matrix(line, file)
    return _binary_matrix(file, read_exactly(file, 3).rstrip())


def _binary_matrix(file: IO[bytes], kind: bytes) -> NDArray[Any]:
    if kind in (b"CM2", b"CM3"):
        read_exactly(file, 1)
    if kind in (b"CM", b"CM2", b"CM3"):
        return _compressed_matrix(file, kind)
    if kind not in _PLAIN_TYPES:
        raise BadUtterance("not a matrix of floats")
    rows = _size(file) if kind.endswith(b"M") else 1
    return _array(file, _PLAIN_TYPES[kind], rows, _size(file))


def read_integers(file: IO[bytes]) -> NDArray[np.int32]:
    """Read a vector of integers, or of floats that are whole numbers, as Kaldi's compute-vad writes."""
    line = _text_line(file)
    if line is not None:
        return _numbers(line.strip().removeprefix(b"[").removesuffix(b"]").split(), np.int32)
    start = read_exactly(file, 3)
    if start in (b"FV ", b"DV "):
        floats: NDArray[np.floating] = _binary_matrix(file, start.rstrip())[0]
        if not ((np.abs(floats) < 2**31) & (floats == np.round(floats))).all():
            raise _BadObject("it should hold only integers")
        return floats.astype(np.int32)
    if not start.startswith(b"\4"):
        raise BadUtterance("damaged, or not a vector of integers")
    (size,) = struct.unpack("<i", start[1:] + read_exactly(file, 2))
    items = _array(file, [("bytes", "u1"), ("value", "<i4")], size)
    if (items["bytes"] != 4).any():
        raise BadUtterance("not a vector of integers")
    return items["value"].astype(np.int32)


def list_wav_archive(path: Path, name: str) -> Iterator[TableEntry]:
    """List the scp entries for an archive of recordings, as wav-copy writes one."""
    with open_location(str(path), False, path.parent) as file:
        try:
            while (key := read_key(file)) is not None:
                start = file.tell()
                mark, size = struct.unpack("<4sI", read_exactly(file, 8))
                if mark != b"RIFF":
                    raise BadUtterance(f"no WAV follows the key {key[0]!r}")
                yield TableEntry(key[0], f"{path}:{start}", name)
                file.seek(start + 8 + size)
        except (BadUtterance, *READ_ERRORS) as error:
            raise InputError(f"{name} is damaged ({error}); copy it again, or give its scp") from None


def read_key(file: IO[bytes]) -> tuple[str, bytes] | None:
    """Return the next key, and the byte that ends it."""
    key = bytearray()
    while (byte := file.read(1)) and not (key and byte.isspace()):
        if not byte.isspace():
            key += byte
        if key and (byte < b" " or len(key) > MAX_KEY_BYTES):
            raise BadUtterance("binary data stands where the next key should")
        if key == b"\xef\xbb\xbf":  # a byte order mark
            key.clear()
    try:
        return (key.decode(), byte) if key else None
    except UnicodeDecodeError:
        raise BadUtterance(f"the next key, {bytes(key)!r:.60}, is not UTF-8") from None


def _text_line(file: IO[bytes]) -> bytes | None:
    """Return the first line of an object in text form, or None after the mark of a binary one."""
    first = read_exactly(file, 1)
    if first != b"\0":
        line = first if first == b"\n" else first + file.readline()
        if b"\r" in line.rstrip():  # all rows would pass for one
            raise BadUtterance("its lines end in CR alone; convert them, as with tr '\\r' '\\n'")
        return line
    if read_exactly(file, 1) != b"B":
        raise BadUtterance("damaged: no Kaldi object starts here")
    return None


def _text_matrix(line: bytes, file: IO[bytes]) -> NDArray[Any]:
    if not line.lstrip().startswith(b"["):
        raise BadUtterance(f"not a matrix: it starts with {line[:20]!r}, not with [")
    lines = [line.lstrip()[1:]]
    while not lines[-1].rstrip().endswith(b"]"):
        lines.append(file.readline())
        if not lines[-1]:
            raise BadUtterance("truncated: the matrix has no closing ]")
    lines[-1] = lines[-1].rstrip()[:-1]
    rows = [_numbers(words, np.float64) for line in lines if (words := line.split())]
    if len({len(row) for row in rows}) > 1:
        raise _BadObject("the matrix's rows differ in length")
    return np.array(rows, ndmin=2)


def _numbers(words: list[bytes], dtype: DTypeLike) -> NDArray[Any]:
    try:
        return np.array(words, dtype)
    except (ValueError, OverflowError) as error:
        kind = "integers" if dtype is np.int32 else "numbers"
        raise _BadObject(f"it should hold only {kind} ({error!s:.100})") from None


def _compressed_matrix(file: IO[bytes], kind: bytes) -> NDArray[Any]:
    lowest, span, rows, columns = struct.unpack("<ffii", read_exactly(file, 16))
    with np.errstate(all="ignore"):  # a damaged header gives infinities, which are reported later
        if kind != b"CM":
            codes = _array(file, "<u2" if kind == b"CM2" else "u1", rows, columns)
            return np.asarray(lowest + codes * np.float32(span / np.iinfo(codes.dtype).max))
        # A column's bytes are linear between its percentiles 0, 25, 75 and 100.
        percentiles = lowest + _array(file, "<u2", columns, 4) * (span / 65535)
        codes = _array(file, "u1", columns, rows)
        matrix = np.empty((rows, columns), np.float32)
        for column in range(columns):
            matrix[:, column] = np.interp(codes[column], [0, 64, 192, 255], percentiles[column])
        return matrix


def _cut(array: NDArray[Any], ranges: str) -> NDArray[Any]:
    """Kaldi's ranges include both ends."""
    parts = ranges.replace(" ", "").split(",")
    misfit = BadUtterance(f"the range [{ranges}] does not fit the shape {list(array.shape)}")
    if len(parts) > array.ndim:
        raise misfit
    slices = []
    for part, size, overshoot in zip(parts, array.shape, (ROW_OVERSHOOT, 0), strict=False):
        match = re.fullmatch(r"(\d+):(\d+)", f"0:{size - 1}" if part in ("", ":") else part)
        if not match or not int(match[1]) <= int(match[2]) < size + overshoot:
            raise misfit
        slices.append(slice(int(match[1]), int(match[2]) + 1))
    return array[tuple(slices)]


def _size(file: IO[bytes]) -> int:
    width, size = struct.unpack("<bi", read_exactly(file, 5))
    if width != 4:
        raise BadUtterance("damaged, or another type of object")
    return int(size)


def _array(file: IO[bytes], dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    if min(shape) < 0 or (0 in shape and max(shape) > _LONGEST_EMPTY):
        raise BadUtterance(f"damaged: its size is given as {list(shape)}")
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    return np.frombuffer(read_exactly(file, size), dtype).reshape(shape)


def read_exactly(file: IO[bytes], size: int) -> bytes:
    """Read in pieces, so that a damaged size can't claim more memory than the file holds."""
    pieces = []
    while size:
        pieces.append(file.read(min(size, READ_BYTES)))
        if not pieces[-1]:
            raise BadUtterance("truncated: the file ends too early")
        size -= len(pieces[-1])
    return b"".join(pieces)


# Writing


class Destination(NamedTuple):
    path: Path
    is_table: bool = False  # whether it was named by a specifier
    text: bool = False
    script: Path | None = None  # the scp that indexes the archive


def parse_destination(given: Path) -> Destination:
    """Accept a file's name, or what Kaldi's own programs take, such as `ark,scp:x.ark,x.scp`."""
    if not (match := KALDI_SPECIFIER.fullmatch(str(given))):
        return Destination(given)
    options = match[1].split(",")
    kinds = [option for option in options if option in ("ark", "scp")]
    names = [name.strip() for name in match[2].split(",", len(kinds) - 1)]
    if not _WRITE_OPTIONS.issuperset(options) or kinds not in (["ark"], ["ark", "scp"]):
        raise InputError(f"cannot write to {given}; give ark:FILE, ark,t:FILE or ark,scp:FILE,SCP")
    if len(names) != len(kinds) or not all(names):
        raise InputError(f"{given} lacks a file name; give ark:FILE, ark,t:FILE or ark,scp:FILE,SCP")
    path, script = Path(names[0]), Path(names[1]) if names[1:] else None
    if script and (is_stream(path) or is_compressed(path) or path.resolve() == script.resolve()):
        raise InputError(f"{given}: an scp points into its archive, so that must be a plain file of its own")
    return Destination(path, True, "t" in options, script)


@final
class ArchiveWriter(NamedTuple):
    destination: Destination
    file: IO[bytes]
    script: IO[bytes] | None

    def write_key(self, key: str) -> None:
        """Start an entry, and list it in the scp. Its object must be written to `file` next."""
        self.file.write(key.encode() + b" ")
        if self.script:
            self.script.write(b"%s %s:%d\n" % (key.encode(), bytes(self.destination.path), self.file.tell()))

    def write_matrix(self, key: str, shape: tuple[int, int], blocks: Iterable[NDArray[Any]]) -> None:
        """Write a matrix of floats. `blocks` are its rows, some at a time."""
        file, (rows, columns) = self.file, shape
        self.write_key(key)
        if self.destination.text:
            file.write(b" [")
            for block in blocks:
                file.writelines(f"\n  {' '.join(row)}".encode() for row in block.astype("f4").astype(str))
            file.write(b" ]\n")
        else:
            file.write(b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns if rows else 0))
            file.writelines(block.astype("<f4").tobytes() for block in blocks)
        file.flush()  # a decoder at the other end of a pipe can start


@contextmanager
def open_archive(destination: Destination, allow_pipes: bool = False) -> Iterator[ArchiveWriter]:
    """The archive is finished before its scp, so that no scp points into nothing."""
    scp = open_output(destination.script, allow_pipes) if destination.script else nullcontext()
    with scp as script, open_output(destination.path, allow_pipes) as file:
        yield ArchiveWriter(destination, file, script)
