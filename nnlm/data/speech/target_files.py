"""Finding the files of targets, matching their keys with the audio's, and reading alignments."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnlm.data.speech.hdf5_layouts import returnn_alignments
from nnlm.data.speech.sound import AUDIO_SUFFIXES
from nnlm.errors import InputError
from nnlm.formats.ark import read_archive, read_entry, read_integers
from nnlm.formats.kaldi_tables import is_command, open_input, read_script, split_specifier
from nnlm.formats.problems import Problems
from nnlm.formats.text import STDIN, display_name
from nnlm.hdf5 import is_hdf5, read_hdf5, reading

KeyedIds: TypeAlias = tuple[str, str, NDArray[np.int32] | None]  # key, where, and ids unless they are bad

_MOST_FOLDERS = 8


def find_table_files(path: Path) -> list[Path]:
    """The path itself or, if there is no such file, those that match it as a pattern: `ali.*.gz`."""
    location = split_specifier(path)[1]
    if location and Path(location).is_dir():
        raise InputError(f"{location} is a folder; give its files as a pattern in quotes: '{location}/*.txt'")
    if location == STDIN or is_command(location) or Path(location).exists():
        return [path]
    prefix = str(path).rpartition(location)[0]
    if matches := sorted(glob.glob(location)):  # noqa: PTH207 (the pattern may be absolute)
        return [Path(prefix + match) for match in matches]
    raise InputError(f"{location} does not exist; check the path")


def plain_files(paths: Sequence[Path]) -> Iterator[Path]:
    return (Path(split_specifier(file)[1]) for path in paths for file in find_table_files(path))


def keys_meant_by(given: str) -> Iterator[str]:
    """The likeliest first. A table may name a file with its suffix and its folders, which its key lacks."""
    yield given
    if given.lower().endswith(AUDIO_SUFFIXES):
        parts = given.replace("\\", "/").split("/")[-_MOST_FOLDERS:]
        for first in range(len(parts)):
            yield (name := "/".join(parts[first:]))
            yield name.rpartition(".")[0]


def match_keys(given: Iterable[str], keys: Collection[str], name: str) -> dict[str, str]:
    """Which of the audio's `keys` each key of the table `name` means, for those that mean one."""
    spellings, matches, folders = list(given), {}, dict[str, str]()
    for spelling in spellings:
        if key := next((each for each in keys_meant_by(spelling) if each in keys), None):
            matches[spelling] = key
            if re.search(r"[/\\]", spelling) and folders.setdefault(key, spelling) != spelling:
                raise InputError(
                    f"{name}: {folders[key]!r:.80} and {spelling!r:.80} could both be the recording {key!r}; "
                    "give both recordings, or remove one's lines"
                )
    if keys and not matches:
        raise InputError(
            f"{name} has keys like {spellings[0]!r:.80}, but the audio has only others, like "
            f"{min(keys)!r:.80}; a recording's key is its name less the suffix, "
            "and so is that of a file of regions without keys"
        )
    return matches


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
