"""Keeping BLAS to one thread while nnlm computes. The setting is the whole process's, so it is given back."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_lock = threading.Lock()
_callers: set[int] = set()
_former_threads: dict[Any, int] = {}


@functools.cache
def _libraries() -> list[Any]:
    importlib.import_module("scipy.linalg.cython_blas")  # only loaded ones are found
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def with_one_blas_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Several threads may call this at once. The last to return restores the setting.

    It takes some microseconds unless it is nested, so call it around a loop of small programs too.
    """
    caller = threading.get_ident()
    if caller in _callers:
        return work(*arguments)
    try:
        with _lock:
            _callers.add(caller)
            for library in _libraries():
                if (threads := library.get_num_threads() or 1) > 1:
                    _former_threads[library] = threads
                    library.set_num_threads(1)
        return work(*arguments)
    finally:
        with _lock:
            _callers.discard(caller)
            if not _callers:
                for library, threads in _former_threads.items():
                    library.set_num_threads(threads)
                _former_threads.clear()
