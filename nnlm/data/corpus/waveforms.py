"""Recordings' samples, end to end in an HDF5 file. They are no stream, so only augmentation sees them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, final

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnlm.errors import InputError
from nnlm.hdf5 import reading

STORAGE_CHUNK_BYTES = 1 << 15

SAMPLES, OFFSETS = "audio_samples", "audio_offsets"
BLOCK_SAMPLES = 1 << 18  # in one write, or one read of a whole pass


def growing_dataset(group: h5py.Group, name: str, dtype: DTypeLike, width: int | None = None) -> h5py.Dataset:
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


def append_rows(dataset: h5py.Dataset, rows: Any) -> None:
    if len(rows):
        dataset.resize(len(dataset) + len(rows), axis=0)
        dataset[-len(rows) :] = rows


@final
class WaveformWriter:
    def __init__(self, file: h5py.File, dtype: DTypeLike) -> None:
        self._samples = growing_dataset(file, SAMPLES, dtype)
        self._offsets = growing_dataset(file, OFFSETS, np.int64)
        self._blocks: list[NDArray[Any]] = []
        self._ends = [0]
        self._written = self._total = 0

    def append(self, blocks: Iterable[NDArray[Any]]) -> None:
        """One recording. Call `flush` after the last."""
        for block in blocks:
            self._blocks.append(block)
            self._total += len(block)
            if self._total - self._written >= BLOCK_SAMPLES:
                self.flush()
        self._ends.append(self._total)

    def flush(self) -> None:
        if self._blocks:
            append_rows(self._samples, np.concatenate(self._blocks))
        append_rows(self._offsets, self._ends)
        self._blocks, self._ends, self._written = [], [], self._total


@final
class Waveforms:
    """Only their offsets are held in memory."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self._where = f"{path}: '{SAMPLES}'"
        with reading(self._where):
            self._samples, self._offsets = file[SAMPLES], np.asarray(file[OFFSETS], np.int64)
            self.lengths: NDArray[np.int64] = np.diff(self._offsets)
            fits = self._offsets[0] == 0 and self._samples.shape == (self._offsets[-1],)
            if not fits or (self.lengths <= 0).any() or self._samples.dtype.kind not in "if":
                raise InputError(f"{self._where} does not go with '{OFFSETS}'; prepare it again")

    def read(self, recording: int, first: int, stop: int) -> NDArray[np.float32]:
        """As far as the recording goes, and on the scale on which it is stored."""
        start, end = self._offsets[recording : recording + 2].tolist()
        with reading(self._where):
            stored = self._samples[start + first : min(start + stop, end)]
        return np.asarray(stored, np.float32)

    def digest(self) -> str:
        digest = hashlib.sha256(self._offsets.astype("<i8").data)
        with reading(self._where):
            for start in range(0, len(self._samples), BLOCK_SAMPLES):
                digest.update(self._samples[start : start + BLOCK_SAMPLES].data)
        return digest.hexdigest()
