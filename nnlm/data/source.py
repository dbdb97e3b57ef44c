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
from nnlm.data.speech.audio import Frontend, is_audio, prepare_audio
from nnlm.data.speech.kaldi import is_kaldi, prepare_kaldi
from nnlm.data.speech.targets import Targets
from nnlm.data.text.prepare import prepare_text
from nnlm.data.text.units import Units, UnitSettings
from nnlm.data.text.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.files import scratch_folder
from nnlm.hdf5 import is_hdf5, read_hdf5

Arrays: TypeAlias = Mapping[str, NDArray[Any] | Sequence[NDArray[Any]]]  # one sequence, or a list of them


def is_corpus(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".hdf") or is_hdf5(path)


def is_speech(path: Path) -> bool:
    return is_kaldi(path) or is_audio(path)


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
    data: str | PathLike[str] | Arrays,
    rule: VocabularyRule | None = None,
    units: Units | UnitSettings | None = None,
) -> Iterator[Corpus]:
    """Text is prepared into a temporary folder."""
    if isinstance(data, Mapping) or is_corpus(Path(data)):
        with _in_memory(data) if isinstance(data, Mapping) else Corpus(Path(data)) as corpus:
            yield corpus
        return
    with scratch_folder() as folder:
        prepare_text([Path(data)], Path(folder, "text.h5"), rule or VocabularyRule(), units=units)
        with Corpus(Path(folder, "text.h5")) as corpus:
            yield corpus


@contextmanager
def open_speech(
    path: Path, frontend: str | None, allow_pipes: bool, targets: Targets | None
) -> Iterator[Corpus]:
    """Recordings or Kaldi features, prepared into a temporary folder."""
    with scratch_folder() as folder:
        prepared = Path(folder, "features.h5")
        if is_kaldi(path):
            prepare_kaldi([path], prepared, targets=targets, allow_pipes=allow_pipes)
        elif not path.exists():
            raise InputError(f"{path} does not exist; check the path")
        elif not is_audio(path):
            raise InputError(f"{path}: this model reads features; make a corpus with `nnlm prepare`")
        elif frontend is None:
            raise InputError(
                f"{path}: the model's features were not made by `nnlm prepare audio`; give features"
            )
        else:
            settings = Frontend.model_validate_json(frontend)
            prepare_audio([path], prepared, settings, targets=targets, allow_pipes=allow_pipes)
        with Corpus(path, read_hdf5(prepared, "corpus")) as corpus:
            yield corpus
