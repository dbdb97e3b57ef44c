"""Features that another toolkit made to corpus. Each input is read once, so it may be a pipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from nnlm.data.corpus.schema import FEATURES
from nnlm.data.corpus.writer import StreamWriter
from nnlm.data.speech.audio import is_audio
from nnlm.data.speech.builder import Builder, SpeechSummary, build_corpus
from nnlm.data.speech.hdf5_layouts import TargetStream, open_layout
from nnlm.data.speech.recordings import AUDIO_SUFFIXES
from nnlm.data.speech.targets import Targets
from nnlm.errors import InputError
from nnlm.formats.ark import read_archive, read_entry, read_matrix
from nnlm.formats.kaldi_tables import TableEntry, read_script, split_specifier
from nnlm.formats.problems import BadUtterance
from nnlm.hdf5 import is_hdf5, read_hdf5, reading


def is_kaldi(path: Path) -> bool:
    """An archive or a list of features, by its prefix or suffix, or a data folder with only those."""
    return (split_specifier(path)[0] is not None or (path / "feats.scp").exists()) and not is_audio(path)


def prepare_kaldi(
    inputs: Sequence[Path],
    output: Path,
    *,
    targets: Targets | None = None,
    skip_bad: bool = False,
    allow_pipes: bool = False,
) -> SpeechSummary:
    """`targets` take the place of those in a RETURNN file."""
    inputs = [path / "feats.scp" if path.is_dir() else path for path in inputs]
    with (
        build_corpus(inputs, output, targets, skip_bad, allow_pipes) as builder,
        tqdm(unit=" utterances", disable=None, leave=False) as bar,
    ):
        importer = _Importer(builder, bar, allow_pipes, output.parent)
        # Lists give their keys at once, so those are checked before any features are read.
        scripts = [importer.admit_script(path) for path in inputs]
        if None not in scripts:
            builder.end_admission()
            builder.problems.stop_if_fatal()
        for path, script in zip(inputs, scripts, strict=True):
            if script is not None:
                importer.add_script(script)
            elif is_hdf5(path):
                importer.add_hdf5(path, with_targets=targets is None)
            else:
                importer.add_archive(path)
        return builder.finish(", ".join(importer.streams) or None)


class _Importer:
    def __init__(self, builder: Builder, bar: "tqdm[Any]", allow_pipes: bool, scratch: Path) -> None:
        self._builder, self._bar, self._allow_pipes, self._scratch = builder, bar, allow_pipes, scratch
        self._problems = builder.problems
        self._own_targets: dict[str, TargetStream] | None = None  # of the first input
        self.streams: dict[str, StreamWriter] = {}

    def admit_script(self, path: Path) -> list[TableEntry] | None:
        kind, location = split_specifier(path)
        if path.name == "wav.scp" or path.suffix.lower() in AUDIO_SUFFIXES:
            raise InputError(f"{path} is audio, not features; use 'nnlm prepare audio'")
        if kind != "scp":
            return None
        self._agree_on_targets(path, {})
        entries = read_script(location, self._allow_pipes)
        return [entry for entry in entries if self._builder.admit(entry.key, entry.where)]

    def add_script(self, entries: Sequence[TableEntry]) -> None:
        for entry in entries:
            with self._problems.noting(entry.key, entry.where):
                self._add(entry.key, read_entry(entry, read_matrix, self._allow_pipes, self._scratch))

    def add_archive(self, path: Path) -> None:
        self._agree_on_targets(path, {})
        location = split_specifier(path)[1]
        archive = read_archive(location, read_matrix, self._problems, self._allow_pipes, self._scratch)
        for key, where, matrix in archive:
            if matrix is None:
                self._builder.mention(key)
            elif self._builder.admit(key, where):
                with self._problems.noting(key, where):
                    self._add(key, matrix)

    def add_hdf5(self, path: Path, with_targets: bool) -> None:
        with read_hdf5(path, "feature file") as file:
            with reading(str(path)):
                layout = open_layout(file, path, with_targets)
            self._agree_on_targets(path, layout.targets)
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

    def _agree_on_targets(self, path: Path, targets: dict[str, TargetStream]) -> None:
        if self._own_targets is None:
            self._own_targets = targets
            for name, target in targets.items():
                dtype = np.int32 if target.width is None else np.float32
                self.streams[name] = self._builder.writer.add_stream(
                    name, dtype, target.width, target.vocabulary
                )
        elif targets != self._own_targets:
            raise InputError(f"{path} does not hold the same targets as the other inputs; prepare it alone")
