"""The checkpoints that come with nnlm, each named `builtin:NAME`.

Configs and runs keep that name, and never the file's path, so they outlast a move of the installation.
"""

from pathlib import Path

from nnlm.errors import InputError, suggest

VAD = "builtin:vad"

_FILES = {VAD: Path(__file__).with_name("vad.h5")}


def is_builtin(path: object) -> bool:
    return str(path).startswith("builtin:")


def located(path: Path) -> Path:
    """Return the file that a built-in model's name stands for, and any other path as it is."""
    if not is_builtin(path):
        return path
    if str(path) not in _FILES:
        raise InputError(f"there is no built-in model '{path}'; {suggest(str(path), _FILES)}")
    return _FILES[str(path)]
