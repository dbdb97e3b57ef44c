"""Gathering scattered frames of a dataset, through the pages that were last read."""

import threading
from itertools import pairwise
from typing import Any, TypeAlias, final

import h5py
import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.integer[Any]]

_SPARE_SLOTS = 0.25  # so that a shuffled window fits, though each call skips a few of its pages
_PAGES_A_READ = 64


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
