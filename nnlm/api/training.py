"""Training a model, and describing configs and runs. Each job imports only what it needs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from nnlm.errors import InputError, option
from nnlm.report import Report
from nnlm.requests.base import as_path, as_paths, takes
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
    from nnlm.backend.device import Device
    from nnlm.backend.ranks import Ranks
    from nnlm.metrics.reports import Evaluation
    from nnlm.training.describe import CorpusInfo, ModelInfo


@final
@dataclass(frozen=True)
class TrainingReport(Report):
    output: Path  # the run folder
    test: Evaluation | None  # of the best model, if there is test data
    profile: str | None  # a step's time by layer and by operation, if that was asked for
    rank: int = 0  # of this process, under mpiexec

    def summary(self) -> str:
        return f"test {self.test.summary()}" if self.test else ""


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
    from nnlm.training.adapt import starting_values
    from nnlm.training.datasets import config_graph
    from nnlm.training.source_model import load_source

    TrainRequest(config, settings, device=device, threads=threads)  # checks them
    loaded = load_config(config, settings)
    source = load_source(loaded)
    graph = config_graph(loaded, source)
    checkpoint = Checkpoint(loaded, graph, dict(starting_values(loaded, graph, source)))
    return Model(checkpoint, open_ops(device, threads, dtype), _file(config) or Path("the config"), threads)


@takes(TrainRequest)
def train(request: TrainRequest) -> Model:
    """Train or resume, and return the best model. Its `training_report` has the test figures.

    The config is a path or a dictionary. The log goes to the logger "nnlm".
    """
    from nnlm.api.model import Model
    from nnlm.backend.ops import Ops
    from nnlm.network.checkpoint import checkpoint_path, load_checkpoint

    report, device = _train(request)
    best = checkpoint_path(report.output)
    model = Model(load_checkpoint(best), Ops(device), best, request.threads)
    model.training_report = report
    return model


@takes(TrainRequest)
def run_training(request: TrainRequest) -> TrainingReport:
    """Train as `train` does, but return only the report, and load no model."""
    return _train(request)[0]


def _train(request: TrainRequest) -> tuple[TrainingReport, Device]:
    """Under mpiexec, every rank takes part and gets the leader's report."""
    from nnlm.backend.ranks import join_ranks
    from nnlm.backend.select import open_device
    from nnlm.training.run import follow

    ranks = join_ranks()
    with ranks.ending_together():
        ranks.check_one_job(
            {
                "working folder": Path.cwd(),
                "config": _file(request.config) or str(request.config),
                option("output"): as_path(request.output),
                option("settings"): str(request.settings),
            }
        )
        if ranks.leads:
            if request.profile and ranks.size > 1:
                raise InputError(f"{option('profile')} times one process; run it without mpiexec")
            report, device = _lead(request, ranks)
        else:
            with _logging_only_errors():
                report, device = None, open_device(request.device, request.threads, ranks)
                follow(device)
        report = ranks.share(report)
    assert report is not None
    return replace(report, rank=ranks.rank), device


def _lead(request: TrainRequest, ranks: Ranks) -> tuple[TrainingReport, Device]:
    from nnlm.backend.select import open_device
    from nnlm.config.load import load_config
    from nnlm.training import run

    profile = None

    def note_profile(table: str) -> None:
        nonlocal profile
        profile = table
        if callable(request.profile):
            request.profile(table)

    config = load_config(request.config, request.settings, as_path(request.output))
    device = open_device(request.device, request.threads, ranks)
    test = run.train(config, device, _file(request.config), note_profile if request.profile else None)
    return TrainingReport(config.output, test, profile), device


@contextmanager
def _logging_only_errors() -> Iterator[None]:
    logger = logging.getLogger("nnlm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _file(config: ConfigSource) -> Path | None:
    return None if isinstance(config, Mapping) else Path(config)


@takes(InfoRequest)
def info(request: InfoRequest) -> ModelInfo | CorpusInfo:
    """Describe a config, which may be a dictionary, or a corpus, a checkpoint or a run folder."""
    from nnlm.training.describe import describe

    return describe(
        request.path if isinstance(request.path, Mapping) else Path(request.path), request.settings
    )


@takes(PlotRequest)
def plot(request: PlotRequest) -> Figure:
    """Draw runs' learning curves, or the curves in reports of `detect`. `output` saves the figure."""
    from nnlm.detection import curves as detection_curves
    from nnlm.training import curves

    runs = as_paths(request.runs)
    reports = {str(run): curve for run in runs if (curve := detection_curves.read_curve(run))}
    if not reports:
        figure: Figure = curves.draw_runs(runs, request.by, request.metric)
    elif others := [run for run in runs if str(run) not in reports]:
        raise InputError(f"{others[0]} is no report of `nnlm detect`, as {min(reports)} is; plot them apart")
    elif request.metric or request.by != "epoch":
        raise InputError(
            f"{option('by')} and {option('metric')} are for runs, not for reports of `nnlm detect`; "
            "leave them out"
        )
    else:
        figure = detection_curves.draw(reports)
    if request.output is not None:
        curves.save(figure, Path(request.output))
    return figure


@takes(SchemaRequest)
def schema(_: SchemaRequest) -> dict[str, Any]:
    """Return the config's JSON Schema."""
    from nnlm.config.json_schema import config_schema

    return config_schema()
