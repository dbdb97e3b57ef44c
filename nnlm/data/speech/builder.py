"""What both importers do with an utterance: check it, match it with its target and write it."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES, TARGETS
from nnlm.data.corpus.writer import CorpusWriter, StreamWriter
from nnlm.data.speech.sources import SpeechSource
from nnlm.data.speech.targets import Targets, TargetTable
from nnlm.formats.kaldi_tables import TableEntry
from nnlm.formats.labels import Segment
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.report import Report


@dataclass(frozen=True)
class SpeechCorpusReport(Report):
    output: Path
    sequences: int
    frames: int
    width: int
    targets: str | None  # a few words on them
    skipped: int
    parts: Sequence[Segment] = field(default=(), repr=False)  # of the recordings, where known

    def plain(self) -> dict[str, Any]:
        return {key: value for key, value in super().plain().items() if key != "parts"}

    def summary(self) -> str:
        utterances = "1 utterance" if self.sequences == 1 else f"{self.sequences:,} utterances"
        parts = [f"{self.output}: {utterances}, {self.frames:,} frames of {self.width} features"]
        if self.targets:
            parts.append(self.targets)
        if self.skipped:
            parts.append(f"{self.skipped:,} left out")
        return "; ".join(parts)


class Builder:
    """Each utterance is first admitted by its key, and later added."""

    def __init__(
        self, writer: CorpusWriter, problems: Problems, spool: IO[bytes], allow_pipes: bool, scratch: Path
    ) -> None:
        self.writer, self.problems = writer, problems
        self._spool, self._allow_pipes, self._scratch = spool, allow_pipes, scratch
        self._table: TargetTable | None = None
        self.frontend: str | None = None
        self._features: StreamWriter | None = None
        self._frame_labels: StreamWriter | None = None
        self._audio: StreamWriter | None = None
        self.seen: set[str] = set()
        self._kept: list[str] = []
        self._frames = self._width = 0

    def read_targets(self, targets: Targets, own: Sequence[TableEntry]) -> None:
        """Before any is admitted. `own` are the inputs' labels or transcripts, which files would replace."""
        if targets.is_given or any(entry.value for entry in own):
            self._table = TargetTable(targets, self._spool, self.problems)
            self._table.read(own, self._allow_pipes, self._scratch)
        else:
            targets.refuse_transcript_options()

    def admit(self, key: str, where: str) -> bool:
        with self.problems.noting(key, where):
            if key in self.seen:
                raise BadUtterance("the key is repeated")
            self.seen.add(key)
            return self._table is None or self._table.has(key)
        return False

    def mention(self, key: str) -> None:
        """For an utterance that is already among the problems, so that its target is not reported too."""
        self.seen.add(key)

    def end_admission(self) -> None:
        if self._table:
            self._table.note_unmatched(self.seen)

    def check_length(self, key: str, frames: int) -> None:
        if self._table:
            self._table.check_length(key, frames)

    def add(self, key: str, frames: int, width: int, blocks: Iterable[NDArray[Any]]) -> None:
        if not frames * width:
            raise BadUtterance("it is empty")
        if self._width not in (0, width):
            raise BadUtterance(f"{width} features a frame, but {self._kept[0]!r} has {self._width}")
        self.check_length(key, frames)
        if self._features is None:
            self._features = self.writer.add_stream(FEATURES, np.float32, width, frontend=self.frontend)
        self._kept.append(key)
        self._width, self._frames = width, self._frames + frames
        self._features.append_buffered(() if self.problems.fatal else blocks)

    def add_frame_labels(self, ids: NDArray[np.int32], vocabulary: Sequence[str]) -> None:
        """Of the utterance that was last added, where no file of targets was read."""
        if self._frame_labels is None:
            self._frame_labels = self.writer.add_stream(TARGETS, np.int32, vocabulary=vocabulary)
        self._frame_labels.append_buffered([ids])

    def add_audio(self, blocks: Iterable[NDArray[np.int16]]) -> None:
        """Of the utterance that was last added."""
        self._audio = self._audio or self.writer.add_waveforms()
        self._audio.append_buffered(() if self.problems.fatal else blocks)

    def finish(self, own_targets: str | None = None) -> SpeechCorpusReport:
        self.end_admission()
        self.problems.finish(len(self._kept))
        self.writer.append_keys(self._kept)
        targets = self._table.write(self.writer, self._kept) if self._table else own_targets
        return SpeechCorpusReport(
            self.writer.path, len(self._kept), self._frames, self._width, targets, self.problems.count
        )


@contextmanager
def build_corpus(
    sources: Sequence[SpeechSource], output: Path, skip_bad: bool, allow_pipes: bool
) -> Iterator[Builder]:
    problems = Problems(skip_bad, ", ".join(source.name for source in sources))
    # The spool goes beside the output, because /tmp is often small or held in memory.
    with CorpusWriter(output) as writer, tempfile.TemporaryFile(dir=output.parent) as spool:
        yield Builder(writer, problems, spool, allow_pipes, output.parent)
