"""Writing predictions."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import IO

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError
from nnlm.formats.ark_writer import MatrixWriter
from nnlm.formats.text import as_one_word
from nnlm.network.graph import Graph
from nnlm.runtime.sweep import Prediction
from nnlm.search.greedy import best_words

SUPPRESSED = -1e10  # the log-likelihood of a class that training hardly saw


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


def _key(keys: Sequence[str] | None, sequence: int) -> str:
    key = keys[sequence] if keys else str(sequence)
    if key.encode().split() != [key.encode()]:
        raise InputError(f"the key {key!r} is empty or has a space, which this format cannot hold; rename it")
    return key


def write_text(
    pieces: Iterable[Prediction], graph: Graph, name: str, keys: Sequence[str] | None, file: IO[bytes]
) -> None:
    """A line a sequence: CTC's greedy transcript, the utterance's label, or each frame's best class."""
    output = graph.outputs[name]
    spec = graph.schema[output.stream]
    if not spec.symbolic:
        raise InputError(f"the output '{name}' is real numbers, not symbols; write .h5, .csv or .ark")
    if repeated := repeated_word(list(map(as_one_word, spec.symbols))):
        raise InputError(
            f"two of the model's labels would both be written as '{repeated}'; write .csv or .h5"
        )
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        file.write(_key(keys, sequence).encode())
        parts = (piece.outputs[name] for piece in group if piece.length)
        words = best_words(parts, graph.task(name), spec)
        file.writelines(f" {as_one_word(word)}".encode() for word in words)
        file.write(b"\n")


def prior_offsets(graph: Graph, name: str, scale: float, floor: float) -> HostArray:
    """What turns log-posteriors into log-likelihoods. A CTC or regression output has no priors."""
    counts = graph.outputs[name].prior_counts(graph.schema)
    if counts is None or not scale:
        return np.zeros(graph.nodes[name].width)
    priors = counts / max(counts.sum(), 1)
    seen = (priors >= floor) & (counts > 0)
    return np.where(seen, -scale * np.log(np.where(seen, priors, 1)), SUPPRESSED)


def write_ark(
    pieces: Iterable[Prediction],
    name: str,
    offsets: HostArray,
    keys: Sequence[str] | None,
    writer: MatrixWriter,
) -> None:
    """A matrix a sequence."""
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        first = next(group)
        blocks = (piece.outputs[name] + offsets for piece in chain([first], group))
        writer.write(_key(keys, sequence), (first.length, len(offsets)), blocks)
