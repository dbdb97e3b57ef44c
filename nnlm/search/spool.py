"""Utterances that wait in a temporary file, to be searched again or out of order."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.files import scratch_folder


@final
class Spool:
    """Each key has some facts that JSON can hold, and some arrays. The keys keep their first order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.offsets: dict[str, int] = {}

    def put(self, key: str, facts: object, arrays: Iterable[HostArray]) -> None:
        arrays = list(arrays)
        self.offsets[key] = self._file.seek(0, os.SEEK_END)
        self._file.write(
            json.dumps([facts, [(each.dtype.str, each.shape) for each in arrays]]).encode() + b"\n"
        )
        self._file.writelines(each.tobytes() for each in arrays)

    def get(self, key: str) -> tuple[Any, list[HostArray]]:
        self._file.seek(self.offsets[key])
        facts, layouts = json.loads(self._file.readline())
        arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
        for array in arrays:
            self._file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return facts, arrays


@contextmanager
def open_spool() -> Iterator[Spool]:
    with scratch_folder() as folder, (folder / "utterances").open("w+b") as file:
        yield Spool(file)
