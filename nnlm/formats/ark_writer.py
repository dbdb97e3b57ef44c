"""Writing Kaldi's tables, under the names that Kaldi's own programs take, such as `ark,scp:x.ark,x.scp`."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, final

from numpy.typing import NDArray

from nnlm.errors import InputError
from nnlm.files import is_compressed
from nnlm.outputs import KALDI_SPECIFIER, is_stream, open_output

_OPTIONS = {"ark", "scp", "t", "b", "f", "nf", "p"}  # the last three need no action


class Destination(NamedTuple):
    path: Path
    is_table: bool = False  # whether it was named by a specifier
    text: bool = False
    script: Path | None = None  # the scp that indexes the archive


def parse_destination(given: Path) -> Destination:
    if not (match := KALDI_SPECIFIER.fullmatch(str(given))):
        return Destination(given)
    options = match[1].split(",")
    kinds = [option for option in options if option in ("ark", "scp")]
    names = [name.strip() for name in match[2].split(",", len(kinds) - 1)]
    if not _OPTIONS.issuperset(options) or kinds not in (["ark"], ["ark", "scp"]):
        raise InputError(f"cannot write to {given}; give ark:FILE, ark,t:FILE or ark,scp:FILE,SCP")
    if len(names) != len(kinds) or not all(names):
        raise InputError(f"{given} lacks a file name; give ark:FILE, ark,t:FILE or ark,scp:FILE,SCP")
    path, script = Path(names[0]), Path(names[1]) if names[1:] else None
    if script and (is_stream(path) or is_compressed(path) or path.resolve() == script.resolve()):
        raise InputError(f"{given}: an scp points into its archive, so that must be a plain file of its own")
    return Destination(path, True, "t" in options, script)


@final
class MatrixWriter:
    """Float matrices. Kaldi's own writer is not used, so that no matrix need be held whole."""

    def __init__(self, destination: Destination, archive: IO[bytes], script: IO[bytes] | None) -> None:
        self._destination, self._archive, self._script = destination, archive, script

    def write(self, key: str, shape: tuple[int, int], blocks: Iterable[NDArray[Any]]) -> None:
        """`blocks` are the matrix's rows, some at a time."""
        archive, (rows, columns) = self._archive, shape
        archive.write(key.encode() + b" ")
        if self._script:
            self._script.write(b"%s %s:%d\n" % (key.encode(), bytes(self._destination.path), archive.tell()))
        if self._destination.text:
            archive.write(b" [")
            for block in blocks:
                archive.writelines(f"\n  {' '.join(row)}".encode() for row in block.astype("f4").astype(str))
            archive.write(b" ]\n")
        else:
            archive.write(b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns if rows else 0))
            archive.writelines(block.astype("<f4").tobytes() for block in blocks)
        archive.flush()  # a decoder at the other end of a pipe can start


@contextmanager
def open_matrices(destination: Destination, allow_pipes: bool = False) -> Iterator[MatrixWriter]:
    with ExitStack() as stack:  # the archive is finished first, so that no scp points into nothing
        script = (
            stack.enter_context(open_output(destination.script, allow_pipes)) if destination.script else None
        )
        yield MatrixWriter(
            destination, stack.enter_context(open_output(destination.path, allow_pipes)), script
        )
