"""What `nnlm info` says about several runs: how each did, and the settings in which they differ."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path
from textwrap import wrap
from typing import Any, Literal, NamedTuple, TypeAlias, final

from pydantic import TypeAdapter

from nnlm.config.load import load_config, written_by_train
from nnlm.config.run import Config
from nnlm.errors import InputError
from nnlm.hdf5 import reading
from nnlm.metrics.evaluate import goes_by_perplexity
from nnlm.network.checkpoint import Checkpoint, load_checkpoint, load_model
from nnlm.report import Report, table_lines
from nnlm.training.folder import RunFolder
from nnlm.training.forecast import duration
from nnlm.training.progress import Progress

Status: TypeAlias = Literal["finished", "running", "unfinished", "diverged", "failed", "checkpoint"]
_ByRun: TypeAlias = dict[int, Any]  # a setting's value in each run that has it

_PAGE_WIDTH, _NARROWEST_CELL = 120, 20
_HEADINGS = "run", "status", "best", "at step", "steps", "time", "parameters"


class RunInfo(NamedTuple):
    """The figures are those of the run's latest save."""

    path: str
    status: Status
    error: str | None
    figure: str | None  # what `best` is: perplexity or loss
    best: float | None
    best_step: int | None
    step: int
    seconds: float
    parameters: int | None
    group: int | None = None  # from 1; best figures compare only within a group
    settings: Mapping[str, Any] = {}  # those that differ between the runs, by their keys


@final
@dataclass(frozen=True)
class RunsInfo(Report):
    kind: Literal["runs"]
    runs: list[RunInfo]
    incomparable: list[str]  # what the groups differ in

    def plain(self) -> dict[str, Any]:
        return super().plain() | {"runs": [run._asdict() for run in self.runs]}

    def summary(self) -> str:
        """The settings are further columns if they fit, and otherwise a table with a column for each run."""
        columns = [list(column) for column in zip(_HEADINGS, *map(_cells, self.runs), strict=True)]
        if self.incomparable:
            columns.append(["group", *(str(run.group or "-") for run in self.runs)])
        keys = sorted(dict.fromkeys(key for run in self.runs for key in run.settings), key=_section)
        settings = [[key, *_shown([run.settings.get(key, "-") for run in self.runs])] for key in keys]
        numbers = range(2, len(columns))
        lines = table_lines(list(zip(*columns, *settings, strict=True)), numbers)
        if max(map(len, lines)) > _PAGE_WIDTH and settings:
            lines = table_lines(list(zip(*columns, strict=True)), numbers)
            lines += ["", *_wrapped_table([["setting", *columns[0][1:]], *settings])]
        notes = [f"{run.path}: {run.error}" for run in self.runs if run.error]
        if self.incomparable:
            causes = ", ".join(self.incomparable)
            notes.append(f"Compare best figures only within a group. The groups differ in: {causes}")
        return "\n".join([*lines, "", *notes] if notes else lines)


def _cells(run: RunInfo) -> list[str]:
    best = "-" if run.best is None else f"{run.figure} {run.best:#.5g}".rstrip(".")
    best_step, parameters = (f"{each:,}" if each else "-" for each in (run.best_step, run.parameters))
    return [run.path, run.status, best, best_step, f"{run.step:,}", duration(run.seconds), parameters]


def _section(key: str) -> int:
    return list(Config.model_fields).index(key.partition(".")[0])


def _shown(values: Sequence[Any]) -> list[str]:
    """Spell one setting's values. Paths lose the folder that they share."""
    texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values]
    paths = [Path(text).parent for text in texts if Path(text).is_absolute()]
    shared = f"{os.path.commonpath(paths)}/" if paths else ""
    return [text.removeprefix(shared).replace('"', "") for text in texts]


def _wrapped_table(rows: Sequence[Sequence[str]]) -> list[str]:
    room = (_PAGE_WIDTH - max(len(row[0]) for row in rows)) // (len(rows[0]) - 1) - 2
    lines = [rows[0]]
    for key, *cells in rows[1:]:
        wrapped = (wrap(cell, max(room, _NARROWEST_CELL), break_on_hyphens=False) for cell in cells)
        lines += zip_longest([key], *wrapped, fillvalue="")
    return table_lines(lines)


class _Run(NamedTuple):
    info: RunInfo
    settings: dict[str, Any]
    digests: Mapping[str, str]
    conditions: dict[str, Any] | None  # under which its best figure was measured, if it has one


def compare_runs(paths: Sequence[Path]) -> RunsInfo:
    runs = list(map(_read_run, paths))
    differing = dict(_differences("", {number: run.settings for number, run in enumerate(runs)}))
    for split in "train", "valid", "test":  # copies of the same data are no difference
        digests = [run.digests.get(split) for run in runs]
        if all(digests) and len(set(digests)) == 1:
            differing.pop(f"data.{split}", None)
    groups: list[dict[str, Any]] = []
    infos = []
    for number, (info, _, _, conditions) in enumerate(runs):
        if conditions and conditions not in groups:
            groups.append(conditions)
        settings = {key: values[number] for key, values in differing.items() if number in values}
        group = groups.index(conditions) + 1 if conditions else None
        infos.append(info._replace(group=group, settings=settings))
    causes = (cause for one in groups for other in groups for cause in _causes(one, other))
    return RunsInfo("runs", infos, list(dict.fromkeys(causes)))


def _read_run(path: Path) -> _Run:
    folder = RunFolder(path)
    saved: Checkpoint | None
    if not path.is_dir():
        if path.suffix in (".yaml", ".yml"):
            raise InputError(f"{path} is a config; give it alone, or give the folders of runs")
        saved = load_model(path)
    elif file := next(filter(Path.exists, (folder.last, folder.best)), None):
        saved = load_checkpoint(file)
    elif folder.log.exists() or written_by_train(folder.config):
        saved = None
    else:
        raise InputError(f"{path} holds no run; give the folders that `nnlm train` has written")
    config = saved.config if saved else load_config(folder.config) if folder.config.exists() else None
    with reading(f"the checkpoint in {path}"):
        progress = TypeAdapter(Progress).validate_python(saved.progress if saved else {})
    status, error = _status(folder, progress, config)
    conditions = _conditions(saved, progress) if saved and progress.best is not None else None
    info = RunInfo(
        str(path),
        status,
        error,
        conditions["kind of figure"] if conditions else None,
        progress.best,
        progress.best_step or None,
        progress.step,
        round(progress.seconds, 3),
        saved.graph.parameter_count if saved else None,
    )
    settings = config.plain() if config else {}
    settings.pop("output", None)
    return _Run(info, settings, progress.digests, conditions)


def _status(folder: RunFolder, progress: Progress, config: Config | None) -> tuple[Status, str | None]:
    if not folder.path.is_dir():
        return "checkpoint", None
    if folder.is_locked():
        return "running", None
    if error := folder.failure():
        has_diverged = error.startswith(("training diverged", "training collapsed"))
        return "diverged" if has_diverged else "failed", error
    if not config or not progress.at_horizon(config.training):
        return "unfinished", None
    if progress.has_not_learned(config.training):
        return "failed", progress.best_flaw
    return "finished", None


def _conditions(saved: Checkpoint, progress: Progress) -> dict[str, Any]:
    """Return all that a validation figure depends on, apart from how good the model is."""
    graph, data = saved.graph, saved.config.data
    targets = list(map(graph.target, graph.outputs))
    is_text = goes_by_perplexity(graph)
    units = [each.transcript_units for each in targets if each.vocabulary]
    losses = [(each.type, each.target, each.weight, each.error_weights) for each in graph.outputs.values()]
    scales = [each.scale.tolist() for each in targets if each.scale is not None]
    return {
        "kind of figure": "perplexity" if is_text else "loss",
        "units": [(each.kind, each.without_paths().model) for each in units],
        "cleaning": [each.text.changes() for each in units],
        "validation data": progress.digests.get(data.validated_key),
        "vocabulary": [frozenset(each.vocabulary or ()) for each in targets],
        "mode": saved.config.training.mode,
        "outputs or their scale": None if is_text else (losses, scales, data.subsample),
    }


def _causes(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Leave out what follows from another cause: data is known only as it is after cleaning, in its units."""
    causes = [name for name in one if one[name] != other[name]]
    if "kind of figure" in causes:
        return ["kind of figure"]
    follows = ("validation data", "vocabulary") if {"units", "cleaning"}.intersection(causes) else ()
    return [name for name in causes if name not in follows]


def _differences(key: str, values: _ByRun) -> Iterator[tuple[str, _ByRun]]:
    """Yield the keys below this one that differ among the runs that have them."""
    first, *others = values.values()
    if all(each == first for each in others):
        return
    if all(isinstance(each, dict) for each in values.values()):
        for name in dict.fromkeys(name for each in values.values() for name in each):
            own = {run: each[name] for run, each in values.items() if name in each}
            yield from _differences(f"{key}.{name}" if key else name, own)
    elif re.fullmatch(r"model\.(layers|blocks\.[^.]+)", key):
        yield from _layer_differences(key, values)
    else:
        yield key, values


def _layer_differences(key: str, values: _ByRun) -> Iterator[tuple[str, _ByRun]]:
    """Layers are compared one by one only among runs whose layers are of the same types."""
    alike = defaultdict[tuple[str, ...], _ByRun](dict)
    for run, layers in values.items():
        alike[tuple(map(_layer_type, layers))][run] = layers
    if len(alike) > 1:
        yield key, {run: _outline(layers) for run, layers in values.items()}
    merged = defaultdict[str, _ByRun](dict)
    for types, runs in alike.items():
        for index in range(len(types)):
            for name, own in _differences(f"{key}.{index}", {run: each[index] for run, each in runs.items()}):
                merged[name] |= own
    yield from merged.items()


def _layer_type(layer: Mapping[str, Any]) -> str:
    return str(layer.get("block") or layer["type"])


def _outline(layers: Sequence[Mapping[str, Any]]) -> str:
    """Describe layers as in `embedding 128, 2 x lstm 512, softmax`."""
    names = [
        f"{_layer_type(layer)} {layer.get('size') or ''}".rstrip()
        for layer in layers
        for _ in range(layer.get("repeat", 1))
    ]
    counted = ((name, len(list(same))) for name, same in groupby(names))
    return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counted)
