"""What both importers do with an utterance: check it, match it with its target and write it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.corpus.writer import CorpusWriter, StreamWriter
from nnlm.data.speech.sources import Preference, SpeechSource, check_one_stdin, open_sources
from nnlm.data.speech.targets import SpeechRequest, TargetTable
from nnlm.errors import InputError, option
from nnlm.formats.kaldi_tables import TableEntry
from nnlm.formats.problems import BadUtterance, Problems
from nnlm.outputs import check_hdf5_output
from nnlm.report import Report
from nnlm.requests.base import as_paths

_TARGET_FILES = "labels", "transcripts", "alignments", "regions"  # a request may give one kind


@dataclass(frozen=True)
class SpeechCorpusReport(Report):
    output: Path
    sequences: int
    frames: int
    width: int
    targets: str | None  # a few words on them
    skipped: int

    def summary(self) -> str:
        utterances = "1 utterance" if self.sequences == 1 else f"{self.sequences:,} utterances"
        parts = [f"{self.output}: {utterances}, {self.frames:,} frames of {self.width} features"]
        if self.targets:
            parts.append(self.targets)
        if self.skipped:
            parts.append(f"{self.skipped:,} left out")
        return "; ".join(parts)


def open_inputs(request: SpeechRequest, prefer: Preference) -> AbstractContextManager[list[SpeechSource]]:
    inputs, output = as_paths(request.inputs), Path(request.output)
    others = [path for name in (*_TARGET_FILES, "segments") for path in as_paths(getattr(request, name, ()))]
    check_one_stdin([*inputs, *others])
    check_hdf5_output(output)
    return open_sources(inputs, prefer, request.allow_pipes, output.parent)


class Importer:
    """It first admits each utterance by its key, and later adds its features to the corpus.

    A model that opens speech gives the stream of its `trained` transcripts, and may want no targets at all.
    """

    def __init__(
        self,
        request: SpeechRequest,
        sources: Sequence[SpeechSource],
        with_targets: bool = True,
        trained: StreamSpec | None = None,
    ) -> None:
        self._request, self._sources, self._trained = request, sources, trained
        self._writer = CorpusWriter(Path(request.output))
        self._scratch = self._writer.path.parent
        self._problems = Problems(request.skip_bad, ", ".join(source.name for source in sources))
        kinds = (name for name in (*_TARGET_FILES, "folder_labels") if getattr(request, name, ()))
        self._given_kind = next(kinds, None)
        self._takes_own_targets = with_targets and not self._given_kind
        self._table: TargetTable | None = None
        self._features: StreamWriter | None = None
        self._frontend: str | None = None
        self._seen: set[str] = set()  # also bad utterances' keys, so that their targets are not reported too
        self._kept: list[str] = []
        self._frames = self._width = 0

    def _read_targets(self, own: Sequence[TableEntry]) -> None:
        """Call this before any utterance is admitted. `own` are the inputs' labels or transcripts."""
        request = self._request
        kind = self._given_kind or ("transcripts" if any(entry.value for entry in own) else None)
        if kind != "transcripts":
            for name in filter(request.is_given, ("units", "vocab", "sentencepiece")):
                given = option(name, getattr(request, name))
                raise InputError(f"{given} is for transcripts; give {option('transcripts')}, or leave it out")
        if kind and kind != "regions":
            self._table = TargetTable(request, self._trained, self._writer.new_spool(), self._problems)
            self._table.read(own, self._scratch)

    def _admit(self, key: str, where: str) -> bool:
        with self._problems.noting(key, where):
            if key in self._seen:
                raise BadUtterance("the key is repeated")
            self._seen.add(key)
            return self._table is None or self._table.has(key)
        return False

    def _end_admission(self) -> None:
        if self._table:
            self._table.note_unmatched(self._seen)

    def _add(self, key: str, frames: int, width: int, blocks: Iterable[NDArray[np.float32]]) -> None:
        if not frames * width:
            raise BadUtterance("it is empty")
        if self._width not in (0, width):
            raise BadUtterance(f"{width} features a frame, but {self._kept[0]!r} has {self._width}")
        if self._table:
            self._table.check_length(key, frames)
        if self._features is None:
            self._features = self._writer.add_stream(FEATURES, np.float32, width, frontend=self._frontend)
        self._kept.append(key)
        self._width, self._frames = width, self._frames + frames
        self._features.append_buffered(() if self._problems.fatal else blocks)

    def _finish(self, other_targets: str | None) -> SpeechCorpusReport:
        """`other_targets` describes those that were written without the table."""
        self._end_admission()
        self._problems.finish(len(self._kept))
        self._writer.append_keys(self._kept)
        targets = self._table.write(self._writer, self._kept) if self._table else other_targets
        return SpeechCorpusReport(
            self._writer.path, len(self._kept), self._frames, self._width, targets, self._problems.count
        )
