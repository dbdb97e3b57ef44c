"""The layer types, a file a family, and the names that a layer written elsewhere needs."""

import importlib
import pkgutil

from nnlm.backend.codes import Activation
from nnlm.layers.base import Entry, Layer, ParameterSpec, Reads, Sizing, constant, normal
from nnlm.layers.buffers import LayerIO, OnnxIO, Span

__all__ = ["Activation", "Entry", "Layer", "LayerIO", "OnnxIO", "ParameterSpec", "Reads", "Sizing", "Span"]
__all__ += ["constant", "normal"]

for _module in pkgutil.iter_modules(__path__):  # defining a type registers it
    importlib.import_module(f"{__name__}.{_module.name}")
