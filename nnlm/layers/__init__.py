"""The layer types, a file a family, and the names that a layer written elsewhere needs."""

import importlib
import pkgutil

from nnlm.backend.codes import Activation as Activation
from nnlm.layers.base import Entry as Entry
from nnlm.layers.base import Layer as Layer
from nnlm.layers.base import ParameterSpec as ParameterSpec
from nnlm.layers.base import Reads as Reads
from nnlm.layers.base import Sizing as Sizing
from nnlm.layers.base import constant as constant
from nnlm.layers.base import normal as normal
from nnlm.layers.buffers import LayerIO as LayerIO
from nnlm.layers.buffers import Span as Span
from nnlm.layers.onnx_form import OnnxIO as OnnxIO

for _module in pkgutil.iter_modules(__path__):  # defining a type registers it
    importlib.import_module(f"{__name__}.{_module.name}")
