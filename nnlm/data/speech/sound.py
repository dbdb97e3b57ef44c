"""Decoding a recording with FFmpeg, a block of samples at a time.

FFmpeg gets an open file and never a name, may open nothing itself, and knows no format that names
other files. So neither a file's name nor its content can send it to a URL or through a playlist.
FFmpeg reads a file that was cut short as a shorter one, so the sizes that headers claim are read here.
"""

import itertools
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnlm.errors import import_extra
from nnlm.files import READ_ERRORS, uncompressed
from nnlm.formats.kaldi_tables import open_location, split_offset
from nnlm.formats.problems import BadUtterance

_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe claims 0 bytes, or about 2 or 4 GB
_MP3_HEADER = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})", re.DOTALL)
_MATROSKA_MARK, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_MARK, _OGG_HEADER_BYTES, _OGG_PAGE_BYTES = b"OggS\0", 27, 1 << 16

Samples: TypeAlias = NDArray[np.float32]  # [samples, channels], within ±1

BLOCK_SAMPLES = 1 << 15
RATES = range(1000, 768_001)
MAX_SILENCE = 3600  # seconds that the gaps in a recording's timestamps may add up to
MAX_OVERLAP = 0.5  # seconds by which timestamps may go back
_SUFFIXES_BY_FORMAT = {
    "wav": ".wav .wave .rf64",
    "w64": ".w64",
    "flac": ".flac",
    "nistsphere": ".sph .nist .wv1 .wv2",
    "mp3": ".mp3 .mp2",
    "ogg": ".ogg .oga .opus .spx",
    "mov": ".m4a .mp4 .3gp",
    "aac": ".aac",
    "matroska": ".webm .mka .mkv",
    "aiff": ".aif .aiff .aifc",
    "au": ".au .snd",
    "caf": ".caf",
    "amr": ".amr",
    "g722": ".g722",  # as Asterisk stores it, without a header
    "asf": ".wma",
    "wv": ".wv",
    "ircam": ".sf",
    "voc": ".voc",
}
AUDIO_SUFFIXES = tuple(" ".join(_SUFFIXES_BY_FORMAT.values()).split())
_OPTIONS = {
    "format_whitelist": ",".join(_SUFFIXES_BY_FORMAT),
    "protocol_whitelist": "none",
    "max_probe_packets": "1",  # or most of a short WAV's time goes to a search for DTS among its samples
}
_FORMATS_WITH_LENGTH = ("wav", "w64", "flac", "nistsphere", "aiff", "au", "caf")  # others' may be a guess
_FORMATS_WITH_TIMES = ("matroska", "mov", "ogg", "asf", "mp3")
_JITTER = 0.1  # seconds by which timestamps may stray from the count of samples, as in FFmpeg's resampler
_OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
_PADDING_SECONDS = 0.2  # by which a lossy file's samples may differ from its header's count
_MP3_PADDING_FRAMES = 4
_TRUNCATED = "truncated: it holds less audio than its header says"


def _wav_data(file: IO[bytes], offset: int) -> range | None:
    """Return the bytes that hold the samples, if a WAV header starts at the offset."""
    file.seek(offset)
    header = file.read(12)
    if (header[:4], header[8:]) != (b"RIFF", b"WAVE"):
        return None
    while len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        if name == b"data":
            return range(file.tell(), file.tell() + size)
        file.seek(size + size % 2, os.SEEK_CUR)
    return None


def _mp3_size(file: IO[bytes]) -> tuple[int, int]:
    """Return the frames and bytes that the encoder's own header states, or zeros if there is none."""
    file.seek(0)
    start = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:])))
    file.seek(10 + tag_size if start.startswith(b"ID3") else 0)
    header = _MP3_HEADER.match(file.read(64))
    return struct.unpack(">II", header[1]) if header else (0, 0)


def _is_cut_short(file: IO[bytes], size: int) -> bool:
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
    """Return where the segment ends, or 0 if the header does not say, as when it went to a pipe."""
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


class _Window:
    """The bytes of one recording, which may lie inside an archive, as the file that FFmpeg reads."""

    def __init__(self, file: IO[bytes], offset: int | None, path: Path) -> None:
        suffix = path.suffix.lower()
        self.is_compressed = uncompressed(path) != path  # and so sought only by reading it from its start
        self.name = "recording" + (suffix if suffix in AUDIO_SUFFIXES else "")  # a hint at the format
        self._file, self._start = file, offset or 0
        self._end = file.seek(0, os.SEEK_END)
        wav = _wav_data(file, self._start)
        self.is_piped_wav = wav is not None and not 0 < len(wav) < _UNKNOWN_SIZE
        if wav and not self.is_piped_wav and wav.stop > self._end:
            raise BadUtterance(_TRUNCATED)
        self.mp3_frames, mp3_bytes = _mp3_size(file)
        if mp3_bytes > self._end or _is_cut_short(file, self._end):
            raise BadUtterance(_TRUNCATED)
        if offset is not None:
            if wav is None:
                raise BadUtterance(f"no WAV starts at byte {offset}")
            self._end = min(self._end, wav.stop)
        if self._start == self._end:
            raise BadUtterance("it is empty")
        self._position = self._start

    def read(self, size: int) -> bytes:
        self._file.seek(self._position)
        content = self._file.read(max(0, min(size, self._end - self._position)))
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self._start, os.SEEK_CUR: self._position, os.SEEK_END: self._end}[whence]
        self._position = max(self._start, min(origin + offset, self._end))
        return self.tell()

    def tell(self) -> int:
        return self._position - self._start


class _Clock:
    """Places a codec's frames by their timestamps. As in a player, time 0 is the earliest stream's start."""

    def __init__(self, container: Any, stream: Any, rate: int) -> None:
        self._rate, self._tick = rate, float(stream.time_base * rate)
        self._is_ogg = container.format.name == "ogg"  # whose pages can't overlap
        self._is_mp4 = container.format.name.startswith("mov")
        self._lead = 0.0  # samples by which the audio starts after another stream
        if stream.start_time is not None and container.start_time is not None:
            self._lead = stream.start_time * self._tick - container.start_time / _av().time_base * rate
        self._first: float | None = None  # the first timestamp, in samples
        self._origin = 0.0  # and the timestamp of time 0
        self._silence = 0

    def place(self, timestamp: int | None, expected: int) -> int:
        """The frame's first sample. `expected` is where the previous frame ended."""
        if timestamp is None:
            return expected
        stated, jitter = timestamp * self._tick, _JITTER * self._rate
        if self._first is None:
            self._first, self._origin = stated, stated - self._lead - expected
        jump = round(stated - self._origin) - expected
        if abs(jump) <= jitter:
            return expected
        if jump < 0 and (self._is_ogg or stated <= self._first + jitter):  # another file was joined on
            self._first, self._origin = stated, stated - expected
            return expected
        if self._is_mp4 and expected and jump > 0:  # MP4 has no gaps, only packets that claim to be long
            raise BadUtterance(
                f"at {expected / self._rate:.2f} s, {jump / self._rate:.2f} s of its audio are missing; "
                "to fill them with silence, convert it with `ffmpeg -af aresample=async=1`"
            )
        self._silence += max(0, jump)
        if jump < -MAX_OVERLAP * self._rate or self._silence > MAX_SILENCE * self._rate:
            fault = (
                f"go back by {-jump / self._rate:.2f} s" if jump < 0 else f"skip over {MAX_SILENCE} s in all"
            )
            raise BadUtterance(
                f"at {expected / self._rate:.2f} s, its timestamps {fault}; "
                "to take its samples end to end, convert it to WAV"
            )
        return expected + jump


class Sound:
    """A recording's default audio stream, with silence where its timestamps leave a gap."""

    def __init__(
        self, window: _Window, spool: IO[bytes], containers: ExitStack, precision: DTypeLike
    ) -> None:
        self._precision = np.dtype(precision)
        self._window, self._spool, self._containers = window, spool, containers
        self._rewind()
        self.rate: int = self._stream.codec_context.sample_rate
        self.channels: int = self._stream.codec_context.layout.nb_channels
        if self.rate <= 0 or self.channels <= 0:
            raise BadUtterance("damaged: it gives no sample rate or no channels")
        if self.rate not in RATES:
            raise BadUtterance(
                f"its header gives a sample rate of {self.rate:,} Hz; audio has {RATES[0]:,} to {RATES[-1]:,}"
            )
        self._is_spooled = False
        self.samples: int | None = None  # known at once only for a file that can be sought to the sample
        self._fewest_samples = 0
        self._read_length()

    @property
    def recorded_rate(self) -> int:
        """The sample rate before encoding. It differs from `rate` for Opus, which decodes at 48 kHz."""
        header = self._stream.codec_context.extradata or b""
        stated = int.from_bytes(header[12:16], "little") if header.startswith(b"OpusHead") else 0
        return next((rate for rate in _OPUS_RATES if 0 < stated <= rate), self.rate)

    @property
    def sample_type(self) -> np.dtype[Any]:
        """The type of the samples as the codec gives them."""
        stored = self._stream.codec_context.format
        is_float = stored.name.startswith(("flt", "dbl"))
        return np.dtype(f"{'f' if is_float else 'i'}{stored.bytes}")

    def _rewind(self) -> None:
        """Open the file anew, since not every format can be sought, even to its start."""
        self._containers.close()
        self._window.seek(0)
        container = _open_container(self._window)
        self._container = self._containers.enter_context(container)
        self._format = container.format.name.split(",")[0]
        streams, default = container.streams.audio, _av().stream.Disposition.default
        self._stream: Any = max(streams, key=lambda each: bool(each.disposition & default), default=None)
        if not self._stream or not self._stream.codec_context:
            raise BadUtterance("it holds no audio that FFmpeg can decode")
        self._stream.codec_context.thread_count = 1  # recordings are shared among threads instead
        self._is_at_start = True

    def _read_length(self) -> None:
        kind, codec = self._format, self._stream.codec_context.name
        stated = round((self._stream.duration or 0) * self._stream.time_base * self.rate)
        if self._window.is_piped_wav:
            self.samples = None if stated else 0
        elif stated and kind in _FORMATS_WITH_LENGTH and codec.startswith(("pcm_", "flac")):
            self._fewest_samples = stated
            self.samples = None if self._window.is_compressed else stated
        elif kind in ("mov", "nistsphere"):
            self._fewest_samples = stated - int(_PADDING_SECONDS * self.rate)
        elif kind == "mp3":
            frame_samples = 1152 if self.rate >= 32_000 else 576
            self._fewest_samples = (self._window.mp3_frames - _MP3_PADDING_FRAMES) * frame_samples
            if stated:  # which leaves out the delay and padding that the header gives, as after a cut
                self._fewest_samples = min(self._fewest_samples, stated - 2 * frame_samples)

    def measure(self) -> int:
        """The number of samples. If the header lacks it, they are decoded once, into a temporary file."""
        if self.samples is None:
            for block in self._decoded(0):
                self._spool.write(block.tobytes())
            self.samples = self._spool.tell() // (self._precision.itemsize * self.channels)
            self._is_spooled = True
        return self.samples

    def blocks(self, first: int = 0, last: int | None = None) -> Iterator[Samples]:
        """The samples from `first` to just before `last`. For a part of the recording, `measure` it first."""
        if self.samples is None:
            yield from self._decoded(0)
            return
        left = (self.samples if last is None else last) - first
        source = self._spooled(first) if self._is_spooled else self._decoded(first)
        while left > 0:
            if (block := next(source, None)) is None:
                raise BadUtterance(_TRUNCATED)
            yield block[:left]
            left -= len(block)

    def _spooled(self, first: int) -> Iterator[Samples]:
        width = self._precision.itemsize * self.channels
        self._spool.seek(width * first)
        while content := self._spool.read(width * BLOCK_SAMPLES):
            yield np.frombuffer(content, self._precision).reshape(-1, self.channels)

    def _decoded(self, first: int) -> Iterator[Samples]:
        """A codec's frames are short, so they are joined."""
        pieces, held = [], 0
        for piece in self._frames(first):
            pieces.append(piece)
            held += len(piece)
            if held >= BLOCK_SAMPLES:
                yield np.concatenate(pieces)
                pieces, held = [], 0
        if held:
            yield np.concatenate(pieces)

    def _frames(self, first: int) -> Iterator[Samples]:
        with _decoding():
            position, frames = self._seek(first)
            clock = None
            if self._format in _FORMATS_WITH_TIMES:
                clock = _Clock(self._container, self._stream, self.rate)
            due = first  # the next sample to give
            for frame in frames:
                if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                    raise BadUtterance("its sample rate or its channels change midway")
                if clock:
                    position = clock.place(frame.pts, position)
                for start in range(due, position, BLOCK_SAMPLES):
                    yield np.zeros((min(BLOCK_SAMPLES, position - start), self.channels), self._precision)
                if position + frame.samples > due:
                    yield _as_floats(frame, self.channels, self._precision)[max(0, due - position) :]
                position += frame.samples
                due = max(due, position)
        if position < self._fewest_samples:
            raise BadUtterance(_TRUNCATED)

    def _seek(self, sample: int) -> tuple[int, Iterator[Any]]:
        """The codec's frames from that sample or an earlier one, and the sample that they start at."""
        if sample:
            self._is_at_start = False
            tick = self._stream.time_base * self.rate  # samples in a unit of the stream's time
            with suppress(_av().FFmpegError, StopIteration):  # FFmpeg can't seek in a short FLAC file
                self._container.seek(int(sample / tick), stream=self._stream)
                frames = self._codec_frames()
                frame = next(frames)
                if frame.pts is not None and (position := round(frame.pts * tick)) <= sample:
                    return position, itertools.chain([frame], frames)
        if not self._is_at_start:
            self._rewind()
        self._is_at_start = False
        return 0, self._codec_frames()

    def _codec_frames(self) -> Iterator[Any]:
        """An MP3 may have tags and padding among its frames, which its decoder takes for damage."""
        harmless = (_av().InvalidDataError,) if self._format == "mp3" else ()
        # FFmpeg may time an Ogg file's first page from 0, even if it joins a broadcast midway.
        is_guessed = self._format == "ogg" and "opus" not in self._stream.codec_context.name
        first_page = None
        for packet in self._container.demux(self._stream):
            first_page = first_page or packet.pos
            if not packet.size and packet.pos is not None:  # some encoders end with one; decoders refuse it
                continue
            with suppress(*harmless):
                for frame in packet.decode():
                    if is_guessed and packet.pos == first_page:
                        frame.pts = None
                    yield frame


def _av() -> Any:
    return import_extra("av", "speech")


def _open_container(window: _Window) -> Any:
    """Tags need not be UTF-8. Before version 19, PyAV must be told so."""
    av = _av()
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(window, "r", container_options=_OPTIONS, **lenient)


def _as_floats(frame: Any, channels: int, precision: np.dtype[Any]) -> Samples:
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(-1, channels)
    with np.errstate(over="ignore"):  # the caller checks the samples
        samples: Samples = stored.astype(precision, order="C")
    if stored.dtype.kind != "f":
        samples /= 1 << (8 * stored.itemsize - 1)
    if stored.dtype.kind == "u":
        samples -= 1
    return samples


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (_av().FFmpegError, *READ_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadUtterance(f"damaged or truncated, or not WAV, FLAC, MP3 or other audio ({cause})") from None


@contextmanager
def open_sound(
    location: str, allow_pipes: bool, scratch: Path, precision: DTypeLike = np.float32
) -> Iterator[Sound]:
    """The location is a file, `archive:offset` or `command |`. Only float64 holds all samples exactly."""
    location, offset = split_offset(location)
    with ExitStack() as stack:
        file = stack.enter_context(open_location(location, allow_pipes, scratch))
        if not file.seekable():
            raise BadUtterance("it is a pipe, which a list can't name; give it as an input by itself")
        spool = stack.enter_context(tempfile.SpooledTemporaryFile(1, dir=str(scratch)))  # made on first use
        with _decoding():
            window = _Window(file, offset, Path(location))
            sound = Sound(window, spool, stack.enter_context(ExitStack()), precision)
        yield sound
