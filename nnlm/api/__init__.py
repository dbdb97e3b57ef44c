"""The Python API's entry points, which `import nnlm` offers.

What only training needs is imported when it is called, so that a model loads quickly.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from nnlm.api.model import Model
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.errors import InputError
from nnlm.lm.cache import Cache
from nnlm.lm.dynamic.settings import Dynamic
from nnlm.lm.ngram import Ngram
from nnlm.network.checkpoint import Checkpoint, checkpoint_path
from nnlm.network.model_files import load_model
from nnlm.runtime.stepping import State

__all__ = ["Cache", "Dynamic", "Model", "Ngram", "State", "build", "load", "train"]


def _ops(device: str, threads: int | None, dtype: DTypeLike) -> Ops:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype {dtype}: choose from float32, float64")
    return Ops(open_device(device, threads), dtype)


def load(
    checkpoint: str | PathLike[str],
    *,
    device: str = "auto",
    threads: int | None = None,
    dtype: DTypeLike = "float32",
) -> Model:
    """A trained model, from a checkpoint, a run folder or nnlm's own safetensors."""
    path = checkpoint_path(Path(checkpoint))
    return Model(load_model(path), _ops(device, threads, dtype), path)


def build(
    config: str | PathLike[str],
    settings: Sequence[str] = (),
    *,
    device: str = "auto",
    threads: int | None = None,
    dtype: DTypeLike = "float32",
) -> Model:
    """A config's model, with the weights that training would start from. `settings` are as for --set."""
    from nnlm.config.load import load_config
    from nnlm.training.adapt import starting_values
    from nnlm.training.datasets import config_graph
    from nnlm.training.source_model import load_source

    loaded = load_config(Path(config), settings)
    source = load_source(loaded)
    graph = config_graph(loaded, source)
    checkpoint = Checkpoint(loaded, graph, dict(starting_values(loaded, graph, source)))
    return Model(checkpoint, _ops(device, threads, dtype), Path(config))


def train(
    config: str | PathLike[str],
    settings: Sequence[str] = (),
    *,
    output: str | PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> Model:
    """Do what `nnlm train` does, and return the best model. The log goes to the logger "nnlm"."""
    from nnlm.config.load import load_config
    from nnlm.training import run

    loaded = load_config(Path(config), settings, None if output is None else Path(output))
    run.train(loaded, open_device(device, threads), Path(config))
    return load(loaded.output, device=device, threads=threads)
