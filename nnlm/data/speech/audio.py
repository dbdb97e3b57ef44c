"""Recordings to corpus. Threads extract into temporary files, which are copied in the input's order."""

import itertools
import os
import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from nnlm.data.speech.builder import Builder, SpeechSummary, build_corpus
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.data.speech.recordings import AUDIO_SUFFIXES, Utterance, audio_files, find_utterances
from nnlm.data.speech.sound import Sound, open_sound
from nnlm.data.speech.targets import Targets
from nnlm.formats.kaldi_tables import is_command, open_location, read_table, split_specifier
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import STDIN

__all__ = ["Frontend", "is_audio", "prepare_audio"]

SPOOL_BYTES = 1 << 19  # the most of a job's features that stays in memory

Outcome: TypeAlias = int | BadUtterance  # an utterance's number of frames, or why it has none
_Result: TypeAlias = tuple[list[Utterance], IO[bytes], list[tuple[int, Outcome]]]  # with offsets in the spool


def is_audio(path: Path) -> bool:
    """A recording, a folder with recordings or a wav.scp, or a list whose first entry is a recording."""
    if path.is_dir():
        return (path / "wav.scp").exists() or any(audio_files(path))
    kind, location = split_specifier(path)
    if kind != "scp" or location == STDIN or not Path(location).is_file():
        return path.suffix.lower() in AUDIO_SUFFIXES
    first = next((entry.value.lower() for entry in read_table(Path(location))), "")
    if is_command(first):
        return "feats" not in first.split("|")[-2]  # Kaldi's feature programs have this in their names
    return first.endswith(AUDIO_SUFFIXES) or Path(location).name == "wav.scp"


def prepare_audio(
    inputs: Sequence[Path],
    output: Path,
    frontend: Frontend = Frontend(),  # noqa: B008 (it is frozen)
    *,
    segments: Path | None = None,
    targets: Targets | None = None,
    skip_bad: bool = False,
    allow_pipes: bool = False,
    threads: int | None = None,
    channel: int | None = None,
) -> SpeechSummary:
    """Write filterbanks as the stream `features`, which carries the frontend with its sample rate."""
    named = [*inputs, segments] if segments else inputs
    with build_corpus(named, output, targets, skip_bad, allow_pipes) as builder:
        utterances = [
            utterance._replace(channel=channel) if utterance.channel is None else utterance
            for utterance in find_utterances(inputs, segments, builder, allow_pipes)
            if builder.admit(utterance.key, utterance.where)
        ]
        builder.end_admission()
        if frontend.sample_rate is None:
            rate = _first_rate(utterances, allow_pipes, output.parent)
            frontend = frontend.model_copy(update={"sample_rate": rate})
        builder.frontend = frontend.model_dump_json()
        extractor = _Extractor(Filterbank(frontend), allow_pipes, output.parent)
        utterances = [utterance for utterance in utterances if extractor.check_header(utterance, builder)]
        builder.problems.stop_if_fatal()
        extractor.write(utterances, builder, threads or _cores())
        return builder.finish()


class _Extractor:
    def __init__(self, filterbank: Filterbank, allow_pipes: bool, scratch: Path) -> None:
        self._filterbank, self._allow_pipes, self._scratch = filterbank, allow_pipes, scratch
        self._stopped = threading.Event()

    def check_header(self, utterance: Utterance, builder: Builder) -> bool:
        """Finds most problems before the long work. A command would have to run for that, so it passes."""
        with builder.problems.noting(utterance.key, utterance.where):
            if not is_command(utterance.location):
                with (
                    open_location(utterance.location, False, self._scratch) as raw,
                    open_sound(raw, utterance) as sound,
                ):
                    builder.check_length(utterance.key, self._count_frames(sound))
            return True
        return False

    def write(self, utterances: Sequence[Utterance], builder: Builder, threads: int) -> None:
        width = self._filterbank.width
        bar = tqdm(total=len(utterances), unit=" utterances", disable=None, leave=False)
        with bar, closing(self._in_order(_jobs(utterances), threads)) as results:
            for job, spool, outcomes in results:
                with spool:
                    for utterance, (offset, outcome) in zip(job, outcomes, strict=True):
                        with builder.problems.noting(utterance.key, utterance.where):
                            if isinstance(outcome, BadUtterance):
                                raise outcome
                            spool.seek(offset)
                            builder.add(utterance.key, outcome, width, _spooled(spool, outcome, width))
                bar.update(len(job))

    def _in_order(self, jobs: Iterator[list[Utterance]], threads: int) -> Generator[_Result, None, None]:
        """Only a few jobs run ahead of the one that is due, which bounds memory."""
        pending: deque[Future[_Result]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            try:
                for job in jobs:
                    pending.append(pool.submit(self._run, job))
                    if len(pending) > 4 * threads:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)

    def _run(self, job: list[Utterance]) -> _Result:
        spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES, dir=str(self._scratch))  # noqa: SIM115
        try:
            with open_location(job[0].location, self._allow_pipes, self._scratch) as raw:
                return job, spool, [(spool.tell(), self._extract(raw, each, spool)) for each in job]
        except BadUtterance as error:
            return job, spool, [(0, error)] * len(job)

    def _extract(self, raw: IO[bytes], utterance: Utterance, spool: IO[bytes]) -> Outcome:
        frames = 0
        try:
            with open_sound(raw, utterance) as sound:
                self._count_frames(sound)
                samples = itertools.takewhile(lambda _: not self._stopped.is_set(), sound.blocks())
                for block in self._filterbank.extract(
                    samples, sound.rate, zlib.crc32(utterance.key.encode())
                ):
                    if not np.isfinite(block).all():
                        raise BadUtterance("its samples are so large that the features overflow")
                    spool.write(block.tobytes())
                    frames += len(block)
        except BadUtterance as error:
            return error
        return frames

    def _count_frames(self, sound: Sound) -> int:
        if frames := self._filterbank.count_frames(sound.samples, sound.rate):
            return frames
        raise BadUtterance(
            f"shorter than a frame: {sound.samples} samples" if sound.samples else "it is empty"
        )


def _jobs(utterances: Sequence[Utterance]) -> Iterator[list[Utterance]]:
    """Neighbouring segments of a command's output share a job, so that it runs once for them."""
    for location, group in itertools.groupby(utterances, lambda utterance: utterance.location):
        neighbours = list(group)
        yield from [neighbours] if is_command(location) else ([utterance] for utterance in neighbours)


def _spooled(spool: IO[bytes], frames: int, width: int) -> Iterator[NDArray[np.float32]]:
    step = max(1, SPOOL_BYTES // (4 * width))
    for left in range(frames, 0, -step):
        yield np.frombuffer(spool.read(4 * width * min(left, step)), np.float32).reshape(-1, width)


def _first_rate(utterances: Sequence[Utterance], allow_pipes: bool, scratch: Path) -> int:
    for utterance in utterances:
        with (
            suppress(BadUtterance),  # it is reported when its turn comes
            open_location(utterance.location, allow_pipes, scratch) as raw,
            open_sound(raw, utterance) as sound,
        ):
            return sound.rate
    return 16_000  # none can be read, so any rate will do to say why


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
