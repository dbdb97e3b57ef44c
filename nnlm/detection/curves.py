"""Drawing the curves in the reports of `nnlm detect --json`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from nnlm.errors import InputError, import_extra
from nnlm.formats.text import read_lines

Curve = list[dict[str, float | None]]


class _Panel(NamedTuple):
    x: str
    y: str
    x_label: str
    y_label: str


_EVENTS = _Panel("false_alarms_per_hour", "miss_rate", "false alarms an hour", "misses (%)")
_FRAMES = _Panel("frame_recall", "frame_precision", "frame recall", "frame precision")


def read_curve(path: Path) -> Curve | None:
    """None if the file is no report of `detect`. A stream is left unread, for the reader of metrics."""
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


def _points(curve: Curve, panel: _Panel) -> list[tuple[float, float]]:
    """From the highest threshold down."""
    pairs = [(point.get(panel.x), point.get(panel.y)) for point in reversed(curve)]
    points = [(x, y) for x, y in pairs if x is not None and y is not None]
    if panel is _EVENTS and points:
        # Below the threshold with the most false alarms, events only run together, and the curve turns back.
        most = max(x for x, _ in points)
        last = max(index for index, (x, _) in enumerate(points) if x == most)
        return points[: last + 1]
    return points


def draw(curves: Mapping[str, Curve]) -> Any:
    """A matplotlib figure with a panel for events and one for frames, and in each a line for each report."""
    panels = [panel for panel in (_EVENTS, _FRAMES) if any(_points(each, panel) for each in curves.values())]
    if not panels:
        raise InputError(
            f"{', '.join(curves)}: a curve needs references to miss, and background for false alarms"
        )
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (5.5 * len(panels), 4.2), 150, layout="constrained"
    )
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        lines, labels = [], []
        for index, (name, curve) in enumerate(curves.items()):
            if points := _points(curve, panel):
                lines += axes.plot(*zip(*points, strict=True), marker=".", color=f"C{index % 10}")
                labels.append(name.replace("$", r"\$"))  # or it would be read as a formula
        if panel is _EVENTS:
            axes.set_xscale("symlog", linthresh=1)  # a logarithmic axis has no place for none at all
            axes.set_xlim(left=-0.05)
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
        axes.grid(alpha=0.3)
        axes.legend(lines, labels)
    return figure
