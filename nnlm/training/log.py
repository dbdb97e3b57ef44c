"""A run's log. It goes to the run's own file, whatever the program has set up for the logger "nnlm"."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, final

_file = ContextVar[logging.Handler | None]("file", default=None)  # each thread has its own run's


@final
class RunLogger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if file := _file.get():
            file.handle(logging.makeLogRecord({"levelno": level, "msg": msg, "args": args}))
        self.logger.log(level, msg, *args, **options)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Append what this thread's `RunLogger`s are given."""
    file = logging.FileHandler(path, encoding="utf-8", errors="surrogateescape")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    file.handleError = lambda record: None  # type: ignore[method-assign]  # a save will report a full disk
    outer = _file.set(file)
    try:
        yield
    finally:
        _file.reset(outer)
        with suppress(OSError):
            file.close()
