"""The Python API's entry points, which `import nnlm` offers."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.config.load import load_config
from nnlm.errors import InputError
from nnlm.inference.model import Model
from nnlm.network.checkpoint import Checkpoint, checkpoint_path, load_checkpoint
from nnlm.network.parameters import initial_values
from nnlm.training.datasets import config_graph

__all__ = ["Model", "build", "load"]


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
    """A trained model, from a checkpoint or a run folder."""
    path = checkpoint_path(Path(checkpoint))
    return Model(load_checkpoint(path), _ops(device, threads, dtype), path)


def build(
    config: str | PathLike[str],
    settings: Sequence[str] = (),
    *,
    device: str = "auto",
    threads: int | None = None,
    dtype: DTypeLike = "float32",
) -> Model:
    """A config's model, with the weights that training would start from. `settings` are as for --set."""
    loaded = load_config(Path(config), settings)
    graph = config_graph(loaded)
    checkpoint = Checkpoint(loaded, graph, dict(initial_values(graph, loaded.training.seed)))
    return Model(checkpoint, _ops(device, threads, dtype), Path(config))
