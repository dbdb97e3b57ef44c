"""Finding the files of targets, and reading those of alignments."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.hdf5_layouts import returnn_alignments
from nnlm.errors import InputError
from nnlm.formats.ark import read_archive, read_entry, read_integers
from nnlm.formats.kaldi_tables import is_command, open_input, read_script, split_specifier
from nnlm.formats.problems import Problems
from nnlm.formats.text import STDIN, display_name
from nnlm.hdf5 import is_hdf5, read_hdf5, reading

KeyedIds: TypeAlias = tuple[str, str, NDArray[np.int32] | None]  # key, where, and ids unless they are bad


def find_table_files(path: Path) -> list[Path]:
    """The path itself or, if there is no such file, those that match it as a pattern: `ali.*.gz`."""
    location = split_specifier(path)[1]
    if location == STDIN or is_command(location) or Path(location).exists():
        return [path]
    prefix = str(path).rpartition(location)[0]
    if matches := sorted(glob.glob(location)):  # noqa: PTH207 (the pattern may be absolute)
        return [Path(prefix + match) for match in matches]
    raise InputError(f"{location} does not exist; check the path")


def read_alignments(path: Path, problems: Problems, allow_pipes: bool, scratch: Path) -> Iterator[KeyedIds]:
    kind, location = split_specifier(path)
    if is_hdf5(path):
        with read_hdf5(path, "alignment file") as file, reading(str(path)):
            yield from ((key, location, ids) for key, ids in returnn_alignments(file, path))
    elif kind == "scp":
        for entry in read_script(location, allow_pipes):
            ids = None
            with problems.noting(entry.key, entry.where):
                ids = read_entry(entry, read_integers, allow_pipes, scratch)
            yield entry.key, entry.where, ids
    else:
        with open_input(location, allow_pipes, scratch) as archive:
            yield from read_archive(archive, display_name(Path(location)), read_integers, problems)
