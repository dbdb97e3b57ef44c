"""Other toolkits' HDF5 files: RETURNN's layout, and a dataset for each utterance."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.schema import FEATURES, TARGETS, TOKENS
from nnlm.errors import InputError
from nnlm.formats.problems import BadUtterance

Arrays = dict[str, NDArray[Any]]  # one utterance's streams


@dataclass(frozen=True)
class TargetStream:
    width: int | None
    vocabulary: list[str] | None


class DatasetAnUtterance:
    """Keys are the datasets' paths, in sorted order."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self._file = file
        self.targets: dict[str, TargetStream] = {}
        self.keys = list(_dataset_names(file))
        if any(f"{name.removesuffix('/offsets')}/data" in file for name in self.keys if "/offsets" in name):
            raise InputError(f"{path} is a corpus already; use it as it is")

    def read(self, index: int) -> Arrays:
        dataset = self._file[self.keys[index]]
        if dataset.dtype.kind not in "fiu" or dataset.ndim not in (1, 2):
            raise BadUtterance(f"{dataset.dtype} of shape {dataset.shape}, not numbers [frames, width]")
        return {FEATURES: dataset[()]}


class Returnn:
    def __init__(self, file: h5py.File, path: Path, with_targets: bool) -> None:
        self.keys = _texts(file["seqTags"])
        names = sorted({*file.get("targets/data", ()), *file.get("targets/labels", ()), *_sizes(file)})
        stored = [name for name in names if f"targets/data/{name}" in file]
        lengths = np.asarray(file["seqLengths"], np.int64)
        lengths = lengths[:, None] if lengths.ndim == 1 else lengths
        if lengths.shape[1] == 1:  # old files have one length for all streams
            lengths = lengths.repeat(1 + len(names), axis=1)
        if len(lengths) != len(self.keys) or lengths.shape[1] <= len(names) or (lengths < 0).any():
            raise InputError(f"{path}: 'seqLengths' does not fit 'seqTags' and the targets; write it again")
        if file["inputs"].ndim == 1 and file["inputs"].dtype.kind != "f":
            raise InputError(f"{path} has sparse inputs, not features; write symbols as a corpus with h5py")
        offsets = np.vstack([np.zeros_like(lengths, shape=lengths.shape[1]), lengths.cumsum(axis=0)])
        self._streams = {FEATURES: (file["inputs"], offsets[:, 0])}
        self.targets: dict[str, TargetStream] = {}
        main = stored[0] if len(stored) == 1 else "classes"
        for name in stored if with_targets else ():
            stream = TARGETS if name == main else name
            if stream in (*self._streams, TOKENS, "keys"):
                stream = f"returnn_{name}"
            self._streams[stream] = (file["targets/data"][name], offsets[:, 1 + names.index(name)])
            self.targets[stream] = _describe_target(file, name)
        for dataset, ends in self._streams.values():
            if dataset.ndim not in (1, 2) or dataset.dtype.kind not in "fiu" or len(dataset) != ends[-1]:
                raise InputError(
                    f"{path}: '{dataset.name}' is {dataset.dtype} of shape {dataset.shape}, "
                    f"but should be {ends[-1]:,} frames of numbers by 'seqLengths'; write the file again"
                )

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


def open_layout(file: h5py.File, path: Path, with_targets: bool) -> Returnn | DatasetAnUtterance:
    if all(name in file for name in ("inputs", "seqLengths", "seqTags")):
        return Returnn(file, path, with_targets)
    return DatasetAnUtterance(file, path)


def _describe_target(file: h5py.File, name: str) -> TargetStream:
    dataset = file["targets/data"][name]
    if dataset.ndim > 1 or dataset.dtype.kind == "f":
        return TargetStream(dataset.shape[1] if dataset.ndim > 1 else 1, None)
    classes = int(np.ravel(_sizes(file).get(name, 0))[0])  # a size may be followed by the number of axes
    labels = _texts(file["targets/labels"][name]) if f"targets/labels/{name}" in file else []
    if not len(labels) == len(set(labels)) == classes:  # RETURNN writes a dummy if it has no names
        labels = list(map(str, range(classes)))
    return TargetStream(None, labels or None)


def _sizes(file: h5py.File) -> dict[str, Any]:
    return dict(file["targets/size"].attrs) if "targets/size" in file else {}


def _texts(dataset: h5py.Dataset) -> list[str]:
    texts = (item.decode() if isinstance(item, bytes) else str(item) for item in dataset[()])
    return [text.partition("\0")[0] for text in texts]


def _dataset_names(file: h5py.File) -> Iterator[str]:
    names: list[str] = []
    file.visit(names.append)
    return (name for name in names if isinstance(file[name], h5py.Dataset))
