"""A trainer of FSMN, recurrent and NCE language and speech models."""

import importlib
from typing import TYPE_CHECKING, Any

from nnlm.errors import InputError, RunError

if TYPE_CHECKING:
    from nnlm.api import Model, build, load

__all__ = ["InputError", "Model", "RunError", "build", "load"]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'nnlm' has no attribute '{name}'")
    return getattr(importlib.import_module("nnlm.api"), name)
