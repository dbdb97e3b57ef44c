"""Features that another toolkit made to corpus. Each input is read once, so it may be a pipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES
from nnlm.data.corpus.writer import StreamWriter
from nnlm.data.speech.hdf5_layouts import TargetStream, open_layout, returnn_transcripts
from nnlm.data.speech.importer import Importer, SpeechCorpusReport, open_inputs
from nnlm.data.speech.sources import SourceKind, SpeechSource, read_matrices
from nnlm.errors import InputError
from nnlm.formats.ark import read_entry, read_matrix
from nnlm.formats.kaldi_tables import TableEntry, read_script
from nnlm.formats.problems import BadUtterance
from nnlm.progress import ProgressBar
from nnlm.requests.base import takes
from nnlm.requests.preparing import PrepareKaldiRequest


@takes(PrepareKaldiRequest)
def prepare_kaldi(request: PrepareKaldiRequest) -> SpeechCorpusReport:
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features."""
    with open_inputs(request, "features") as sources:
        for source in sources:
            if source.kind.is_audio:
                raise InputError(f"{source.name} is audio, not features; use 'nnlm prepare audio'")
        return FeatureImporter(request, sources).run()


@final
class FeatureImporter(Importer):
    _own_targets: dict[str, TargetStream] | None = None  # those of the first input

    def run(self) -> SpeechCorpusReport:
        self._streams: dict[str, StreamWriter] = {}  # for those targets
        with self._writer, ProgressBar(unit=" utterances", disable=None, leave=False) as self._bar:
            files = [Path(each.location) for each in self._sources if each.kind is SourceKind.FEATURE_HDF5]
            transcripts = map(returnn_transcripts, files if self._takes_own_targets else ())
            self._read_targets([entry for entries in transcripts for entry in entries])
            # Lists give their keys at once, so those are checked before any features are read.
            scripts = list(map(self._admit_script, self._sources))
            if None not in scripts:
                self._end_admission()
                self._problems.stop_if_fatal()
            for source, script in zip(self._sources, scripts, strict=True):
                if script is not None:
                    self._add_script(script)
                elif source.kind is SourceKind.FEATURE_HDF5:
                    self._add_hdf5(source.location)
                else:
                    self._add_archive(source)
            return self._finish(", ".join(self._streams) or None)

    def _admit_script(self, source: SpeechSource) -> list[TableEntry] | None:
        if source.kind is not SourceKind.FEATURE_LIST:
            return None
        self._agree_on_targets(source.name, {})
        entries = read_script(source.location, self._request.allow_pipes, source.name)
        return [entry for entry in entries if self._admit(entry.key, entry.where)]

    def _add_script(self, entries: Sequence[TableEntry]) -> None:
        for entry in entries:
            with self._problems.noting(entry.key, entry.where):
                matrix = read_entry(entry, read_matrix, self._request.allow_pipes, self._scratch)
                self._add_matrix(entry.key, matrix)

    def _add_archive(self, source: SpeechSource) -> None:
        self._agree_on_targets(source.name, {})
        matrices = read_matrices(source, self._problems, self._request.allow_pipes, self._scratch)
        for key, where, matrix in matrices:
            if matrix is None:
                self._seen.add(key)
            elif self._admit(key, where):
                with self._problems.noting(key, where):
                    self._add_matrix(key, matrix)

    def _add_hdf5(self, location: str) -> None:
        with open_layout(Path(location), self._takes_own_targets) as layout:
            self._agree_on_targets(location, layout.targets)
            for index, key in enumerate(layout.keys):
                if self._admit(key, location):
                    with self._problems.noting(key, location):
                        arrays = layout.read(index)
                        self._add_matrix(key, arrays[FEATURES])
                        for name, stream in self._streams.items():
                            stream.append(arrays[name])

    def _add_matrix(self, key: str, matrix: NDArray[Any]) -> None:
        self._bar.update()
        with np.errstate(all="ignore"):
            frames = (matrix[:, None] if matrix.ndim == 1 else matrix).astype(np.float32, copy=False)
        if not (finite := np.isfinite(frames)).all():
            raise BadUtterance(f"frame {finite.all(axis=1).argmin()} has a value that is NaN or infinite")
        self._add(key, len(frames), frames.shape[1], [frames])

    def _agree_on_targets(self, source: str, targets: dict[str, TargetStream]) -> None:
        if self._own_targets is None:
            self._own_targets = targets
            for name, target in targets.items():
                dtype = np.int32 if target.width is None else np.float32
                self._streams[name] = self._writer.add_stream(name, dtype, target.width, target.vocabulary)
        elif targets != self._own_targets:
            raise InputError(f"{source} does not hold the same targets as the other inputs; prepare it alone")
