"""The ways a command fails. Each is shown as one message, without a traceback."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """The user's input is wrong. The message names the file, line or key, the cause and the mend."""


class RunError(RuntimeError):
    """The input was fine, but the run failed: divergence, a full disk, too little memory."""


class Interrupted(Exception):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(choices)}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module} ({error}); run: {sys.executable} -m pip install 'nnlm[{extra}]'"
        ) from None
