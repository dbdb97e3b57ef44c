"""Turning SIGINT and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received, or 0. A second one ends the process at once."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        received = number
        signal.signal(number, signal.SIG_DFL)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # one set from C could not be put back
                    stack.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: received
