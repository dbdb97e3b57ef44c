"""Utterances to features. Threads extract into temporary files, which are handed over in order."""

import itertools
import os
import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.encoder import with_closing_pause
from nnlm.data.speech.frontend import INT16_SCALE, Featurizer
from nnlm.data.speech.sound import Samples, Sound, open_sound
from nnlm.errors import option
from nnlm.formats.kaldi_tables import is_command
from nnlm.formats.manifests import Utterance
from nnlm.formats.problems import BadUtterance
from nnlm.machine import usable_cores
from nnlm.requests.preparing import PrepareAudioRequest

SPOOL_BYTES = 1 << 19  # the most of a job's features that stays in memory
MAX_OVERSHOOT = 0.5  # seconds by which a segment may outlast its recording, as in Kaldi
CANCELLED = 0.05  # of the channels' power; the mean of N unrelated channels keeps 1/N of it
LOUDEST = 100  # floats may overshoot 1, but beyond this they are on the scale of integers
LOUDEST_KEPT = 2  # a codec's overshoot may be clipped, but no more

_T = TypeVar("_T")


class Extent(NamedTuple):
    """How long an utterance is."""

    frames: int
    seconds: float
    recording_seconds: float


class Spooled(NamedTuple):
    """An array that waits in a temporary file, between two offsets."""

    file: IO[bytes]
    start: int
    stop: int
    row: np.dtype[Any]

    def blocks(self) -> Iterator[NDArray[Any]]:
        self.file.seek(self.start)
        step = max(1, SPOOL_BYTES // self.row.itemsize) * self.row.itemsize
        for left in range(self.stop - self.start, 0, -step):
            yield np.frombuffer(self.file.read(min(left, step)), self.row)

    def rows(self, first: int, stop: int | None) -> "Spooled":
        size = self.row.itemsize
        end = self.stop if stop is None else self.start + stop * size
        return self._replace(start=self.start + first * size, stop=end)

    def copied_to(self, file: IO[bytes]) -> "Spooled":
        start = file.seek(0, os.SEEK_END)
        for block in self.blocks():
            file.write(block.tobytes())
        return Spooled(file, start, file.tell(), self.row)


class Extracted(NamedTuple):
    features: Spooled
    audio: Spooled  # empty unless it is kept
    extent: Extent
    rate: int  # the recording's own


_Spools: TypeAlias = tuple[IO[bytes], IO[bytes]]  # a job's features and its audio
Attempt: TypeAlias = tuple[Utterance, Extracted | BadUtterance]


class _Mixer:
    """Takes one channel or the mean of all, and sees whether the mean loses the signal."""

    def __init__(self, channel: int | None) -> None:
        self._channel = channel
        self._power_before = self._power_after = 0.0
        self.samples = 0

    def mix(self, block: Samples) -> NDArray[np.float32]:
        if not np.isfinite(peak := np.abs(block).max(initial=0)):
            raise BadUtterance("it has samples that are NaN or infinite")
        if peak > LOUDEST:
            raise BadUtterance(f"a sample is {peak:g}; floats are within ±1, so divide 16-bit ones by 32768")
        self.samples += len(block)
        channels = block.shape[1]
        if self._channel is not None or channels == 1:
            return block[:, self._channel or 0].copy()
        mean: NDArray[np.float32] = block.mean(axis=1)
        self._power_before += np.square(block, dtype=float).sum() / channels**2  # if they were unrelated
        self._power_after += np.square(mean, dtype=float).sum()
        return mean

    def check_channels(self) -> None:
        is_audible = self._power_before > self.samples / INT16_SCALE**2
        if is_audible and self._power_after < CANCELLED * self._power_before:
            raise BadUtterance(
                f"its channels cancel out when averaged; choose one, as with {option('channel', 0)}"
            )


class Extractor:
    """A job is a list of utterances of one recording."""

    def __init__(
        self, featurizer: Featurizer, request: PrepareAudioRequest, scratch: Path, are_clips: bool
    ) -> None:
        """`are_clips` says that an utterance has one label, so that its frames need not match any times."""
        self.featurizer, self._request, self._scratch = featurizer, request, scratch
        self._adds_pauses = are_clips and bool(featurizer.frontend.encoder)
        self._new_spool = partial(tempfile.SpooledTemporaryFile, SPOOL_BYTES, dir=str(scratch))
        self._stopped = threading.Event()

    def measure(self, job: list[Utterance]) -> Sequence[Extent | BadUtterance] | None:
        """From the recording's header. None if only decoding, or running a command, would tell."""
        if is_command(job[0].location):
            return None

        def extent(sound: Sound, utterance: Utterance) -> Extent:
            _check_channel(sound, utterance)
            first, last = _span(sound, utterance)
            return self._extent(sound, last - first)

        try:
            with open_sound(job[0].location, False, self._scratch) as sound:
                return None if sound.samples is None else [_attempt(extent, sound, each) for each in job]
        except BadUtterance as error:
            return [error] * len(job)

    def extract(self, jobs: Iterable[list[Utterance]], keys: Iterable[str]) -> Generator[Attempt, None, None]:
        """Yield the utterances in the order of `keys`. One that is ready before its turn waits on disk."""
        early: dict[str, Attempt] = {}
        with closing(self._outcomes(jobs)) as outcomes, self._new_spool() as waiting:
            for key in keys:
                while key not in early:
                    utterance, outcome = next(outcomes)
                    if utterance.key != key and isinstance(outcome, Extracted):
                        features, audio = (each.copied_to(waiting) for each in outcome[:2])
                        outcome = outcome._replace(features=features, audio=audio)
                    early[utterance.key] = utterance, outcome
                yield early.pop(key)

    def _outcomes(self, jobs: Iterable[list[Utterance]]) -> Generator[Attempt, None, None]:
        """Only a few jobs run ahead of the one that is due, which bounds memory."""
        threads = self._request.threads or usable_cores()
        pending: deque[Future[tuple[_Spools, list[Attempt]]]] = deque()

        def take_due() -> Iterator[Attempt]:
            (features, audio), outcomes = pending.popleft().result()
            with features, audio:
                yield from outcomes

        with ThreadPoolExecutor(threads) as pool:
            try:
                for job in jobs:
                    pending.append(pool.submit(copy_context().run, self._run, job))
                    if len(pending) > 4 * threads:
                        yield from take_due()
                while pending:
                    yield from take_due()
            finally:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)

    def _run(self, job: list[Utterance]) -> tuple[_Spools, list[Attempt]]:
        spools = self._new_spool(), self._new_spool()
        try:
            with open_sound(job[0].location, self._request.allow_pipes, self._scratch) as sound:
                if len(job) > 1:
                    sound.measure()
                return spools, [(each, _attempt(self._extract, sound, each, spools)) for each in job]
        except BadUtterance as error:
            return spools, [(each, error) for each in job]

    def _extract(self, sound: Sound, utterance: Utterance, spools: _Spools) -> Extracted:
        _check_channel(sound, utterance)
        is_uncut = utterance.is_whole and utterance.duration is None
        blocks = sound.blocks() if is_uncut else sound.blocks(*_span(sound, utterance))
        mixer = _Mixer(utterance.channel)
        samples = map(mixer.mix, itertools.takewhile(lambda _: not self._stopped.is_set(), blocks))
        features, audio = spools
        features_start, audio_start, frames = features.tell(), audio.tell(), 0
        seed = zlib.crc32(utterance.key.encode())
        resampled = self.featurizer.resampled(samples, sound.rate)
        if self._adds_pauses:
            resampled = with_closing_pause(resampled, self.featurizer.rate, seed)
        if self._request.keep_audio:
            resampled = map(partial(_keep, audio), resampled)
        for block in self.featurizer.extract(resampled, self.featurizer.rate, seed):
            if not np.isfinite(block).all():
                raise BadUtterance(f"its features overflow; lower {option('dither')}")
            features.write(block.tobytes())
            frames += len(block)
        mixer.check_channels()
        return Extracted(
            Spooled(features, features_start, features.tell(), np.dtype((np.float32, self.featurizer.width))),
            Spooled(audio, audio_start, audio.tell(), np.dtype(np.int16)),
            self._extent(sound, mixer.samples)._replace(frames=frames),
            sound.recorded_rate,
        )

    def _extent(self, sound: Sound, samples: int) -> Extent:
        """A recording whose length is unknown has been read whole."""
        if frames := self.featurizer.count_frames(samples, sound.rate):
            return Extent(frames, samples / sound.rate, (sound.samples or samples) / sound.rate)
        raise BadUtterance(f"shorter than a frame: {samples} samples" if samples else "it is empty")


def _keep(spool: IO[bytes], block: NDArray[np.float32]) -> NDArray[np.float32]:
    """Writes the block in 16 bits, and passes it on."""
    if (peak := np.abs(block).max(initial=0)) > LOUDEST_KEPT:
        raise BadUtterance(
            f"a sample is {peak:g}, which {option('keep_audio')} would clip; scale it to within ±1"
        )
    scaled = np.rint(block.clip(-1, 1) * INT16_SCALE).clip(max=INT16_SCALE - 1)
    spool.write(scaled.astype(np.int16).tobytes())
    return block


def _attempt(work: Callable[..., _T], *arguments: object) -> _T | BadUtterance:
    try:
        return work(*arguments)
    except BadUtterance as error:
        return BadUtterance(*error.args)  # a traceback would keep the samples and the decoder in memory


def _check_channel(sound: Sound, utterance: Utterance) -> None:
    if utterance.channel is not None and not 0 <= utterance.channel < sound.channels:
        raise BadUtterance(f"it has no channel {utterance.channel}: its {sound.channels} count from 0")


def _span(sound: Sound, utterance: Utterance) -> tuple[int, int]:
    """The utterance's first sample, and the one after its last."""
    samples = sound.measure()
    duration = samples / sound.rate
    end = duration if utterance.end is None else utterance.end
    if utterance.duration and utterance.duration + MAX_OVERSHOOT < duration:
        end = utterance.duration
    if utterance.start > duration or end > duration + MAX_OVERSHOOT:
        raise BadUtterance(f"it runs from {utterance.start:g} to {end:g} s of a {duration:g} s recording")
    return int(utterance.start * sound.rate + 0.5), min(int(end * sound.rate + 0.5), samples)
