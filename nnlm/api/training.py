"""Training a model, and describing configs and runs. Each job imports only what it needs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnlm.errors import InputError
from nnlm.requests.base import takes
from nnlm.requests.preparing import InitRequest
from nnlm.requests.training import (
    ConfigSource,
    InfoRequest,
    KeyValues,
    PlotRequest,
    SchemaRequest,
    TrainRequest,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import DTypeLike

    from nnlm.api.model import Model
    from nnlm.data.text.starter import InitReport
    from nnlm.training.comparison import RunsInfo
    from nnlm.training.describe import CorpusInfo, ModelInfo, NgramInfo
    from nnlm.training.run import TrainingReport


@takes(InitRequest)
def init(request: InitRequest) -> InitReport:
    """Write a config for this text, time and device, or a demo. The report's `config` is ready to train."""
    folder = Path(request.folder)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder")
    if request.text:
        from nnlm.training.project import write_project

        return write_project(request)
    from nnlm.data.text.starter import write_starter

    return write_starter(folder)


def build(
    config: ConfigSource,
    settings: KeyValues = (),
    *,
    device: str = "auto",
    threads: int | None = None,
    dtype: DTypeLike = "float32",
) -> Model:
    """Make a config's model, with the weights that training would start from."""
    from nnlm.api.model import Model, open_ops
    from nnlm.config.load import load_config
    from nnlm.network.checkpoint import Checkpoint
    from nnlm.training.adapt import starting_weights
    from nnlm.training.datasets import config_graph
    from nnlm.training.start import Start

    TrainRequest(config, settings, device=device, threads=threads)  # checks them
    start = Start(load_config(config, settings))
    graph = config_graph(start)
    checkpoint = Checkpoint(start.config, graph, starting_weights(start.config, graph, start.source))
    path = Path("the config" if isinstance(config, Mapping) else config)
    return Model(checkpoint, open_ops(device, threads, dtype), path, threads)


@takes(TrainRequest)
def train(request: TrainRequest) -> Model:
    """Train or resume, and return the best model. Its `training_report` has the test figures.

    The config is a path or a dictionary. The log goes to the logger "nnlm".
    """
    from nnlm.api.model import Model
    from nnlm.backend.ops import Ops
    from nnlm.network.checkpoint import checkpoint_path, load_checkpoint
    from nnlm.training import run

    report, device = run.train(request)
    best = checkpoint_path(report.output)
    model = Model(load_checkpoint(best), Ops(device), best, request.threads)
    model.training_report = report
    return model


@takes(TrainRequest)
def run_training(request: TrainRequest) -> TrainingReport:
    """Train as `train` does, but return only the report, and load no model."""
    from nnlm.training import run

    return run.train(request)[0]


@takes(InfoRequest)
def info(request: InfoRequest) -> ModelInfo | CorpusInfo | NgramInfo | RunsInfo:
    """Describe a config, which may be a dictionary, or a corpus, a checkpoint or a run folder.

    Given a list of several runs, compare them.
    """
    from nnlm.training.describe import describe

    return describe(request)


@takes(PlotRequest)
def plot(request: PlotRequest) -> Figure:
    """Draw runs' learning curves, or the curves in reports of `detect`. `output` saves the figure."""
    from nnlm.metrics import curves

    return curves.plot(request)


@takes(SchemaRequest)
def schema(_: SchemaRequest) -> dict[str, Any]:
    """Return the config's JSON Schema."""
    from nnlm.config.json_schema import config_schema

    return config_schema()
