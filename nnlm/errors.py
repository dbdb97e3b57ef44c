"""The ways a command fails. Each is shown as one message, without a traceback."""

import difflib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

KENLM_COMPILES = sys.version_info < (3, 13)  # as the extra `ngram` says


class InputError(ValueError):
    """The user's input is wrong. The message names the file, line or key, the cause and the fix."""


class RunError(RuntimeError):
    """The input was fine, but the run failed: divergence, a full disk, too little memory."""


class Interrupted(Exception):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def _as_keyword(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


_spell_option: Callable[[str, object], str] = _as_keyword


def option(name: str, value: object = None) -> str:
    """Name a request's field in a message: `skip_bad=True` to Python, and --skip-bad to the shell."""
    return _spell_option(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


@contextmanager
def spelling_options(spell: Callable[[str, object], str]) -> Iterator[None]:
    """The command line runs in this block, so that messages from all its threads show flags."""
    global _spell_option
    before, _spell_option = _spell_option, spell
    try:
        yield
    finally:
        _spell_option = before


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(choices)}"


def first_few(problems: Sequence[str], most: int = 5) -> str:
    """Join the first problems for a message, and count the rest."""
    return "; ".join(problems[:most]) + (f"; and {len(problems) - most} more" if len(problems) > most else "")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install or repair it."""
    package, install = module.partition(".")[0], f"{sys.executable} -m pip install"
    try:
        return importlib.import_module(module)
    # A build for another NumPy, or a missing system library, fails in any of these ways.
    except (ImportError, AttributeError, OSError, TypeError, ValueError) as error:
        if not isinstance(error, ModuleNotFoundError) or error.name not in (module, package):
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InputError(
                f"{package} is installed, but fails to import ({cause}); try: {install} --upgrade {package}"
            ) from None
    if package == "kenlm" and not KENLM_COMPILES:
        raise InputError(
            "a KenLM binary needs kenlm, whose release 0.3.0 does not compile on Python 3.13 or later; "
            "give the ARPA file that it was built from, or use Python 3.11 or 3.12"
        )
    raise InputError(f"this needs {module}, which is not installed; run: {install} 'nnlm[{extra}]'")
