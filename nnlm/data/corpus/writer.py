"""Writing a corpus of any streams, a piece at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nnlm.data.corpus.reader import VERSION
from nnlm.data.corpus.waveforms import WaveformWriter, append_rows, growing_dataset
from nnlm.errors import InputError
from nnlm.hdf5 import stated_format, write_hdf5
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix


class StreamWriter:
    def __init__(self, group: h5py.Group, dtype: DTypeLike, width: int | None) -> None:
        self._data = growing_dataset(group, "data", dtype, width)
        self._offsets = growing_dataset(group, "offsets", np.int64)
        append_rows(self._offsets, [0])

    def append(self, frames: NDArray[Any], ends: ArrayLike | None = None) -> None:
        """Add one whole sequence, or else a run of frames in which sequences end at the offsets `ends`.

        Frames after the last end belong to a sequence that a later call finishes.
        """
        append_rows(self._offsets, len(self._data) + np.asarray([len(frames)] if ends is None else ends))
        append_rows(self._data, frames)


class CorpusWriter:
    """A context manager. The corpus appears under its name only once it is complete."""

    def __init__(self, path: Path, attributes: Mapping[str, str] = {}) -> None:
        self.path = path
        self._attributes = {**attributes, "version": VERSION}

    def __enter__(self) -> Self:
        check_hdf5_output(self.path)
        check_suffix(self.path, "a corpus", *HDF5)
        if stated_format(self.path):
            raise InputError(f"{self.path} is a model, and would be replaced; give the output another name")
        with ExitStack() as stack:
            self._file = stack.enter_context(write_hdf5(self.path))
            self._file.attrs.update(self._attributes)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def add_stream(
        self,
        name: str,
        dtype: DTypeLike,
        width: int | None = None,
        vocabulary: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        frontend: str | None = None,
    ) -> StreamWriter:
        group = self._file.create_group(name)
        if frontend is not None:
            group.attrs["frontend"] = frontend
        for key, names in {"vocabulary": vocabulary, "columns": columns}.items():
            if names is not None:
                group.create_dataset(key, data=names, dtype=h5py.string_dtype())
        return StreamWriter(group, dtype, width)

    def add_waveforms(self) -> WaveformWriter:
        """For each sequence's audio, in 16 bits."""
        return WaveformWriter(self._file, np.int16)

    def set_attribute(self, name: str, value: str) -> None:
        self._file.attrs[name] = value

    def append_keys(self, keys: Sequence[str]) -> None:
        """Name the next sequences."""
        if "keys" not in self._file:
            growing_dataset(self._file, "keys", h5py.string_dtype())
        append_rows(self._file["keys"], keys)
