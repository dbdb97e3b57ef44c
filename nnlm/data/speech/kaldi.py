"""Features that another toolkit made to corpus. Each input is read once, so it may be a pipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES
from nnlm.data.corpus.writer import StreamWriter
from nnlm.data.speech.builder import Builder, SpeechCorpusReport, build_corpus
from nnlm.data.speech.hdf5_layouts import TargetStream, open_layout, returnn_transcripts
from nnlm.data.speech.sources import SourceKind, SpeechSource, read_matrices
from nnlm.data.speech.targets import Targets
from nnlm.errors import InputError
from nnlm.formats.ark import read_entry, read_matrix
from nnlm.formats.kaldi_tables import TableEntry, read_script
from nnlm.formats.problems import BadUtterance
from nnlm.hdf5 import read_hdf5, reading
from nnlm.progress import ProgressBar


def write_feature_corpus(
    sources: Sequence[SpeechSource],
    output: Path,
    *,
    targets: Targets | None = None,
    skip_bad: bool = False,
    allow_pipes: bool = False,
) -> SpeechCorpusReport:
    """Files of `targets` take the place of those in a RETURNN file."""
    for source in sources:
        if source.kind.is_audio:
            raise InputError(f"{source.name} is audio, not features; use 'nnlm prepare audio'")
    if targets and targets.regions:
        raise InputError(f"{targets.regions[0]}: regions of time go only with recordings; give those")
    with_own_targets = targets is not None and not targets.is_given
    with (
        build_corpus(sources, output, skip_bad, allow_pipes) as builder,
        ProgressBar(unit=" utterances", disable=None, leave=False) as bar,
    ):
        if targets:
            builder.read_targets(targets, _own_transcripts(sources) if with_own_targets else [])
        importer = _Importer(builder, bar, allow_pipes, output.parent)
        # Lists give their keys at once, so those are checked before any features are read.
        scripts = [importer.admit_script(source) for source in sources]
        if None not in scripts:
            builder.end_admission()
            builder.problems.stop_if_fatal()
        for source, script in zip(sources, scripts, strict=True):
            if script is not None:
                importer.add_script(script)
            elif source.kind is SourceKind.FEATURE_HDF5:
                importer.add_hdf5(Path(source.location), with_own_targets)
            else:
                importer.add_matrices(source)
        return builder.finish(", ".join(importer.streams) or None)


def _own_transcripts(sources: Sequence[SpeechSource]) -> list[TableEntry]:
    entries = []
    for source in sources:
        if source.kind is SourceKind.FEATURE_HDF5:
            path = Path(source.location)
            with read_hdf5(path, "feature file") as file, reading(source.name):
                entries += returnn_transcripts(file, path)
    return entries


class _Importer:
    def __init__(self, builder: Builder, bar: ProgressBar, allow_pipes: bool, scratch: Path) -> None:
        self._builder, self._bar, self._allow_pipes, self._scratch = builder, bar, allow_pipes, scratch
        self._problems = builder.problems
        self._own_targets: dict[str, TargetStream] | None = None  # of the first input
        self.streams: dict[str, StreamWriter] = {}

    def admit_script(self, source: SpeechSource) -> list[TableEntry] | None:
        if source.kind is not SourceKind.FEATURE_LIST:
            return None
        self._agree_on_targets(source.name, {})
        entries = read_script(source.location, self._allow_pipes, source.name)
        return [entry for entry in entries if self._builder.admit(entry.key, entry.where)]

    def add_script(self, entries: Sequence[TableEntry]) -> None:
        for entry in entries:
            with self._problems.noting(entry.key, entry.where):
                self._add(entry.key, read_entry(entry, read_matrix, self._allow_pipes, self._scratch))

    def add_matrices(self, source: SpeechSource) -> None:
        self._agree_on_targets(source.name, {})
        for key, where, matrix in read_matrices(source, self._problems, self._allow_pipes, self._scratch):
            if matrix is None:
                self._builder.mention(key)
            elif self._builder.admit(key, where):
                with self._problems.noting(key, where):
                    self._add(key, matrix)

    def add_hdf5(self, path: Path, with_targets: bool) -> None:
        with read_hdf5(path, "feature file") as file:
            with reading(str(path)):
                layout = open_layout(file, path, with_targets)
            self._agree_on_targets(str(path), layout.targets)
            for index, key in enumerate(layout.keys):
                if self._builder.admit(key, str(path)):
                    with self._problems.noting(key, str(path)):
                        with reading("it", BadUtterance):
                            arrays = layout.read(index)
                        self._add(key, arrays[FEATURES])
                        for name, stream in self.streams.items():
                            stream.append(arrays[name])

    def _add(self, key: str, matrix: NDArray[Any]) -> None:
        self._bar.update()
        with np.errstate(all="ignore"):
            frames = (matrix[:, None] if matrix.ndim == 1 else matrix).astype(np.float32, copy=False)
        if not (finite := np.isfinite(frames)).all():
            raise BadUtterance(f"frame {finite.all(axis=1).argmin()} has a value that is NaN or infinite")
        self._builder.add(key, len(frames), frames.shape[1], [frames])

    def _agree_on_targets(self, source: str, targets: dict[str, TargetStream]) -> None:
        if self._own_targets is None:
            self._own_targets = targets
            for name, target in targets.items():
                dtype = np.int32 if target.width is None else np.float32
                self.streams[name] = self._builder.writer.add_stream(
                    name, dtype, target.width, target.vocabulary
                )
        elif targets != self._own_targets:
            raise InputError(f"{source} does not hold the same targets as the other inputs; prepare it alone")
