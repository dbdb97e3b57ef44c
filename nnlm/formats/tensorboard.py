"""Writing scalars into TensorBoard's event files, which are checksummed records of protobuf messages."""

import io
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import final

from nnlm.files import atomic_write
from nnlm.formats.protobuf import read_varint, sized_field, varint

_PREFIX, _SUFFIX = "events.out.tfevents.", ".nnlm"
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4
_STEP_AT = _HEADER_BYTES + 10  # in a record: after the time, and the keys of both
_LARGEST = 3e38  # in float32


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord files have it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 0xFF]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _checksum(length)


def _record(step: int, content: bytes) -> bytes:
    """An `Event`: `wall_time` (field 1), `step` (2), and one more field."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + varint(step) + content
    return _header(len(event)) + event + _checksum(event)


def _scalars(values: Mapping[str, float]) -> bytes:
    """A `summary` (5) with a `value` (1) for each `tag` (1) and its `simple_value` (2)."""
    summary = b""
    for tag, value in values.items():
        number = struct.pack("<f", max(-_LARGEST, min(value, _LARGEST)))
        summary += sized_field(1, sized_field(1, tag.encode()) + b"\x15" + number)
    return sized_field(5, summary)


def _records(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each record with its step, up to one that a killed run left incomplete."""
    start = 0
    while start < len(content):
        size = int.from_bytes(content[start : start + 8], "little")
        stop = start + _HEADER_BYTES + size + _CHECKSUM_BYTES
        if not size or stop > len(content) or not content.startswith(_header(size), start):
            return
        yield read_varint(io.BytesIO(content[start + _STEP_AT : stop])), content[start:stop]
        start = stop


def event_files(folder: Path) -> list[Path]:
    """Those that nnlm wrote, oldest first."""
    return sorted(folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))


@final
class EventFile:
    """It takes the place of the folder's earlier ones, and keeps their points up to `step`.

    It gets a later name and starts with a mark, so that a TensorBoard that is watching forgets the others.
    Those are emptied and not deleted, since its Python reader never gets past a file that is gone.
    """

    def __init__(self, folder: Path, step: int) -> None:
        earlier, stamp = event_files(folder), int(time.time())
        # `file_version` (3), and a `session_log` (7) with the `status` START
        records = [_record(0, sized_field(3, b"brain.Event:2")), _record(0, sized_field(7, b"\x08\x01"))]
        if earlier:
            records += [record for at, record in _records(earlier[-1].read_bytes()) if 0 < at <= step]
            stamp = max(stamp, int(earlier[-1].stem.removeprefix(_PREFIX)) + 1)
        self._path = folder / f"{_PREFIX}{stamp:010}{_SUFFIX}"
        with atomic_write(self._path) as file:
            file.writelines(records)
        for path in earlier:
            if path.stat().st_size:
                with atomic_write(path):
                    pass

    def add(self, step: int, values: Mapping[str, float]) -> None:
        with suppress(OSError), self._path.open("ab") as file:  # a save will report a full disk
            file.write(_record(step, _scalars(values)))
