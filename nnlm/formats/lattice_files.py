"""Telling which lattices a name stands for, and reading them one at a time."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

from nnlm.errors import InputError, option
from nnlm.files import READ_ERRORS, format_suffix, uncompressed
from nnlm.formats.kaldi_tables import (
    open_input,
    peek,
    read_table,
    refuse_command,
    split_offset,
    split_specifier,
)
from nnlm.formats.lattice import FST_MARK, Lattice, read_archive, read_lattice
from nnlm.formats.slf import read_slf
from nnlm.formats.text import STDIN, display_name, split_words

_SLF_SUFFIXES = (".slf", ".lat")
_KALDI_JOB = re.compile(r"lat\.\d+(\.gz)?")  # as a decoding folder has them
_HEAD_BYTES = 1 << 12
_KALDI_START = re.compile(
    rb"\s*\S+( (\0B)?" + FST_MARK + rb"|[ \t]*[\r\n](\s*\S+[ \t]*[\r\n])*\s*\d+[ \t]+[\d-])"
)
_SLF_START = re.compile(rb"(?m)^\s*(VERSION=|I=\d|J=\d|N=\d+\s+L=\d|NODES=\d)")


def _open(location: str) -> AbstractContextManager[IO[bytes]]:
    refuse_command(location, "ark")
    return open_input(location, False, Path())


def _lattice_files(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if not (file.name.startswith(".") or file.is_dir()))
    jobs = [file for file in files if _KALDI_JOB.fullmatch(file.name)]
    return jobs or [file for file in files if format_suffix(file) in _SLF_SUFFIXES]


def _check_jobs(folder: Path) -> None:
    """A decoding folder says in `num_jobs` how many archives it should have."""
    jobs = {int(file.name.split(".")[1]) for file in folder.glob("lat.*") if _KALDI_JOB.fullmatch(file.name)}
    if not jobs or not (stated := peek(str(folder / "num_jobs"), _HEAD_BYTES).strip()).isdigit():
        return
    count = int(stated)
    if missing := next((job for job in range(1, count + 1) if job not in jobs), None):
        raise InputError(
            f"{folder} has {count} jobs by its num_jobs, but no lat.{missing}.gz; decode that job"
        )
    if max(jobs) > count:
        raise InputError(
            f"{folder} has {count} jobs by its num_jobs, so lat.{max(jobs)}.gz is of another run; remove it"
        )


def holds_lattices(path: Path) -> bool:
    """Tell whether a file or folder holds lattices, as opposed to n-best lists."""
    if path.is_dir():
        return not any(path.glob("ac_cost*")) and bool(_lattice_files(path))
    if split_specifier(path)[0] or format_suffix(path) in _SLF_SUFFIXES or _KALDI_JOB.fullmatch(path.name):
        return True
    head = peek(str(path), _HEAD_BYTES)
    return bool(_KALDI_START.match(head) or _SLF_START.search(head))


def read_lattices(path: Path, words: Mapping[int, str] | None) -> Iterator[Lattice]:
    """`words` is the symbol table, which Kaldi's lattices need."""
    seen: set[str] = set()
    _check_jobs(path)
    for source in _lattice_files(path) if path.is_dir() else [path]:
        for lattice in _read_source(source, words):
            if lattice.key in seen:
                raise InputError(f"{lattice.where}: there is an earlier lattice for this utterance; keep one")
            seen.add(lattice.key)
            yield lattice
    if not seen:
        raise InputError(f"{path} has no lattices; give a Kaldi archive, or a folder of .slf or .lat files")


def _read_source(path: Path, words: Mapping[int, str] | None) -> Iterator[Lattice]:
    kind, location = split_specifier(path)
    if not (kind or location == STDIN or path.exists()):
        raise InputError(f"{path} does not exist; check the path")
    head = peek(str(path), _HEAD_BYTES)
    named_slf = format_suffix(path) in _SLF_SUFFIXES
    if not (kind or _KALDI_START.match(head)) and (_SLF_START.search(head) or (named_slf and path.is_file())):
        key = uncompressed(path).stem if named_slf else uncompressed(path).name
        if split_words(key) != [key]:
            raise InputError(f"{path}: its name is the utterance's id, so must be one word; rename it")
        yield read_slf(path, key)
    elif words is None:
        raise InputError(
            f"{path}: a Kaldi lattice holds word ids; give their table with {option('words', 'words.txt')}"
        )
    elif kind == "scp":
        yield from _read_script(Path(location), words)
    else:
        with _open(location) as file:
            yield from read_archive(file, display_name(Path(location)), words)


def _read_script(path: Path, words: Mapping[int, str]) -> Iterator[Lattice]:
    for entry in read_table(path):
        location, offset = split_offset(entry.value)
        with _open(location) as file:
            with suppress(*READ_ERRORS):  # reading then fails too, and names the lattice
                file.seek(offset or 0)
            yield read_lattice(file, entry.key, location, words)
