"""The signals that ask a process to stop. Training saves first, and other work ends at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NoReturn, final

from nnlm.files import remove_scratch

_STOPS = signal.SIGINT, signal.SIGTERM
_WARNINGS = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU  # some of these come repeatedly


def _has_terminal() -> bool:
    return any(map(os.isatty, (0, 1, 2)))


@final
class _Handler:
    def __init__(self, action: Callable[[int], None], outlive_terminal: bool) -> None:
        self._action, self._outlives = action, outlive_terminal and _has_terminal()

    def __call__(self, number: int, _: object) -> None:
        if not (number == signal.SIGHUP and self._outlives and not _has_terminal()):
            self._action(number)


def _is_free(number: int) -> bool:
    """Whether a signal is neither ignored, as under nohup, nor in use by a program that has imported nnlm."""
    handler = signal.getsignal(number)
    return handler in (signal.SIG_DFL, signal.default_int_handler) or isinstance(handler, _Handler)


@contextmanager
def _handling(numbers: Iterable[int], handler: _Handler) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not None:  # a handler that was set in C could not be put back
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _end(number: int) -> NoReturn:
    try:
        remove_scratch()
        os.write(2, b"nnlm: interrupted\n")
    finally:
        os._exit(128 + number)


def ending_at_once(outlive_terminal: bool = False) -> AbstractContextManager[None]:
    """Let a signal end the process directly, since HDF5's callbacks and destructors can lose an exception."""
    return _handling(filter(_is_free, (*_STOPS, *_WARNINGS)), _Handler(_end, outlive_terminal))


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received, or 0. A second SIGINT or SIGTERM ends at once."""
    received = 0

    def note(number: int) -> None:
        nonlocal received
        received = number
        if number in _STOPS:
            signal.signal(number, signal.SIG_DFL)

    warnings = filter(_is_free, (*_WARNINGS, signal.SIGURG))  # LSF's warning, which ends no other command
    with _handling((*_STOPS, *warnings), _Handler(note, outlive_terminal=True)):
        yield lambda: received
