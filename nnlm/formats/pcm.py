"""Raw PCM: one channel of signed 16-bit samples, low byte first, without a header."""

import logging
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader, UnsupportedOperation
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, option
from nnlm.formats.text import STDIN, as_one_word, display_name, open_reading

log = logging.getLogger(__name__)

STDIN_KEY = "stdin"

_BLOCK_BYTES = 1 << 16
_POLL_SECONDS = 0.1  # after which a silent pipe's reader looks whether it should stop
_HEADERS = {
    b"RIFF": "WAV",
    b"RIFX": "WAV",
    b"RF64": "WAV",
    b"riff": "W64",
    b"fLaC": "FLAC",
    b"OggS": "Ogg",
    b"NIST": "NIST",
    b"FORM": "AIFF",
    b".snd": "Sun AU",
    b"caff": "CAF",
    b"#!AM": "AMR",
    b"wvpk": "WavPack",
    b"0&\xb2u": "WMA",
    b"ftyp": "MP4",  # after a size
    b"ID3\2": "tagged MP3",
    b"ID3\3": "tagged MP3",
    b"ID3\4": "tagged MP3",
    b"\x1aE\xdf\xa3": "WebM",
}
_HEAD_BYTES = 8


@final
class PcmDecoder:
    """A block may end in the middle of a sample."""

    def __init__(self) -> None:
        self.left_over = b""

    def decode(self, block: bytes) -> NDArray[np.int16]:
        content = self.left_over + block
        count = len(content) // 2
        self.left_over = content[2 * count :]
        return np.frombuffer(content, "<i2", count)


def pcm_key(path: Path) -> str:
    """Name a stream as a recording would be: by its file's stem, as one word of UTF-8."""
    return STDIN_KEY if str(path) == STDIN else as_one_word(path.stem.encode(errors="replace").decode())


def read_pcm(path: Path, should_stop: Callable[[], object] = bool) -> Iterator[NDArray[np.int16]]:
    """Yield the samples as they arrive. The stream ends early once `should_stop` gives a true value."""
    name, decoder, head = display_name(path), PcmDecoder(), b""
    for block in _arrivals(path, should_stop):
        head += block[: _HEAD_BYTES - len(head)]
        if kind := _HEADERS.get(head[:4]) or _HEADERS.get(head[4:]):
            raise InputError(
                f"{name} starts with a {kind} header, but {option('sample_rate')} is for raw samples; "
                "leave it out, or have the recorder write raw ones, as with `arecord -t raw`"
            )
        yield decoder.decode(block)
    if not head and not should_stop():
        raise InputError(f"{name} is empty; check what was to write it")
    if decoder.left_over:
        log.warning("%s ended in the middle of a sample, whose one byte is left out", name)


def _arrivals(path: Path, should_stop: Callable[[], object]) -> Iterator[bytes]:
    with open_reading(path, "check the path") as file:
        while not should_stop():
            if _is_ready(file):
                if not (block := file.read1(_BLOCK_BYTES)):
                    return
                yield block


def _is_ready(file: BufferedReader) -> bool:
    """Wait a little for samples, or for their end."""
    with suppress(UnsupportedOperation):  # a stream in memory has no descriptor
        return bool(select.select([file], [], [], _POLL_SECONDS)[0])
    return True
