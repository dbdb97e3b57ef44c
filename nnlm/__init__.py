"""A trainer of FSMN, recurrent and NCE language and speech models."""

import importlib
from typing import TYPE_CHECKING, Any

from nnlm.errors import InputError, RunError

if TYPE_CHECKING:
    from nnlm.api import Cache, Dynamic, Model, Ngram, State, build, load, train
    from nnlm.api.decoder import Decoder
    from nnlm.api.detector import Detector
    from nnlm.decoding.detection.events import Event

__all__ = [
    "Cache",
    "Decoder",
    "Detector",
    "Dynamic",
    "Event",
    "InputError",
    "Model",
    "Ngram",
    "RunError",
    "State",
    "build",
    "load",
    "train",
]
_HOMES = {
    "Decoder": "nnlm.api.decoder",
    "Detector": "nnlm.api.detector",
    "Event": "nnlm.decoding.detection.events",
}


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'nnlm' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES.get(name, "nnlm.api")), name)
