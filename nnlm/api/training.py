"""Making a model from a config."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from numpy.typing import DTypeLike

from nnlm.api.model import Model, load, open_ops
from nnlm.backend.select import open_device
from nnlm.network.checkpoint import Checkpoint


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
    return Model(checkpoint, open_ops(device, threads, dtype), Path(config), threads)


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
