"""The sizes that WAV and MP3 files claim. FFmpeg does not tell, and reads a cut file as a shorter one."""

import os
import re
import struct
from typing import IO, NamedTuple

_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe claims 0 bytes, or about 2 or 4 GB
_MP3_HEADER = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(?P<size>.{4})", re.DOTALL)


class WavData(NamedTuple):
    start: int
    size: int

    @property
    def is_size_known(self) -> bool:
        return 0 < self.size < _UNKNOWN_SIZE

    @property
    def end(self) -> int:
        return self.start + self.size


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


def stated_mp3_size(file: IO[bytes]) -> int:
    """The bytes of audio by the encoder's own header, or 0 if the file has none."""
    file.seek(0)
    start = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:])))
    file.seek(10 + tag_size if start.startswith(b"ID3") else 0)
    header = _MP3_HEADER.match(file.read(64))
    return int.from_bytes(header["size"]) if header else 0
