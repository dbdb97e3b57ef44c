"""Kaldi's text tables of `key value` lines, and the files or commands that their values name."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple

from nnlm.errors import InputError, option
from nnlm.files import READ_ERRORS, format_suffix, open_bytes
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import STDIN, display_name, each_line
from nnlm.outputs import KALDI_SPECIFIER, note_input


class TableEntry(NamedTuple):
    key: str
    value: str
    where: str

    def words(self) -> list[str]:
        return [word.decode() for word in self.value.encode().split()]  # at ASCII whitespace only


def read_table(path: Path, name: str | None = None) -> Iterator[TableEntry]:
    """Blank lines are skipped. `name` is for messages, where the file is a temporary copy."""
    name = name or display_name(path)
    is_empty = True
    for number, line in enumerate(each_line(path), 1):
        if fields := line.encode().strip().split(maxsplit=1):
            is_empty = False
            yield TableEntry(fields[0].decode(), b"".join(fields[1:]).decode(), f"{name}, line {number}")
    if is_empty:
        raise InputError(f"{name} is empty; give a line for each utterance, starting with its key")


def find_table(folder: Path, name: str) -> Path | None:
    candidates = (folder / f"{name}{suffix}" for suffix in ("", ".gz", ".xz"))
    return next((path for path in candidates if path.exists() or path.is_symlink()), None)


def read_keyed(path: Path) -> dict[str, TableEntry]:
    entries: dict[str, TableEntry] = {}
    for entry in read_table(path):
        if (first := entries.setdefault(entry.key, entry)) is not entry:
            raise InputError(
                f"{entry.where}: the key {entry.key!r:.100} is also at {first.where}; keep one of them"
            )
    return entries


def require_keys(origins: Mapping[str, str], present: Mapping[str, object], path: Path) -> None:
    """`origins` says where each required key was seen."""
    if missing := [key for key in origins if key not in present]:
        others = f", nor are {len(missing) - 1:,} more" if missing[1:] else ""
        raise InputError(
            f"{origins[missing[0]]}: {missing[0]!r:.100} is not in {path}{others}; both need the same keys"
        )


def split_specifier(path: Path) -> tuple[str | None, str]:
    """`ark,t:x` gives ("ark", "x"). Without a prefix, the suffix tells the kind if it can."""
    if match := KALDI_SPECIFIER.fullmatch(str(path)):
        return "scp" if "scp" in match[1] else "ark", match[2].strip()
    return {".ark": "ark", ".scp": "scp"}.get(format_suffix(path)), str(path)


def without_range(location: str) -> str:
    return re.sub(r"\[[\d:, ]*\]$", "", location)


def split_offset(location: str) -> tuple[str, int | None]:
    """`wav.ark:6` gives ("wav.ark", 6)."""
    match = re.fullmatch(r"(.*[^|]):(\d{1,18})", location, re.ASCII)
    return (match[1], int(match[2])) if match else (location, None)


def is_command(location: str) -> bool:
    return location.endswith("|")


def check_command(location: str, where: str, allow_pipes: bool) -> None:
    if is_command(location) and not allow_pipes:
        raise InputError(
            f"{where}: {location!r:.200} is a shell command; "
            f"give {option('allow_pipes')} if you trust its source"
        )


def refuse_command(location: str, kind: str) -> None:
    """Refuse a command in a place where none is ever run. `kind` is "ark" or "scp"."""
    if is_command(location):
        raise InputError(
            f"{location!r:.200} is a command; pipe its output into nnlm, and give {kind}:- instead"
        )


def note_locations(locations: Iterable[str]) -> None:
    """What a list names is an input even if it is left out later, and so never opened."""
    for file in {split_offset(without_range(location))[0] for location in locations}:
        if file != STDIN:
            note_input(file)


def read_script(location: str, allow_pipes: bool, name: str | None = None) -> list[TableEntry]:
    """Read an scp file's entries. Commands are refused here, before any work is done."""
    refuse_command(location, "scp")
    entries = list(read_table(Path(location), name))
    for entry in entries:
        check_command(entry.value, entry.where, allow_pipes)
    note_locations(entry.value for entry in entries)
    return entries


def open_location(location: str, allow_pipes: bool, scratch: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file, or a command's output, which waits in the folder `scratch` so that it can be sought."""
    check_command(location, "an input", allow_pipes)
    if is_command(location):
        return _run(location[:-1], scratch)
    if not location or "\0" in location:
        raise BadUtterance("no file is named; write lines of 'key path'")
    path = Path(location)
    note_input(path)
    try:
        return open_bytes(path)
    except OSError as error:
        hint = "" if path.is_absolute() else f"; paths are relative to the working directory, {Path.cwd()}"
        raise BadUtterance(f"cannot read {location!r:.300}: {error.strerror}{hint}") from None


def open_input(location: str, allow_pipes: bool, scratch: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a location that the user typed, where `-` is standard input."""
    if location != STDIN:
        return open_location(location, allow_pipes, scratch)
    note_input(STDIN)
    return nullcontext(sys.stdin.buffer)


def peek(location: str, size: int, offset: int = 0) -> bytes:
    """Return some bytes to tell a format by: none of a stream, or of a file that can't be read."""
    with suppress(BadUtterance, *READ_ERRORS):
        if Path(location).is_file() and not is_command(location):
            with open_location(location, False, Path()) as file:
                file.seek(offset)
                return file.read(size)
    return b""


@contextmanager
def _run(command: str, scratch: Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=scratch) as output:
        result = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE
        )
        if result.returncode:
            said = " ".join(result.stderr.decode(errors="replace").split())[-300:]
            raise BadUtterance(f"{command.strip()!r} failed with status {result.returncode}: {said}")
        output.seek(0)
        yield output
