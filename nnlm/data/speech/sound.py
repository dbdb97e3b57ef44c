"""Reading an utterance's samples from a sound file, a block at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.recordings import Utterance
from nnlm.errors import import_extra
from nnlm.formats.problems import BadUtterance

BLOCK_SAMPLES = 1 << 15
MAX_OVERSHOOT = 0.5  # seconds by which a segment may outlast its recording, as in Kaldi


class Sound:
    def __init__(self, file: Any, utterance: Utterance) -> None:
        self._file, self._channel = file, utterance.channel
        self.rate: int = file.samplerate
        if self._channel is not None and not 0 <= self._channel < file.channels:
            raise BadUtterance(f"it has no channel {self._channel}: its {file.channels} count from 0")
        if _is_truncated(file.extra_info):
            raise BadUtterance("truncated: the file is shorter than its header says")
        duration = file.frames / self.rate
        end = duration if utterance.end is None else utterance.end
        if utterance.start > duration or end > duration + MAX_OVERSHOOT:
            raise BadUtterance(f"it runs from {utterance.start:g} to {end:g} s of a {duration:g} s recording")
        self._first = int(utterance.start * self.rate + 0.5)
        self.samples: int = min(int(end * self.rate + 0.5), file.frames) - self._first

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """One channel, or the mean of all."""
        if self._first:
            self._file.seek(self._first)
        for left in range(self.samples, 0, -BLOCK_SAMPLES):
            block = self._file.read(min(left, BLOCK_SAMPLES), "float32", always_2d=True)
            if len(block) < min(left, BLOCK_SAMPLES):
                raise BadUtterance("truncated: the file is shorter than its header says")
            if not np.isfinite(block).all():
                raise BadUtterance("it has samples that are NaN or infinite")
            yield block.mean(axis=1) if self._channel is None else block[:, self._channel].copy()


@contextmanager
def open_sound(raw: IO[bytes], utterance: Utterance) -> Iterator[Sound]:
    soundfile = import_extra("soundfile", "speech")
    if not raw.seekable():
        raise BadUtterance("it is a pipe; give a file, or a wav.scp with the command and --allow-pipes")
    try:
        # The library gets the descriptor, which it reads without calling back into Python.
        os.lseek(raw.fileno(), 0, os.SEEK_SET)
        with soundfile.SoundFile(os.dup(raw.fileno())) as file:
            yield Sound(file, utterance)
    except soundfile.LibsndfileError as error:
        raise BadUtterance(f"damaged, or not WAV or FLAC ({error.error_string.rstrip('.')})") from None


def _is_truncated(header_log: str) -> bool:
    """libsndfile reads a cut WAV file as a shorter one, and says so only in its log."""
    match = re.search(r"^data : (\d+) \(should be (\d+)\)", header_log, re.MULTILINE)
    # A program that writes to a pipe can't know the length, and claims about 2 or 4 GB.
    return match is not None and int(match[2]) < int(match[1]) < 0x7FFF0000
