"""The one way to open what a user names as an output: a file, a stream or a command, but never an input."""

import hashlib
import os
import re
import stat
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeAlias

from nnlm.errors import InputError, RunError, option
from nnlm.files import atomic_write, compressing, format_suffix, is_compressed

STDOUT = Path("-")
KALDI_SPECIFIER = re.compile(r"((?:[a-z]{1,3},)*(?:ark|scp)(?:,[a-z]{1,3})*):(.*)", re.DOTALL)

_MOST_LINKS = 40
_RECORD = ".nnlm-files"  # in an output folder: the digest and name of each file that nnlm wrote there

_FileId: TypeAlias = tuple[int, int]

HDF5 = ".h5", ".hdf5", ".hdf"

# Those by which a program chooses its reader. Others, such as .bin or .ckpt, promise nothing.
_KNOWN = frozenset(
    (
        *HDF5,
        *(".onnx", ".ort", ".safetensors", ".tflite", ".pt", ".pth", ".pb", ".gguf", ".vec", ".arpa"),
        *(".npy", ".npz", ".pkl", ".mat", ".ark", ".scp", ".slf", ".fst", ".ctm", ".rttm"),
        *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".xlsx", ".parquet", ".zip", ".bz2", ".zst"),
    )
)


@dataclass
class _Ledger:
    """The regular files that a command reads and writes. Outputs have the names that the user gave them."""

    inputs: set[_FileId] = field(default_factory=set)
    outputs: dict[_FileId, object] = field(default_factory=dict)


# A job's own threads must run in a copy of its context, so that they see this too.
_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """Within this block no file can be both an input and an output, whichever is opened first."""
    outer = _ledger.get()
    try:
        _ledger.set(outer or _Ledger())
        yield
    finally:
        if outer is None:  # after Ctrl-C, an inner block may end later than the outer one
            _ledger.set(None)


def _file_id(source: "os.PathLike[str] | str | IO[Any]") -> _FileId | None:
    with suppress(OSError, ValueError, AttributeError):  # there is no such file, or the stream is closed
        status = os.stat(source if isinstance(source, str | os.PathLike) else source.fileno())  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def _both(output: object) -> InputError:
    name = "standard output" if output == STDOUT else output
    return InputError(f"{name} is also an input, and would be replaced; give the output another name")


def note_input(path: Path | str) -> None:
    """Every reader calls this before it opens a file. `-` is standard input."""
    if (ledger := _ledger.get()) and (file := _file_id(sys.stdin if str(path) == "-" else path)):
        if file in ledger.outputs:
            raise _both(ledger.outputs[file])
        ledger.inputs.add(file)


def note_output(path: Path) -> None:
    """`open_output` does this itself. Call it earlier to refuse before any long work."""
    if (ledger := _ledger.get()) and (file := _file_id(sys.stdout if path == STDOUT else path)):
        if file in ledger.inputs:
            raise _both(path)
        ledger.outputs[file] = path


def _descriptor(path: Path) -> int | None:
    """The open descriptor that a name such as /dev/stdout stands for."""
    if path == STDOUT:
        return 1
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_command(path: Path) -> bool:
    return str(path).startswith("|")


def is_stdout(path: Path) -> bool:
    return _descriptor(path) == 1


def is_stream(path: Path) -> bool:
    """Whether it is written as it comes, and can be neither sought nor replaced."""
    if _is_command(path) or _descriptor(path) is not None:
        return True
    return path.exists() and not path.is_file() and not path.is_dir()


def choose_format(output: Path, given: str | None, formats: Mapping[str, str], streamed: str) -> str:
    """Return the given format, or the suffix's. A stream without such a suffix takes `streamed`."""
    if chosen := given or formats.get(format_suffix(output)):
        return chosen
    if not is_stream(output):
        raise InputError(
            f"{output}: its suffix names no format; use {', '.join(formats)}, or give {option('format')}"
        )
    return streamed


def _refuse_specifier(path: Path) -> None:
    if KALDI_SPECIFIER.fullmatch(str(path)):
        raise InputError(f"{path} names a Kaldi table, which this output is not; give a plain file name")


def check_hdf5_output(path: Path) -> None:
    """HDF5 is written out of order, so it needs a real file."""
    _refuse_specifier(path)
    if is_stream(path):
        name = "standard output" if path == STDOUT else f"the stream {path}"
        raise InputError(f"HDF5 can't be written to {name}; give the name of a file")
    if is_compressed(path):
        raise InputError(f"{path}: nothing could read HDF5 inside {path.suffix}; leave that suffix out")
    note_output(path)


@contextmanager
def _command_input(command: str) -> Iterator[IO[bytes]]:
    process = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE)
    assert process.stdin
    try:
        with process.stdin:
            yield process.stdin
    except BrokenPipeError:
        if not process.wait():
            raise
    finally:
        process.wait()
    if process.returncode:
        raise RunError(f"{command.strip()!r} failed with status {process.returncode}")


def _open_target(path: Path, allow_pipes: bool) -> AbstractContextManager[IO[bytes]]:
    if _is_command(path):
        if not allow_pipes:
            raise InputError(
                f"{str(path)!r} is a shell command; write to - and pipe that into it, "
                f"or give predict's {option('allow_pipes')}"
            )
        return _command_input(str(path)[1:])
    if is_stdout(path):
        return nullcontext(sys.stdout.buffer)
    if not is_stream(path):
        return atomic_write(path)
    try:
        descriptor = _descriptor(path)  # opening its name anew would empty a file behind it
        return path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def open_output(path: Path, allow_pipes: bool = False) -> Iterator[IO[bytes]]:
    """A file appears only if the block succeeds. `-` is standard output, and .gz or .xz compresses."""
    _refuse_specifier(path)
    note_output(path)
    with ExitStack() as stack:
        file = stack.enter_context(_open_target(path, allow_pipes))
        stack.callback(file.flush)
        if is_compressed(path) and not _is_command(path):
            file = stack.enter_context(compressing(file, path))
        yield file


def _record_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"  " + os.fsencode(path.name)


def _written_here(folder: Path) -> set[str]:
    """The files that an earlier `open_folder` wrote, and that nobody has changed since."""
    if not (folder / _RECORD).is_file():
        return set()
    try:
        lines = set((folder / _RECORD).read_bytes().splitlines())
        names = {os.fsdecode(line.partition(b"  ")[2]) for line in lines}
        listed = [path for path in folder.iterdir() if path.name in names and path.is_file()]
        return {path.name for path in listed if _record_line(path) in lines}
    except OSError as error:
        raise RunError(f"cannot read {error.filename}: {error.strerror}") from None


@contextmanager
def open_folder(folder: Path, names: Collection[str]) -> Iterator[dict[str, IO[bytes]]]:
    """Open these files of an output folder, in which only what nnlm wrote may be replaced.

    If the block succeeds they appear, and what else nnlm wrote there goes, since it would not match them.
    """
    _refuse_specifier(folder)
    if is_stream(folder) or folder.is_file():
        raise InputError(f"{folder} is not a folder; give the name of one")
    earlier = _written_here(folder)
    for name in names:
        if name not in earlier and os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} would be replaced, and is not as nnlm wrote it; "
                "give another folder, or delete that file"
            )
    with ExitStack() as stack:
        yield {name: stack.enter_context(open_output(folder / name)) for name in names}
    kept = set(names)
    for name in (earlier - kept) & _written_here(folder):
        if (ledger := _ledger.get()) and _file_id(folder / name) in ledger.inputs:
            kept.add(name)
        else:
            (folder / name).unlink()
    with atomic_write(folder / _RECORD) as record:
        record.writelines(_record_line(folder / name) + b"\n" for name in sorted(kept))


def check_suffix(path: Path, content: str, *own: str) -> None:
    """`own` are the suffixes that suit the content, the usual one first."""
    note_output(path)
    suffix = format_suffix(path)
    if suffix in _KNOWN and suffix not in own and not is_stream(path):
        raise InputError(
            f"{path} would hold {content}, which {suffix} does not stand for; end it in {own[0]}"
        )
