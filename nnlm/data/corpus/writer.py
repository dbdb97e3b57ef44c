"""Writing a corpus of any streams, a piece at a time."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nnlm.data.corpus.reader import OFFSETS, SAMPLES, VERSION
from nnlm.errors import InputError
from nnlm.hdf5 import stated_format, write_hdf5
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix

STORAGE_CHUNK_BYTES = 1 << 15
BATCH_BYTES = 1 << 19  # a write to HDF5 costs more than extracting a short utterance


def _growing_dataset(
    group: h5py.Group, name: str, dtype: DTypeLike, width: int | None = None
) -> h5py.Dataset:
    row = () if width is None else (width,)
    rows = max(1, STORAGE_CHUNK_BYTES // (np.dtype(dtype).itemsize * (width or 1)))
    return group.create_dataset(
        name,
        (0, *row),
        dtype,
        maxshape=(None, *row),
        chunks=(rows, *row),
        fletcher32=not np.dtype(dtype).hasobject,
    )


def _append_rows(dataset: h5py.Dataset, rows: Any) -> None:
    if len(rows):
        dataset.resize(len(dataset) + len(rows), axis=0)
        dataset[-len(rows) :] = rows


class StreamWriter:
    """It writes sequences end to end into one dataset, and their offsets into another."""

    def __init__(
        self,
        group: h5py.Group,
        dtype: DTypeLike,
        width: int | None,
        names: Sequence[str] = ("data", "offsets"),
    ) -> None:
        self._data = _growing_dataset(group, names[0], dtype, width)
        self._offsets = _growing_dataset(group, names[1], np.int64)
        _append_rows(self._offsets, [0])
        self._row = np.dtype((dtype, self._data.shape[1:]))
        self._held, self._held_ends = bytearray(), list[int]()

    def append(self, frames: NDArray[Any], ends: ArrayLike | None = None) -> None:
        """Add one whole sequence, or else a run of frames in which sequences end at the offsets `ends`.

        Frames after the last end belong to a sequence that a later call finishes.
        """
        _append_rows(self._offsets, len(self._data) + np.asarray([len(frames)] if ends is None else ends))
        _append_rows(self._data, frames)

    def append_buffered(self, blocks: Iterable[NDArray[Any]]) -> None:
        """Add one sequence, as blocks of the stream's own type. Call `flush` after the last one."""
        for block in blocks:
            self._held += block.tobytes()
            if len(self._held) >= BATCH_BYTES:
                self.flush()
        self._held_ends.append(len(self._held) // self._row.itemsize)

    def flush(self) -> None:
        self.append(np.frombuffer(self._held, self._row), self._held_ends)
        self._held, self._held_ends = bytearray(), []


def waveform_writer(file: h5py.File, dtype: DTypeLike) -> StreamWriter:
    """Return a writer of what `Waveforms` reads."""
    return StreamWriter(file, dtype, None, (SAMPLES, OFFSETS))


class CorpusWriter(ExitStack):
    """A context manager. The corpus appears under its name only once it is complete."""

    def __init__(self, path: Path, attributes: Mapping[str, str] = {}) -> None:
        super().__init__()
        self.path = path
        self.attributes = {**attributes, "version": VERSION}  # more may be added until the end
        self._streams: list[StreamWriter] = []

    def __enter__(self) -> Self:
        check_hdf5_output(self.path)
        check_suffix(self.path, "a corpus", *HDF5)
        if stated_format(self.path):
            raise InputError(f"{self.path} is a model, and would be replaced; give the output another name")
        self._file = self.enter_context(write_hdf5(self.path))
        self.push(self._finish)
        return self

    def _finish(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure:
            self._file.attrs.update(self.attributes)
            for stream in self._streams:
                stream.flush()

    def new_spool(self) -> IO[bytes]:
        """Open a temporary file beside the corpus, because /tmp is often small or held in memory."""
        return self.enter_context(tempfile.TemporaryFile(dir=self.path.parent))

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
        self._streams.append(StreamWriter(group, dtype, width))
        return self._streams[-1]

    def add_waveforms(self) -> StreamWriter:
        """Add a place for each sequence's audio, in 16 bits."""
        self._streams.append(waveform_writer(self._file, np.int16))
        return self._streams[-1]

    def append_keys(self, keys: Sequence[str]) -> None:
        """Name the next sequences."""
        if "keys" not in self._file:
            _growing_dataset(self._file, "keys", h5py.string_dtype())
        _append_rows(self._file["keys"], keys)
