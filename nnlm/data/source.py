"""Data as the user names it: a corpus, text to be prepared, or arrays."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus
from nnlm.data.text.prepare import write_text_corpus
from nnlm.data.text.units import Units, UnitSettings
from nnlm.data.text.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.files import scratch_folder
from nnlm.hdf5 import is_hdf5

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
def open_data(
    data: str | PathLike[str] | list[Path] | Arrays,
    rule: VocabularyRule | None = None,
    units: Units | UnitSettings | None = None,
) -> Iterator[Corpus]:
    """Text, which may be several files, is prepared into a temporary folder. A `rule` is for training."""
    if isinstance(data, Mapping):
        with _in_memory(data) as corpus:
            yield corpus
        return
    paths = data if isinstance(data, list) else [Path(data)]
    if corpora := list(filter(is_corpus, paths)):
        if len(paths) > 1:
            raise InputError(
                f"{corpora[0]} is a corpus, which can't be joined with other data; give it alone"
            )
        with Corpus(paths[0]) as corpus:
            yield corpus
        return
    with scratch_folder() as folder:
        write_text_corpus(
            paths, Path(folder, "text.h5"), rule or VocabularyRule(), {}, units, rule is not None
        )
        with Corpus(Path(folder, "text.h5")) as corpus:
            yield corpus
