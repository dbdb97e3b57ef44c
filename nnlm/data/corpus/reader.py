"""Reading a corpus: an HDF5 file with a group for each stream. docs/reference/corpus.md gives the format."""

import hashlib
import json
import threading
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeAlias, final

import h5py
import numpy as np
from numpy.typing import NDArray

from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError
from nnlm.hdf5 import CHECKSUM, is_hdf5, read_hdf5, reading
from nnlm.outputs import HDF5

Indices: TypeAlias = NDArray[np.integer[Any]]

_SPARE_SLOTS = 0.25  # so that a shuffled window fits, though each call skips a few of its pages
_PAGES_A_READ = 64
_SAMPLES_A_READ = 1 << 18

VERSION = 3  # 2 had no cleaning and 1 fewer kinds of units; all are read in the same way
SAMPLES, OFFSETS = "audio_samples", "audio_offsets"  # the datasets of `Waveforms`
PAGE_BYTES = 1 << 14  # the least that is read for a frame
BUFFER_BYTES = 1 << 27  # the most that a stream keeps: a page for each of 8,192 streamed lanes
BLOCK_BYTES = 1 << 20  # what a pass over a stream reads at a time


@final
class PageCache:
    """A page is a run of `page_frames` frames. Lanes come back to theirs for many chunks, so pages are kept.

    There are a few more slots than one call has needed, so memory follows the batch and not the corpus.
    Training reads ahead while validation may read the same stream, so calls take turns.
    """

    def __init__(self, data: h5py.Dataset, page_frames: int, most_frames: int) -> None:
        self._data = data
        self._page_frames = page_frames
        self._most_slots = max(1, most_frames // page_frames)
        self._lock = threading.Lock()
        self._calls = 0
        self._make_slots(0)

    def take(self, indices: Indices) -> NDArray[Any]:
        page = indices // self._page_frames
        needed = np.flatnonzero(np.bincount(page))
        if len(needed) <= self._most_slots:
            return self._gather(indices, page, needed)
        frames = np.empty((len(indices), *self._data.shape[1:]), self._data.dtype)
        for first in range(0, len(needed), self._most_slots):
            group = needed[first : first + self._most_slots]
            inside = (group[0] <= page) & (page <= group[-1])
            frames[inside] = self._gather(indices[inside], page[inside], group)
        return frames

    def _make_slots(self, count: int) -> None:
        """All empty."""
        self._slots = np.empty((count, self._page_frames, *self._data.shape[1:]), self._data.dtype)
        self._page_in_slot = np.full(count, -1)
        self._last_used = np.zeros(count, np.int64)  # the number of the call

    def _gather(self, indices: Indices, page: Indices, needed: Indices) -> NDArray[Any]:
        """`page` is that of each index, and `needed` the distinct ones in order."""
        with self._lock:
            shift = np.empty(needed.max(initial=0) + 1, np.int64)  # from a page's frames to its slot's
            shift[needed] = (self._load(needed) - needed) * self._page_frames
            frames = self._slots.reshape(-1, *self._slots.shape[2:])
            return frames.take(indices + shift[page], axis=0)

    def _load(self, pages: Indices) -> Indices:
        """The slots of these pages. Those that are missing replace the ones unused for longest."""
        if len(pages) > len(self._slots):
            self._make_slots(min(int(len(pages) * (1 + _SPARE_SLOTS)), self._most_slots))
        self._calls += 1
        slots = np.full(len(pages), -1)
        _, found, their_slots = np.intersect1d(pages, self._page_in_slot, return_indices=True)
        slots[found] = their_slots
        self._last_used[their_slots] = self._calls

        missing = np.flatnonzero(slots < 0)
        slots[missing] = np.argsort(self._last_used, kind="stable")[: len(missing)]
        for first in range(0, len(missing), _PAGES_A_READ):
            group = missing[first : first + _PAGES_A_READ]
            self._slots[slots[group]] = self._read(pages[group])
            self._page_in_slot[slots[group]] = pages[group]
            self._last_used[slots[group]] = self._calls
        return slots

    def _read(self, pages: Indices) -> NDArray[Any]:
        """With one read for each run of neighbours. The end of the dataset's last page is left unset."""
        size = self._page_frames
        frames = np.empty((len(pages) * size, *self._slots.shape[2:]), self._slots.dtype)
        run_starts = np.flatnonzero(np.diff(pages, prepend=-2) > 1).tolist()
        for first, stop in pairwise([*run_starts, len(pages)]):
            start = int(pages[first]) * size
            run = self._data[start : start + (stop - first) * size]
            frames[first * size : first * size + len(run)] = run
        return frames.reshape(len(pages), *self._slots.shape[1:])


class Stream:
    """All sequences end to end: integers [frames], read as int64, or floats [frames, width]."""

    def __init__(self, group: h5py.Group, name: str, path: Path) -> None:
        self._where = f"{path}, stream '{name}'"
        self._data = self._numbers(group, "data")
        shape, stored = self._data.shape, self._data.dtype
        if len(shape) not in (1, 2) or 0 in shape[1:]:
            raise self._error(f"'data' has shape {shape}; store integers [frames] or floats [frames, width]")
        self._row_bytes: int = stored.itemsize * int(np.prod(shape[1:]))
        self.frames: int = shape[0]
        self.width: int | None = None
        if len(shape) == 2:
            self.width = shape[1]
        elif stored.kind == "f":
            self.width = 1
        self.dtype = np.dtype(np.int64) if self.width is None else np.result_type(stored, np.float32)
        self.offsets = self._read_offsets(group)
        self.vocabulary = self._read_vocabulary(group) if "vocabulary" in group else None
        self.columns = _strings(group["columns"], f"{self._where}: 'columns'") if "columns" in group else None
        if self.columns is not None and len(self.columns) != (self.width or 1):
            raise self._error(f"'columns' has {len(self.columns)} names; give one for each column of 'data'")
        frontend = group.attrs.get("frontend")  # JSON: how the features were made from audio
        self.frontend: str | None = None if frontend is None else _text(frontend)
        if self.frontend and not isinstance(json.loads(self.frontend), dict):
            raise self._error("its attribute 'frontend' is not a JSON object; remove it")
        self._lowest_id = 0 if name == "tokens" else -1  # a target of -1 means "don't care"
        self._pages = PageCache(
            self._data,
            page_frames=max(1, PAGE_BYTES // self._row_bytes),
            most_frames=BUFFER_BYTES // self._row_bytes,
        )

    @property
    def is_per_sequence(self) -> bool:
        return bool((np.diff(self.offsets) == 1).all())

    def take(self, indices: Indices) -> NDArray[Any]:
        """A new array of the frames at `indices`, which may be in any order."""
        with reading(self._where):
            frames = self._pages.take(indices)
        return self._checked(frames)

    def blocks(self) -> Iterator[NDArray[Any]]:
        """All frames in order, a bounded number at a time."""
        step = max(1, BLOCK_BYTES // self._row_bytes)
        for start in range(0, self.frames, step):
            with reading(self._where):
                block = self._data[start : start + step]
            yield self._checked(block)

    def _checked(self, frames: NDArray[Any]) -> NDArray[Any]:
        if self.vocabulary is not None and len(frames):
            for extreme in (int(frames.min()), int(frames.max())):
                if not self._lowest_id <= extreme < len(self.vocabulary):
                    raise self._error(
                        f"id {extreme} is out of range; ids count from 0, "
                        f"and the vocabulary has {len(self.vocabulary):,} entries"
                    )
        frames = frames.astype(self.dtype, copy=False)
        return frames if self.width is None else frames.reshape(-1, self.width)

    def _numbers(self, group: h5py.Group, name: str) -> h5py.Dataset:
        dataset = group.get(name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise self._error(f"no dataset '{name}'; each group of a corpus needs 'data' and 'offsets'")
        if dataset.dtype.kind not in "biuf":
            raise self._error(f"'{name}' holds {dataset.dtype} values; store integers or floats")
        return dataset

    def _read_offsets(self, group: h5py.Group) -> NDArray[np.int64]:
        """They are read whole only after their ends, as their length may be damaged."""
        stored = self._numbers(group, "offsets")
        if stored.ndim != 1 or not len(stored):
            problem = f"have shape {stored.shape}"
        elif stored[0] != 0 or stored[-1] != self.frames:
            problem = f"run from {stored[0]} to {stored[-1]}"
        elif (falls := (stored := stored[()])[1:] < stored[:-1]).any():
            problem = f"fall after entry {falls.argmax()}"
        elif stored.dtype.kind == "f" and (stored != np.floor(stored)).any():
            problem = "are not whole numbers"
        else:
            return np.asarray(stored, np.int64)
        raise self._error(
            f"'offsets' {problem}; store 0, then where each sequence ends, the last at {self.frames}"
        )

    def _read_vocabulary(self, group: h5py.Group) -> list[str]:
        if self.width is not None:
            raise self._error("it has a vocabulary, so store its 'data' as integers [frames]")
        words = _strings(group["vocabulary"], f"{self._where}: 'vocabulary'")
        if (word := repeated_word(words)) is not None:
            raise self._error(f"the vocabulary repeats {word!r}; list each word once")
        return words

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._where}: {message}")


@final
class Waveforms:
    """Recordings' samples, end to end. They are not a stream, so only augmentation sees them.

    Only their offsets are held in memory.
    """

    def __init__(self, file: h5py.File, path: Path) -> None:
        self._where = f"{path}: '{SAMPLES}'"
        with reading(self._where):
            self._samples, self._offsets = file[SAMPLES], np.asarray(file[OFFSETS], np.int64)
            self.lengths: NDArray[np.int64] = np.diff(self._offsets)
            fits = self._offsets[0] == 0 and self._samples.shape == (self._offsets[-1],)
            if not fits or (self.lengths <= 0).any() or self._samples.dtype.kind not in "if":
                raise InputError(f"{self._where} does not go with '{OFFSETS}'; prepare it again")

    def read(self, recording: int, first: int, stop: int) -> NDArray[np.float32]:
        """As far as the recording goes, and on the scale on which it is stored."""
        start, end = self._offsets[recording : recording + 2].tolist()
        with reading(self._where):
            stored = self._samples[start + first : min(start + stop, end)]
        return np.asarray(stored, np.float32)

    def digest(self) -> str:
        digest = hashlib.sha256(self._offsets.astype("<i8").data)
        with reading(self._where):
            for start in range(0, len(self._samples), _SAMPLES_A_READ):
                digest.update(self._samples[start : start + _SAMPLES_A_READ].data)
        return digest.hexdigest()


class Corpus:
    """A context manager. Only offsets, vocabularies and the pages last read are held in memory."""

    def __init__(self, path: Path, file: h5py.File | None = None) -> None:
        self.path = Path(path)
        self._file = file or read_hdf5(path, "corpus")
        try:
            with reading(str(path)):
                self.attributes = self._read_attributes()
                self.streams = {
                    name: Stream(self._file[name], name, self.path)
                    for name in sorted(self._file)
                    if isinstance(self._file[name], h5py.Group)
                }
                self.sequences = self._count_sequences()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def keys(self) -> list[str] | None:
        """The sequences' names, if they have any."""
        with reading(str(self.path)):
            return _strings(self._file["keys"], f"{self.path}: 'keys'") if "keys" in self._file else None

    def waveforms(self) -> Waveforms | None:
        """The sequences' audio, if it was kept."""
        return Waveforms(self._file, self.path) if SAMPLES in self._file else None

    def name_of(self, sequence: int) -> str:
        """For messages."""
        keys = self.keys()
        return f"sequence '{keys[sequence]}'" if keys else f"sequence {sequence}"

    def digest(self) -> str:
        """A hash of the streams' values, whatever their storage. Reading them all also checks every id."""
        digest = hashlib.sha256()
        for name, stream in self.streams.items():
            digest.update(json.dumps([name, self.sequences, stream.width, stream.vocabulary]).encode())
            digest.update(np.ascontiguousarray(stream.offsets, "<i8").data)
            for block in stream.blocks():
                if stream.width is not None:  # NaN has many bit patterns
                    block = np.where(np.isnan(block), np.nan, block)
                digest.update(block.astype("<i8" if stream.width is None else "<f8", copy=False).tobytes())
        return digest.hexdigest()

    def _read_attributes(self) -> dict[str, str]:
        attributes = {
            name: _text(value) for name, value in self._file.attrs.items() if not name.endswith(CHECKSUM)
        }
        version = attributes.pop("version", "1")
        if version.removesuffix(".0") not in map(str, range(1, VERSION + 1)):
            raise InputError(
                f"{self.path} has format version {version}, and this nnlm reads up to {VERSION}; "
                "upgrade nnlm, or prepare the corpus again"
            )
        return attributes

    def _count_sequences(self) -> int:
        counts = {name: len(stream.offsets) - 1 for name, stream in self.streams.items()}
        if not counts:
            raise InputError(f"{self.path} has no streams; a corpus has groups with 'data' and 'offsets'")
        if "keys" in self._file:
            counts["keys"] = len(self._file["keys"])
        if len(set(counts.values())) > 1:
            listing = ", ".join(f"'{name}' has {count:,}" for name, count in counts.items())
            raise InputError(f"{self.path}: all must have the same number of sequences, but {listing}")
        return max(counts.values())


def is_corpus(path: Path) -> bool:
    return path.suffix.lower() in HDF5 or is_hdf5(path)


def _text(attribute: Any) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def _strings(dataset: Any, where: str) -> list[str]:
    if (
        not isinstance(dataset, h5py.Dataset)
        or dataset.ndim != 1
        or not h5py.check_string_dtype(dataset.dtype)
    ):
        raise InputError(f"{where} is not a list of strings; store it with dtype=h5py.string_dtype()")
    try:
        return [entry.decode() for entry in dataset[()]]
    except UnicodeDecodeError as error:
        raise InputError(f"{where} holds {error.object!r}, which is not UTF-8; store it as UTF-8") from None
