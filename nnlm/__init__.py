"""A trainer of FSMN, recurrent and NCE language and speech models."""

import importlib
from typing import TYPE_CHECKING, Any

from nnlm.errors import InputError, RunError

if TYPE_CHECKING:
    from nnlm.api import Cache, Dynamic, Model, Ngram, State, build, load, train
    from nnlm.api.decoder import Decoder

__all__ = [
    "Cache",
    "Decoder",
    "Dynamic",
    "InputError",
    "Model",
    "Ngram",
    "RunError",
    "State",
    "build",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'nnlm' has no attribute '{name}'")
    return getattr(importlib.import_module("nnlm.api.decoder" if name == "Decoder" else "nnlm.api"), name)
