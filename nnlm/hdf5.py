"""Writing HDF5 so that damage shows, and opening only what can be trusted."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

from nnlm.errors import InputError
from nnlm.files import atomic_path
from nnlm.hdf5_guards import ErrorKeepingFile, HeapCheckingFile, keeping_interrupts

CHECKSUM = "nnlm_crc32"  # the attribute with a dataset's; after "NAME.", with that of the attribute NAME
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CACHE_BYTES = 1 << 20  # for each dataset; HDF5 2 would fill eight times that with frames used once
_LAYOUT = "v110", "v110"  # the oldest in which all of HDF5's own structures carry checksums
_NUMBERS = h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.ENUM
_ENTRIES_AT_ONCE = 1 << 16


@contextmanager
def write_hdf5(path: Path) -> Iterator[h5py.File]:
    """An HDF5 file that replaces `path` if the block succeeds. Give its arrays `fletcher32`."""
    with atomic_path(path) as temporary, ErrorKeepingFile(temporary, "w+") as raw:
        try:
            with (
                keeping_interrupts(raw),
                h5py.File(raw, "w", libver=_LAYOUT, rdcc_nbytes=_CACHE_BYTES) as file,
            ):
                yield file
                for item in () if raw.error else list(_items(file, path)):
                    item.attrs.update({key: _checksum(item, key) for key in _unguarded(item)})
        finally:
            if raw.error:  # also the cause of whatever HDF5 raised on reading back the lost bytes
                raise raw.error


def is_hdf5(path: Path) -> bool:
    """Whether the file starts as HDF5 does, even if it is truncated."""
    try:
        if not Path(path).is_file():  # reading from a pipe would use up its first bytes
            return False
        with Path(path).open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def read_hdf5(path: Path, what: str) -> h5py.File:
    """Open read-only and without locks, which cluster file systems lack. `what` is for messages."""
    try:
        file = h5py.File(path, "r", locking=False, rdcc_nbytes=_CACHE_BYTES)
    except OSError as error:
        if is_hdf5(path):
            cause = f"it is truncated or damaged; copy or make it again. HDF5 says: {error}"
        elif error.errno:
            cause = f"{os.strerror(error.errno)}; check the path"
        else:
            cause = f"it is not an HDF5 file; give the path of a {what} (.h5)"
        raise InputError(f"cannot read the {what} {path}: {cause}") from None
    try:
        with reading(f"the {what} {path}"):
            _inspect(path)
    except BaseException:
        file.close()
        raise
    return file


def _inspect(path: Path) -> None:
    """Read every string once, where a damaged one can do no harm."""
    with HeapCheckingFile(path) as raw, h5py.File(raw, "r") as file:
        for item in _items(file, path):
            for key in _unguarded(item):
                found = None
                with suppress(OSError):  # it may only lack a compression filter, and never be needed
                    found = _checksum(item, key)
                if raw.damaged:
                    raise ValueError(f"the strings of '{item.name}' cannot be read")
                if key in item.attrs and item.attrs[key] != found:
                    raise ValueError(f"'{item.name}' fails its '{key}'; after an edit, delete that attribute")


@contextmanager
def reading(what: str, failure: type[InputError] = InputError) -> Iterator[None]:
    """h5py reports damage with whichever exception is nearest to HDF5's error code."""
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
    ) as error:
        cause = " ".join(str(error).split())[:200]
        raise failure(f"{what} is damaged ({cause}); copy or make it again") from error


def _items(file: h5py.File, path: Path) -> Iterator[Any]:
    """All groups and datasets. Data in other files is refused: if those are gone, HDF5 may give zeros."""
    links: list[tuple[bytes, int]] = [(b"/", h5py.h5l.TYPE_HARD)]
    file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
    for name, kind in links:
        item = file[name] if kind == h5py.h5l.TYPE_HARD else None
        spread = isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)
        if spread or kind == h5py.h5l.TYPE_EXTERNAL:
            shown = name.decode(errors="replace")
            raise InputError(
                f"{path}: '{shown}' is an external link or lies in another file; copy its data in"
            )
        if item is not None:
            yield item


def _unguarded(item: Any) -> list[str]:
    """Names for the checksums of what HDF5 has none for: strings and single numbers."""
    keys = [
        f"{name}.{CHECKSUM}"
        for name in item.attrs
        if isinstance(name, str) and _is_text(item.attrs.get_id(name))
    ]
    if isinstance(item, h5py.Dataset) and item.shape is not None:
        is_number = not item.shape and item.id.get_type().get_class() in _NUMBERS
        keys += [CHECKSUM] * (is_number or (item.ndim <= 1 and _is_text(item.id)))
    return keys


def _is_text(handle: Any) -> bool:
    kind = handle.get_type()
    return kind.get_class() == h5py.h5t.STRING and bool(kind.is_variable_str())


def _checksum(item: Any, key: str) -> int:
    if key != CHECKSUM:
        return zlib.crc32(str(item.attrs[key.rpartition(".")[0]]).encode(errors="surrogateescape"))
    if not item.shape:
        return zlib.crc32(item[()])
    total = 0
    for start in range(0, len(item), _ENTRIES_AT_ONCE):
        total = zlib.crc32(b"\0".join([*item[start : start + _ENTRIES_AT_ONCE], b""]), total)
    return total
