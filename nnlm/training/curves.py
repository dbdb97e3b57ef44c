"""Learning curves, from the metrics.jsonl of runs."""

import io
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnlm.errors import InputError, import_extra, suggest
from nnlm.files import format_suffix
from nnlm.formats.text import each_line
from nnlm.outputs import is_stream, open_output

log = logging.getLogger(__name__)

Metrics = list[dict[str, float]]

_HEADLINES = ("valid_perplexity", "valid_error_rate", "valid_rmse", "valid_loss")
_TIME_UNITS = (("hours", 3600), ("minutes", 60))
_MAX_MARKERS = 40


def metrics_path(run: Path) -> Path:
    return run / "metrics.jsonl" if run.is_dir() else run


def read_metrics(run: Path) -> Metrics:
    """The finite figures of each line. Nested ones get dotted names, as `valid_test.rmse`."""
    path, rows = metrics_path(run), []
    if not path.exists():
        raise InputError(f"{path} does not exist; give the folder of a run that has finished an epoch")
    for number, line in enumerate(each_line(path), 1):
        if not line.strip():
            continue
        try:
            row = dict(_figures(json.loads(line)))
        except ValueError:
            row = {}
        if not {"epoch", "step", "seconds"} <= row.keys():
            raise InputError(
                f"{path}, line {number}: not a JSON object with epoch, step and seconds; "
                "give a run folder or its metrics.jsonl"
            )
        rows.append(row)
    return rows


def _figures(value: object, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _figures(part, f"{name}.{key}" if name else key)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield name, value


def _further_sets(rows: Metrics, panel: str) -> list[str]:
    """The figure of a panel such as `valid_rmse`, on each named validation set after the first."""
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


def draw(runs: Mapping[str, Metrics], by: str, metric: str | None) -> Any:
    """A matplotlib figure with a panel for each metric, and in each a line for each run."""
    panels, x_name, x_label, x_unit = _panels(runs, metric), by, by, 1
    if by == "time":
        x_name, longest = "seconds", max(rows[-1]["seconds"] for rows in runs.values() if rows)
        x_label, x_unit = next((unit for unit in _TIME_UNITS if longest >= 3 * unit[1]), ("seconds", 1))
    # A bare Figure needs no display, unlike pyplot.
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (5.5 * len(panels), 4.2), 150, layout="constrained"
    )
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        lines, labels = [], []
        for index, (label, rows) in enumerate(runs.items()):
            if not (points := [(row[x_name] / x_unit, row[name]) for row in rows if name in row]):
                log.warning("%s has no %s", label, name)
                continue
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            lines += axes.plot(
                *zip(*points, strict=True), marker="." * (len(points) <= _MAX_MARKERS), **style
            )
            labels.append(label.replace("$", r"\$"))  # or it would be read as a formula
        axes.set(xlabel=x_label, ylabel=name)
        axes.locator_params("x", integer=by != "time")
        axes.grid(alpha=0.3)
        axes.legend(lines, labels)
    return figure


def draw_runs(runs: Sequence[Path], by: str, metric: str | None) -> Any:
    """A run that has not validated, as when it diverged at once, is left out."""
    found = {str(run): read_metrics(run) for run in runs}
    if not any(found.values()):
        raise InputError(f"{metrics_path(runs[0])} is empty; wait until the run has finished an epoch")
    return draw(found, by, metric)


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
