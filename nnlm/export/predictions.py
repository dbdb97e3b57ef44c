"""Writing predictions."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from nnlm.data.corpus.writer import CorpusWriter
from nnlm.network.graph import Graph
from nnlm.runtime.sweep import Prediction


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell such as `=1+1` as a formula, unless it has an apostrophe in front."""
    is_formula = cell.lstrip(" ").startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[-+]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def exponentiated(pieces: Iterable[Prediction], graph: Graph) -> Iterator[Prediction]:
    """Probabilities in place of their logs."""
    classes = [name for name, output in graph.outputs.items() if graph.schema[output.stream].symbolic]
    for piece in pieces:
        yield piece._replace(outputs=piece.outputs | {name: np.exp(piece.outputs[name]) for name in classes})


def write_hdf5(pieces: Iterable[Prediction], graph: Graph, keys: list[str] | None, path: Path) -> None:
    """A corpus with a stream for each output."""
    with CorpusWriter(path) as writer:
        streams = {}
        for name, output in graph.outputs.items():
            spec = graph.schema[output.stream]
            real = np.float32 if spec.shift is None else np.float64  # a large shift needs the digits
            streams[name] = writer.add_stream(
                name, real, graph.nodes[name].width, columns=output.columns(graph.schema)
            )
        for piece in pieces:
            for name, frames in piece.outputs.items():
                streams[name].append(frames, [len(frames)] * piece.last)
        if keys:
            writer.append_keys(keys)


def write_table(
    pieces: Iterable[Prediction], graph: Graph, keys: list[str] | None, file: IO[bytes], separator: str
) -> None:
    """A row a frame. Columns are named as the targets' were, with their output's name if several."""
    prefix = "{}." if len(graph.outputs) > 1 else ""
    names = [
        prefix.format(name) + column
        for name, output in graph.outputs.items()
        for column in output.columns(graph.schema)
    ]
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        table, frame = csv.writer(text, delimiter=separator, lineterminator="\n"), 0
        table.writerow(["sequence", "frame", *map(_as_text, names)])
        for piece in pieces:
            key = _as_text(keys[piece.sequence]) if keys else piece.sequence
            rows = np.hstack([values.astype(str) for values in piece.outputs.values()]).tolist()
            table.writerows([key, frame + at, *row] for at, row in enumerate(rows))
            frame = 0 if piece.last else frame + len(rows)
    finally:
        text.detach()
