"""Other toolkits' HDF5 files: RETURNN's layout, and a dataset for each utterance."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES, TARGETS, TOKENS
from nnlm.errors import InputError, option
from nnlm.formats.kaldi_tables import TableEntry
from nnlm.formats.manifests import with_plain_spaces
from nnlm.formats.problems import BadUtterance
from nnlm.hdf5 import read_hdf5, reading

Arrays = dict[str, NDArray[Any]]  # one utterance's streams
_Stream: TypeAlias = tuple[h5py.Dataset, NDArray[np.int64]]  # with its sequences' offsets


@dataclass(frozen=True)
class TargetStream:
    width: int | None
    vocabulary: list[str] | None


class DatasetAnUtterance:
    """Keys are the datasets' paths, in sorted order."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self._file = file
        self.targets: dict[str, TargetStream] = {}
        names: list[str] = []
        file.visit(names.append)
        self.keys = [name for name in names if isinstance(file[name], h5py.Dataset)]
        if any(f"{name.removesuffix('/offsets')}/data" in file for name in self.keys if "/offsets" in name):
            raise InputError(f"{path} is a corpus already; use it as it is")

    @reading("it", BadUtterance)
    def read(self, index: int) -> Arrays:
        dataset = self._file[self.keys[index]]
        if dataset.dtype.kind not in "fiu" or dataset.ndim not in (1, 2):
            raise BadUtterance(f"{dataset.dtype} of shape {dataset.shape}, not numbers [frames, width]")
        return {FEATURES: dataset[()]}


class _ReturnnStreams:
    """The streams of a RETURNN file, each with the offsets of its sequences."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self._path = path
        self.keys = _texts(file["seqTags"])
        names = sorted({*file.get("targets/data", ()), *file.get("targets/labels", ()), *_sizes(file)})
        lengths = np.asarray(file["seqLengths"], np.int64)
        lengths = lengths[:, None] if lengths.ndim == 1 else lengths
        if lengths.shape[1] == 1:  # old files have one length for all streams
            lengths = lengths.repeat(1 + len(names), axis=1)
        if len(lengths) != len(self.keys) or lengths.shape[1] <= len(names) or (lengths < 0).any():
            raise InputError(f"{path}: 'seqLengths' does not fit 'seqTags' and the targets; write it again")
        offsets = np.vstack([np.zeros_like(lengths, shape=lengths.shape[1]), lengths.cumsum(axis=0)])
        self.inputs: _Stream = file["inputs"], offsets[:, 0]
        self.numbers: dict[str, _Stream] = {}
        self.strings: dict[str, h5py.Dataset] = {}  # an entry a sequence
        for column, name in enumerate(names, 1):
            if (dataset := file.get(f"targets/data/{name}")) is None:
                continue
            if h5py.check_string_dtype(dataset.dtype):
                self.strings[name] = dataset
            else:
                self.numbers[name] = dataset, offsets[:, column]

    def checked(self, stream: _Stream) -> _Stream:
        dataset, ends = stream
        if dataset.ndim not in (1, 2) or dataset.dtype.kind not in "fiub" or len(dataset) != ends[-1]:
            raise InputError(
                f"{self._path}: '{dataset.name}' is {dataset.dtype} of shape {dataset.shape}, "
                f"but should be {ends[-1]:,} frames of numbers by 'seqLengths'; write the file again"
            )
        return stream

    @property
    def main_target(self) -> str:
        return next(iter(self.numbers)) if len(self.numbers) == 1 else "classes"


class Returnn:
    def __init__(self, file: h5py.File, path: Path, with_targets: bool) -> None:
        stored = _ReturnnStreams(file, path)
        if _is_sparse(file["inputs"]):
            raise InputError(
                f"{path} has sparse inputs, not features; "
                f"give it as {option('alignments')} when you prepare those"
            )
        if "sizes" in stored.numbers:
            raise InputError(
                f"{path} has 'sizes', so its frames are several axes flattened; write one time axis"
            )
        self.keys = stored.keys
        self.targets: dict[str, TargetStream] = {}
        self._streams = {FEATURES: stored.checked(stored.inputs)}
        for name in stored.numbers if with_targets else ():
            stream = TARGETS if name == stored.main_target else name
            if stream in (*self._streams, TOKENS, "keys"):
                stream = f"returnn_{name}"
            self._streams[stream] = stored.checked(stored.numbers[name])
            self.targets[stream] = _describe_target(file, name)

    @reading("it", BadUtterance)
    def read(self, index: int) -> Arrays:
        arrays = {name: data[ends[index] : ends[index + 1]] for name, (data, ends) in self._streams.items()}
        for name, target in self.targets.items():
            values = arrays[name]
            if np.isinf(values).any():
                raise BadUtterance(f"its '{name}' are infinite")
            if target.vocabulary and not ((values >= -1) & (values < len(target.vocabulary))).all():
                raise BadUtterance(f"its '{name}' go beyond their {len(target.vocabulary):,} classes")
            arrays[name] = values if target.width is None else values.reshape(-1, target.width)
        return arrays


@contextmanager
def open_layout(path: Path, with_targets: bool) -> Iterator[Returnn | DatasetAnUtterance]:
    with read_hdf5(path, "feature file") as file:
        with reading(str(path)):
            layout = (
                Returnn(file, path, with_targets) if _is_returnn(file) else DatasetAnUtterance(file, path)
            )
        yield layout


def holds_foreign_features(path: Path) -> bool:
    """Whether an HDF5 file is in one of these layouts. A damaged one is left to the corpus reader to name."""
    with suppress(InputError), read_hdf5(path, "corpus") as file, reading(str(path)):
        groups = [item for item in file.values() if isinstance(item, h5py.Group)]
        has_streams = any("data" in group or "offsets" in group for group in groups)
        is_own = has_streams or FEATURES in file or "version" in file.attrs
        return _is_returnn(file) or not is_own
    return False


def returnn_transcripts(path: Path) -> list[TableEntry]:
    """Read the strings of a RETURNN file that has no other main target: its only ones, or `orth`."""
    with read_hdf5(path, "feature file") as file, reading(str(path)):
        if not _is_returnn(file):
            return []
        stored = _ReturnnStreams(file, path)
        name = next(iter(stored.strings)) if len(stored.strings) == 1 else "orth"
        if name not in stored.strings or stored.main_target in stored.numbers:
            return []
        texts = map(with_plain_spaces, _texts(stored.strings[name]))
        return [TableEntry(key, text, str(path)) for key, text in zip(stored.keys, texts, strict=True)]


def returnn_alignments(path: Path) -> Iterator[tuple[str, NDArray[np.int32]]]:
    """A file of alignments alone has them as its inputs, and any other as its main target."""
    with read_hdf5(path, "alignment file") as file, reading(str(path)):
        if not _is_returnn(file):
            raise InputError(f"{path} is not in RETURNN's layout; give such a file, or a Kaldi ark or scp")
        stored = _ReturnnStreams(file, path)
        stream = stored.inputs if _is_sparse(file["inputs"]) else stored.numbers.get(stored.main_target)
        if stream is None or not _is_sparse(stream[0]):
            raise InputError(f"{path} holds no alignments: neither its inputs nor its target are integers")
        dataset, ends = stored.checked(stream)
        for index, key in enumerate(stored.keys):
            yield key, dataset[ends[index] : ends[index + 1]].astype(np.int32)


def _is_returnn(file: h5py.File) -> bool:
    return all(name in file for name in ("inputs", "seqLengths", "seqTags"))


def _is_sparse(dataset: h5py.Dataset) -> bool:
    return bool(dataset.ndim == 1 and dataset.dtype.kind in "iu")


def _describe_target(file: h5py.File, name: str) -> TargetStream:
    dataset = file["targets/data"][name]
    if dataset.ndim > 1 or dataset.dtype.kind == "f":
        return TargetStream(dataset.shape[1] if dataset.ndim > 1 else 1, None)
    classes = int(np.ravel(_sizes(file).get(name, 0))[0])  # a size may be followed by the number of axes
    labels = _texts(file["targets/labels"][name]) if f"targets/labels/{name}" in file else []
    if classes <= 1:  # RETURNN writes a dummy if it does not know the size
        return TargetStream(None, None)
    if not len(labels) == len(set(labels)) == classes:  # and another if it has no names
        labels = list(map(str, range(classes)))
    return TargetStream(None, labels)


def _sizes(file: h5py.File) -> dict[str, Any]:
    return dict(file["targets/size"].attrs) if "targets/size" in file else {}


def _texts(dataset: h5py.Dataset) -> list[str]:
    texts = (item.decode() if isinstance(item, bytes) else str(item) for item in dataset[()])
    return [text.partition("\0")[0] for text in texts]
