"""Data as the user names it: a corpus, text to be prepared, or arrays."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus import Corpus
from nnlm.data.prepare_text import prepare_text
from nnlm.data.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.files import is_hdf5

Arrays: TypeAlias = Mapping[str, NDArray[Any] | Sequence[NDArray[Any]]]  # one sequence, or a list of them


def is_corpus(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".hdf") or is_hdf5(path)


def _in_memory(arrays: Arrays) -> Corpus:
    file = h5py.File(io.BytesIO(), "w")
    for name, given in arrays.items():
        sequences = [given] if isinstance(given, np.ndarray) else given
        try:
            file[f"{name}/data"] = np.concatenate(sequences)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"stream '{name}': give an array, or a list of arrays, of numbers ({error})"
            ) from None
        file[f"{name}/offsets"] = np.cumsum([0, *map(len, sequences)])
    return Corpus(Path("the data"), file)


@contextmanager
def open_data(data: str | PathLike[str] | Arrays, rule: VocabularyRule | None = None) -> Iterator[Corpus]:
    """Text is prepared into a temporary folder."""
    if isinstance(data, Mapping) or is_corpus(Path(data)):
        with _in_memory(data) if isinstance(data, Mapping) else Corpus(Path(data)) as corpus:
            yield corpus
        return
    with tempfile.TemporaryDirectory(prefix="nnlm-") as folder:
        prepare_text([Path(data)], Path(folder, "text.h5"), rule or VocabularyRule())
        with Corpus(Path(folder, "text.h5")) as corpus:
            yield corpus
