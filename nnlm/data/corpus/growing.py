"""HDF5 datasets that are written a few rows at a time."""

from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike

STORAGE_CHUNK_BYTES = 1 << 15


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
