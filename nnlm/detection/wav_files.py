"""The WAV file of each event, cut from its recording or from live samples."""

import hashlib
import os
import re
import struct
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.sound import BLOCK_SAMPLES, Sound, open_sound
from nnlm.detection.events import Event
from nnlm.errors import InputError, RunError, option
from nnlm.files import atomic_write, remove_if_empty, scratch_folder
from nnlm.formats.manifests import Utterance
from nnlm.formats.problems import BadUtterance
from nnlm.outputs import is_stream
from nnlm.requests.inference import DetectRequest

_HELD_BYTES = 1 << 22  # of live samples in memory; more wait on disk
_NAME_BYTES = 80  # of a key or a label in a file's name
_PIECE_TIMES = re.compile(r"(?=-\d{8,}-\d{8,}(-.+)?\.wav$)")  # where a piece's key may end


class _WavFormat(NamedTuple):
    rate: int
    channels: int
    bits: int
    is_float: bool = False

    def header(self, samples: int) -> bytes:
        width = self.channels * self.bits // 8
        size, most = samples * width, 0xFFFFFFFF  # which readers take for "until the file ends"
        layout = 3 if self.is_float else 1, self.channels, self.rate, self.rate * width, width, self.bits
        chunks = struct.pack("<4sIHHIIHH4sI", b"fmt ", 16, *layout, b"data", min(size, most))
        return struct.pack("<4sI4s", b"RIFF", min(4 + len(chunks) + size + size % 2, most), b"WAVE") + chunks

    def encode(self, block: NDArray[Any]) -> bytes:
        """Take [samples, channels] within ±1."""
        if self.is_float:
            return block.astype(f"<f{self.bits // 8}").tobytes()
        words = np.ascontiguousarray(block * 2.0**31, "<i4").view(np.uint8).reshape(-1, 4)
        return words[:, 4 - self.bits // 8 :].tobytes()


class _Audio(NamedTuple):
    form: _WavFormat
    samples: int
    blocks: Iterable[bytes]


@final
class LiveSamples:
    """The samples of a live stream that a piece may still need."""

    def __init__(self, rate: int) -> None:
        self._rate, self._first, self._stop = rate, 0, 0  # the file holds those from first to stop
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115

    def add(self, samples: NDArray[np.int16], needed_from: float) -> None:
        """Those before `needed_from` seconds are dropped once they are the greater part."""
        first = min(self._stop, int(needed_from * self._rate))
        if first - self._first > max(BLOCK_SAMPLES, self._stop - first):
            kept = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
            for block in self._blocks(first, self._stop):
                kept.write(block)
            self.close()
            self._file, self._first = kept, first
        self._file.seek(0, os.SEEK_END)
        self._file.write(samples.tobytes())
        self._stop += len(samples)

    def piece(self, event: Event) -> _Audio:
        first, stop = _sample_span(event, self._rate, 0, self._stop)
        return _Audio(_WavFormat(self._rate, 1, 16), stop - first, self._blocks(first, stop))

    def _blocks(self, first: int, stop: int) -> Iterator[bytes]:
        self._file.seek(2 * (first - self._first))
        for at in range(first, stop, BLOCK_SAMPLES):
            yield self._file.read(2 * min(BLOCK_SAMPLES, stop - at))

    def close(self) -> None:
        self._file.close()


def _sample_span(event: Event, rate: int, offset: float, samples: int) -> tuple[int, int]:
    first, stop = (min(samples, int(offset * rate + 0.5) + round(time * rate)) for time in event[:2])
    return first, stop


def _recorded_piece(sound: Sound, utterance: Utterance, event: Event) -> _Audio:
    """It has the recording's own samples, of all channels unless one was chosen."""
    first, stop = _sample_span(event, sound.rate, utterance.start, sound.measure())
    channels = list(range(sound.channels)) if utterance.channel is None else [utterance.channel]
    kind = sound.sample_type
    bits = max(16, 8 * kind.itemsize)
    if kind.kind != "f" and bits > 16:  # FFmpeg decodes 24 bits into 32
        bits = 32 if any((block * 2**23 % 1).any() for block in sound.blocks(first, stop)) else 24
    form = _WavFormat(sound.rate, len(channels), bits, kind.kind == "f")
    return _Audio(form, stop - first, (form.encode(each[:, channels]) for each in sound.blocks(first, stop)))


def _folded(name: str) -> str:
    """Some file systems tell neither letter case nor Unicode forms apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _file_words(names: Sequence[str]) -> dict[str, str]:
    """Make each name fit for a file's. One that must change, or is too like another, gets its own digest."""
    words, alike = {}, Counter(map(_folded, names))
    for name in names:
        word = "".join(each if each.isprintable() else "_" for each in name)
        word = re.sub(r"^[.-]|[^\w.+\-\x80-\U0010ffff]", "_", word)
        word = word.encode()[:_NAME_BYTES].decode(errors="ignore")
        if word != name or alike[_folded(name)] > 1:
            word += "~" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]
        words[name] = word
    return words


def piece_name(key: str, event: Event, label: str | None) -> str:
    """The times are in milliseconds, with leading zeros so that names sort by them."""
    times = (f"{time:09.3f}".replace(".", "") for time in event[:2])
    return "-".join([key, *times, *([label] if label else [])])


@final
class PieceFolder:
    """It only ever adds files."""

    def __init__(self, request: DetectRequest, labels: Sequence[str], stack: ExitStack) -> None:
        self._path, self._allow_pipes = Path(request.write_audio or ""), request.allow_pipes
        if is_stream(self._path) or any(each.is_file() for each in (self._path, *self._path.parents)):
            raise InputError(f"{option('write_audio', self._path)} is not a folder; give the name of one")
        self._labels = _file_words(labels) if len(labels) > 1 else {}
        self._keys: dict[str, str] = {}
        self._scratch, self._opened = stack.enter_context(scratch_folder()), stack.enter_context(ExitStack())
        self._sounds: dict[str, Sound] = {}  # only the latest, by its location
        self._written: list[Path] = []  # of those that could be cut again
        self._is_new = not self._path.exists()

    def expect(self, keys: Sequence[str]) -> None:
        """Refuse to mix a recording's pieces with those of an earlier run."""
        self._keys = _file_words(keys)
        own = set(map(_folded, self._keys.values()))
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            names = sorted(each.name for each in self._path.iterdir())
        except OSError as error:
            raise RunError(f"cannot write into {self._path}: {error.strerror}") from None
        for name in names:
            stems = (name[: times.start()] for times in _PIECE_TIMES.finditer(name))
            if not own.isdisjoint(map(_folded, stems)):
                raise InputError(
                    f"{self._path} already has pieces of this audio, such as {name}; "
                    f"delete them, or give another {option('write_audio')}"
                )

    def cut(self, utterance: Utterance, key: str, event: Event) -> None:
        location = utterance.location
        try:
            if location not in self._sounds:
                self._opened.close()
                opened = open_sound(location, self._allow_pipes, self._scratch, np.float64)
                self._sounds = {location: self._opened.enter_context(opened)}
            self._written.append(
                self.write(key, event, _recorded_piece(self._sounds[location], utterance, event))
            )
        except BadUtterance as error:
            raise InputError(f"{utterance.where}: {error}") from None

    def write(self, key: str, event: Event, audio: _Audio) -> Path:
        path = self._path / f"{piece_name(self._keys[key], event, self._labels.get(event.label))}.wav"
        if os.path.lexists(path):
            raise InputError(f"{path} would be replaced; give another {option('write_audio')}")
        with atomic_write(path) as file:
            file.write(audio.form.header(audio.samples))
            file.writelines(audio.blocks)
            file.write(bytes(file.tell() % 2))  # a chunk's size is even
        return path

    def undo(self) -> None:
        """Remove a failed run's pieces, so that it can be repeated. Live ones are the only copy, and stay."""
        for path in self._written:
            path.unlink(missing_ok=True)
        if self._is_new:
            remove_if_empty(self._path)


@contextmanager
def undone_on_failure(folder: PieceFolder) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # its reader has seen enough, and may use the pieces that it was told of
        raise
    except BaseException:
        folder.undo()
        raise
