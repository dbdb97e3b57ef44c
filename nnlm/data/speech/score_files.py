"""Another recognizer's output: a matrix of scores for each utterance."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus
from nnlm.data.speech.hdf5_layouts import holds_foreign_features
from nnlm.data.speech.sources import SourceKind, open_sources, read_matrices
from nnlm.errors import InputError, option
from nnlm.files import READ_ERRORS, scratch_folder
from nnlm.formats.problems import Problems
from nnlm.outputs import note_input

Matrices: TypeAlias = Iterator[tuple[str, str, NDArray[Any]]]  # a key, where it is, and its matrix

_NPZ_DAMAGE = (
    *READ_ERRORS,
    zipfile.BadZipFile,
    ValueError,
    RuntimeError,
    MemoryError,
    TokenError,
    SyntaxError,
)


def read_scores(paths: Sequence[Path], problems: Problems, allow_pipes: bool) -> Matrices:
    """Read matrices from .npz, Kaldi's ark and scp, or HDF5. Those that cannot be read go to `problems`."""
    for path in paths:
        if path.suffix.lower() == ".npz":
            yield from _npz(path, problems)
            continue
        if path.suffix.lower() == ".npy":
            raise InputError(
                f"{path} holds an array without a key; save it with numpy.savez(FILE, KEY=scores)"
            )
        with open_sources([path], "features", allow_pipes) as (source,), scratch_folder() as scratch:
            if not source.kind.is_features:
                raise InputError(
                    f"{source.name} holds no scores; with {option('tokens')}, give .npz, ark, scp or HDF5"
                )
            if source.kind is SourceKind.FEATURE_HDF5 and not holds_foreign_features(Path(source.location)):
                yield from _predictions(Path(source.location))
            else:
                found = read_matrices(source, problems, allow_pipes, scratch)
                yield from ((key, where, matrix) for key, where, matrix in found if matrix is not None)


def _npz(path: Path, problems: Problems) -> Matrices:
    note_input(path)
    try:
        archive = zipfile.ZipFile(path)
    except _NPZ_DAMAGE as error:
        cause = getattr(error, "strerror", None) or "it is truncated, or not what numpy.savez writes"
        raise InputError(f"cannot read {path}: {cause}") from None
    with archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            try:
                with archive.open(member) as file:
                    matrix = np.lib.format.read_array(file, allow_pickle=False)
            except _NPZ_DAMAGE as error:
                problems.add(key, str(path), f"damaged, or not an array of numbers ({error!s:.100})")
            else:
                yield key, str(path), matrix


def _predictions(path: Path) -> Matrices:
    """Read a corpus such as `nnlm predict` writes."""
    with Corpus(path) as corpus:
        streams = [stream for stream in corpus.streams.values() if stream.width]
        if len(streams) != 1:
            raise InputError(
                f"{path} has {len(streams)} streams of numbers; give a file with only the scores"
            )
        keys = chain(corpus.keys() or (), map(str, range(corpus.sequences)))
        for key, (start, stop) in zip(keys, pairwise(streams[0].offsets.tolist()), strict=False):
            yield key, str(path), streams[0].take(np.arange(start, stop))
