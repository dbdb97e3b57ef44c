"""Threads that share a model take turns, since its calls work in the same buffers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def in_turn(method: Method) -> Method:
    """For a method of `Model`."""

    @wraps(method)
    def locked(model: Any, *arguments: Any, **options: Any) -> Any:
        with model.runtime.ops.lock:
            return method(model, *arguments, **options)

    return cast(Method, locked)


def each_in_turn(items: Iterator[T], lock: AbstractContextManager[object]) -> Iterator[T]:
    """The lock is free between items, which the caller may never ask for."""
    while True:
        with lock:
            item = next(items, None)
        if item is None:
            return
        yield item
