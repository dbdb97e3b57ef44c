"""The sizes that audio files claim. FFmpeg does not tell, and reads a cut file as a shorter one."""

import os
import re
import struct
from typing import IO, NamedTuple

_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe claims 0 bytes, or about 2 or 4 GB
_MP3_HEADER = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})", re.DOTALL)
_MATROSKA_MARK, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_MARK, _OGG_HEADER_BYTES, _OGG_PAGE_BYTES = b"OggS\0", 27, 1 << 16


class WavData(NamedTuple):
    start: int
    size: int

    @property
    def is_size_known(self) -> bool:
        return 0 < self.size < _UNKNOWN_SIZE

    @property
    def end(self) -> int:
        return self.start + self.size


class Mp3Header(NamedTuple):
    frames: int = 0
    size: int = 0  # in bytes


def find_wav_data(file: IO[bytes], offset: int) -> WavData | None:
    """None unless a WAV header starts at the offset."""
    file.seek(offset)
    header = file.read(12)
    if (header[:4], header[8:]) != (b"RIFF", b"WAVE"):
        return None
    while len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        if name == b"data":
            return WavData(file.tell(), size)
        file.seek(size + size % 2, os.SEEK_CUR)
    return None


def stated_mp3(file: IO[bytes]) -> Mp3Header:
    """The audio by the encoder's own header, or zeros if the file has none."""
    file.seek(0)
    start = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:])))
    file.seek(10 + tag_size if start.startswith(b"ID3") else 0)
    header = _MP3_HEADER.match(file.read(64))
    return Mp3Header(*struct.unpack(">II", header[1])) if header else Mp3Header()


def is_cut_short(file: IO[bytes], size: int) -> bool:
    """Whether a Matroska file of that many bytes ends inside its segment, or an Ogg file inside a page."""
    file.seek(0)
    head = file.read(256)
    if head.startswith(_MATROSKA_MARK):
        return _matroska_end(head) > size
    if head.startswith(_OGG_MARK):
        file.seek(max(0, size - _OGG_PAGE_BYTES))
        tail = file.read()
        return (start := tail.rfind(_OGG_MARK)) >= 0 and _is_partial_page(tail[start:])
    return False


def _matroska_end(head: bytes) -> int:
    """0 if the header does not say, as when it was written to a pipe."""
    rest = head.partition(_MATROSKA_SEGMENT)[2]
    if not rest:
        return 0
    width = 9 - rest[0].bit_length()  # a number's leading zeros tell how many bytes it has
    unknown = (1 << 7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    return 0 if stated == unknown else len(head) - len(rest) + width + stated


def _is_partial_page(page: bytes) -> bool:
    """Its header ends with the number of its segments, whose sizes follow."""
    if len(page) < _OGG_HEADER_BYTES:
        return True
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) < body + sum(page[_OGG_HEADER_BYTES:body])
