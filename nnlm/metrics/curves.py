"""`nnlm plot`: the learning curves of runs, and the curves in the reports of `nnlm detect --json`."""

import io
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from nnlm.errors import InputError, import_extra, option, suggest
from nnlm.files import format_suffix
from nnlm.formats.text import each_line, read_lines
from nnlm.outputs import is_stream, open_output
from nnlm.requests.base import as_paths
from nnlm.requests.training import PlotRequest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Metrics = list[dict[str, float]]
Curve = list[dict[str, float | None]]
Points = list[tuple[float, float]]

_HEADLINES = ("valid_perplexity", "valid_error_rate", "valid_rmse", "valid_loss")
_TIME_UNITS = (("hours", 3600), ("minutes", 60))
_MAX_MARKERS = 40


class _Panel(NamedTuple):
    x: str
    y: str
    x_label: str
    y_label: str


_EVENTS = _Panel("false_alarms_per_hour", "miss_rate", "false alarms an hour", "misses (%)")
_FRAMES = _Panel("frame_recall", "frame_precision", "frame recall", "frame precision")


def plot(request: PlotRequest) -> "Figure":
    runs = as_paths(request.runs)
    reports = {str(run): curve for run in runs if (curve := _read_curve(run))}
    if not reports:
        found = {str(run): read_metrics(run) for run in runs}
        if not any(found.values()):
            raise InputError(f"{_metrics_path(runs[0])} is empty; wait until the run has finished an epoch")
        figure = draw(found, request.by, request.metric)
    elif others := [run for run in runs if str(run) not in reports]:
        raise InputError(f"{others[0]} is no report of `nnlm detect`, as {min(reports)} is; plot them apart")
    elif request.metric or request.by != "epoch":
        raise InputError(
            f"{option('by')} and {option('metric')} are for runs, not for reports of `nnlm detect`; "
            "leave them out"
        )
    else:
        figure = _draw_detection(reports)
    if request.output is not None:
        save(figure, Path(request.output))
    return figure


def _metrics_path(run: Path) -> Path:
    return run / "metrics.jsonl" if run.is_dir() else run


def read_metrics(run: Path) -> Metrics:
    """Return the finite figures of each line. Nested ones get dotted names, as `valid_test.rmse`."""
    path, rows = _metrics_path(run), []
    if not path.exists():
        raise InputError(f"{path} does not exist; give the folder of a run that has finished an epoch")
    for number, line in enumerate(each_line(path), 1):
        if not line.strip():
            continue
        try:
            row = dict(flat_figures(json.loads(line)))
        except ValueError:
            row = {}
        if not {"epoch", "step", "seconds"} <= row.keys():
            raise InputError(
                f"{path}, line {number}: not a JSON object with epoch, step and seconds; "
                "give a run folder or its metrics.jsonl"
            )
        rows.append(row)
    return rows


def flat_figures(value: object, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from flat_figures(part, f"{name}.{key}" if name else key)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield name, value


def _further_sets(rows: Metrics, panel: str) -> list[str]:
    """Name the figure of a panel such as `valid_rmse`, on each named validation set after the first."""
    pattern = rf"valid\.[^.]+\.{re.escape(panel.removeprefix('valid_'))}"
    names = dict.fromkeys(name for row in rows for name in row if re.fullmatch(pattern, name))
    return list(names)[1:] if panel.startswith("valid_") else []


def _panels(runs: Mapping[str, Metrics], metric: str | None) -> list[str]:
    names = {name for rows in runs.values() for row in rows for name in row}
    if metric is None:
        headlines = [
            next((name for name in _HEADLINES if any(name in row for row in rows)), None)
            for rows in runs.values()
        ]
        chosen = list(filter(None, headlines))
    elif found := next(
        (name for name in (metric, f"valid_{metric}", f"valid.{metric}") if name in names), None
    ):
        chosen = [found]
    else:
        raise InputError(f"no run has the metric '{metric}'; {suggest(metric, names)}")
    further = [name for panel in chosen for rows in runs.values() for name in _further_sets(rows, panel)]
    return list(dict.fromkeys([*chosen, *further, "train_loss"]))


def draw(runs: Mapping[str, Metrics], by: str, metric: str | None) -> "Figure":
    """Draw a panel for each metric, and in each a line for each run that has the metric."""
    panels, x_name, x_label, x_unit = _panels(runs, metric), by, by, 1
    if by == "time":
        x_name, longest = "seconds", max(rows[-1]["seconds"] for rows in runs.values() if rows)
        x_label, x_unit = next((unit for unit in _TIME_UNITS if longest >= 3 * unit[1]), ("seconds", 1))
    figure = _new_figure(len(panels))
    for axes, name in zip(figure.axes, panels, strict=True):
        lines = {}
        for run, rows in runs.items():
            lines[run] = [(row[x_name] / x_unit, row[name]) for row in rows if name in row]
            if not lines[run]:
                log.warning("%s has no %s", run, name)
        _draw_lines(axes, lines, x_label, name, _MAX_MARKERS)
        axes.locator_params("x", integer=by != "time")
    return figure


def _read_curve(path: Path) -> Curve | None:
    """Return None if the file is no report of `detect`. A stream is left unread, for `read_metrics`."""
    report = None
    if path.is_file():
        lines = (line for batch in read_lines(path) for line in batch)
        with suppress(json.JSONDecodeError):
            first = next((line for line in lines if line.strip()), "")
            report = json.loads(first + "".join(lines) if first.strip() == "{" else first)  # as after jq
    if not isinstance(report, dict) or "recordings" not in report:
        return None
    with suppress(ValidationError):
        if curve := TypeAdapter(Curve).validate_python(report.get("curve")):
            return curve
    raise InputError(
        f"{path} has no curve; run `nnlm detect --json --references FILE`, or give it labels instead"
    )


def _points(curve: Curve, panel: _Panel) -> Points:
    """Return the points from the highest threshold down."""
    pairs = [(point.get(panel.x), point.get(panel.y)) for point in reversed(curve)]
    points = [(x, y) for x, y in pairs if x is not None and y is not None]
    if panel is _EVENTS and points:
        # Below the threshold with the most false alarms, events only run together, and the curve turns back.
        most = max(x for x, _ in points)
        last = max(index for index, (x, _) in enumerate(points) if x == most)
        return points[: last + 1]
    return points


def _draw_detection(curves: Mapping[str, Curve]) -> "Figure":
    """Draw a panel for events and one for frames, and in each a line for each report."""
    panels = [panel for panel in (_EVENTS, _FRAMES) if any(_points(each, panel) for each in curves.values())]
    if not panels:
        raise InputError(
            f"{', '.join(curves)}: a curve needs references to miss, and background for false alarms"
        )
    figure = _new_figure(len(panels))
    for axes, panel in zip(figure.axes, panels, strict=True):
        lines = {name: _points(curve, panel) for name, curve in curves.items()}
        _draw_lines(axes, lines, panel.x_label, panel.y_label, math.inf)
        if panel is _EVENTS:
            axes.set_xscale("symlog", linthresh=1)  # a logarithmic axis has no place for none at all
            axes.set_xlim(left=-0.05)
    return figure


def _new_figure(panels: int) -> "Figure":
    module = import_extra("matplotlib.figure", "plot")  # a bare Figure needs no display, unlike pyplot
    figure: Figure = module.Figure((5.5 * panels, 4.2), 150, layout="constrained")
    figure.subplots(1, panels)
    return figure


def _draw_lines(axes: Any, lines: Mapping[str, Points], x_label: str, y_label: str, markers: float) -> None:
    """A line's points are marked if it has no more than `markers`. One without points is left out."""
    drawn, labels = [], []
    for index, (label, points) in enumerate(lines.items()):
        if points:
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            drawn += axes.plot(*zip(*points, strict=True), marker="." * (len(points) <= markers), **style)
            labels.append(label.replace("$", r"\$"))  # or it would be read as a formula
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend(drawn, labels)


def save(figure: Any, output: Path) -> None:
    formats, suffix = figure.canvas.get_supported_filetypes(), format_suffix(output)[1:]
    if not suffix and is_stream(output):
        suffix = "png"
    if suffix not in formats:
        raise InputError(f"{output}: its suffix names no image format; use .{', .'.join(formats)}")
    image = io.BytesIO()  # some formats' writers seek
    try:
        figure.savefig(image, format=suffix)
    except RuntimeError as error:  # .pgf needs TeX
        raise InputError(f"cannot draw {output}: {error}") from None
    with open_output(output) as file:
        file.write(image.getvalue())
