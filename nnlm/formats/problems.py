"""Bad utterances are collected, so that one run names them all."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nnlm.errors import InputError, option

SHOWN = 10

log = logging.getLogger("nnlm")


class BadUtterance(InputError):
    """Something is wrong with one utterance, and the others may be fine."""


class Problems:
    def __init__(self, skip: bool, source: str) -> None:
        self._source = source
        self._skip = skip
        self._shown: list[str] = []
        self.count = 0

    @property
    def fatal(self) -> bool:
        return self.count > 0 and not self._skip

    def add(self, key: str, where: str, cause: object) -> None:
        self.count += 1
        if len(self._shown) < SHOWN:
            self._shown.append(f"{key!r:.200} ({where}): {cause}")

    @contextmanager
    def noting(self, key: str, where: str) -> Iterator[None]:
        try:
            yield
        except BadUtterance as error:
            self.add(key, where, error)

    def stop_if_fatal(self) -> None:
        if self.fatal:
            raise InputError(
                f"{self._listing()}\nFix the input, or give {option('skip_bad', True)} to leave these out"
            )

    def refuse_any(self) -> None:
        """For a job that cannot leave an utterance out."""
        if self.count:
            raise InputError(self._listing())

    def finish(self, kept: int) -> None:
        self.stop_if_fatal()
        if not kept:
            raise InputError(
                f"nothing is left after skipping {self._listing()}"
                if self.count
                else f"{self._source} has no utterances; check the path"
            )
        if self.count:
            log.warning("left out %s", self._listing())

    def _listing(self) -> str:
        lines = ["1 bad utterance:" if self.count == 1 else f"{self.count:,} bad utterances:", *self._shown]
        if self.count > SHOWN:
            lines.append(f"and {self.count - SHOWN:,} more")
        return "\n  ".join(lines)
