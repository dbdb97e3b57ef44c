"""Writing predictions: as a corpus, a table, `key words` lines or a Kaldi archive."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import IO, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError, option
from nnlm.formats.ark import ArchiveWriter, Destination, open_archive, parse_destination
from nnlm.formats.text import as_one_word
from nnlm.network.graph import Graph
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix, choose_format, note_output, open_output
from nnlm.runtime.sweep import Prediction
from nnlm.search.greedy import best_words

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".ark": "ark"}
SUPPRESSED = -1e10  # the log-likelihood of a class that training hardly saw


@final
class PredictionWriter:
    """It checks its output and chooses the format at once, before any long work."""

    def __init__(self, graph: Graph, output: Path, given_format: str | None, allow_pipes: bool) -> None:
        self._graph, self._destination, self._allow_pipes = graph, parse_destination(output), allow_pipes
        self.format = _format_of(self._destination, given_format)
        self.holds_one_output = self.format in ("text", "ark")
        for path in filter(None, (self._destination.path, self._destination.script)):
            note_output(path)

    def write(
        self,
        pieces: Iterable[Prediction],
        keys: list[str] | None,
        name: str,
        prior_scale: float,
        prior_floor: float,
    ) -> None:
        """`name` is the output to write, if the format holds only one."""
        graph, path = self._graph, self._destination.path
        if self.format == "hdf5":
            _write_hdf5(pieces, graph, keys, path)
        elif self.format == "ark":
            offsets = _prior_offsets(graph, name, prior_scale, prior_floor)
            with open_archive(self._destination, self._allow_pipes) as writer:
                _write_ark(pieces, name, offsets, keys, writer)
        else:
            with open_output(path, self._allow_pipes) as file:
                if self.format == "text":
                    _write_text(pieces, graph, name, keys, file)
                else:
                    _write_table(pieces, graph, keys, file, "," if self.format == "csv" else "\t")


def _format_of(destination: Destination, given: str | None) -> str:
    if not destination.is_table:
        kind = choose_format(destination.path, given, _FORMATS, streamed="csv")
        suffixes = {"hdf5": HDF5, "ark": (".ark",), "text": (".txt", ".ark")}.get(kind, (f".{kind}", ".txt"))
        check_suffix(destination.path, kind, *suffixes)
        if kind == "hdf5":
            check_hdf5_output(destination.path)
        return kind
    if given in (None, "ark") or (given == "text" and not destination.script):
        return given or "ark"
    raise InputError(
        f"{option('format', given)} cannot be written to this Kaldi table; give a plain file name"
    )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell such as `=1+1` as a formula, unless it has an apostrophe in front."""
    is_formula = cell.lstrip(" ").startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[-+]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def _write_hdf5(pieces: Iterable[Prediction], graph: Graph, keys: list[str] | None, path: Path) -> None:
    """Write a corpus with a stream for each output."""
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


def _write_table(
    pieces: Iterable[Prediction], graph: Graph, keys: list[str] | None, file: IO[bytes], separator: str
) -> None:
    """Write a row a frame. Columns are named as the targets' were, with their output's name if several."""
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


def _write_text(
    pieces: Iterable[Prediction], graph: Graph, name: str, keys: Sequence[str] | None, file: IO[bytes]
) -> None:
    """Write a line a sequence: CTC's greedy transcript, the utterance's label, or each frame's best class."""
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


def _prior_offsets(graph: Graph, name: str, scale: float, floor: float) -> HostArray:
    """Return what turns log-posteriors into log-likelihoods. A CTC or regression output has no priors."""
    counts = graph.outputs[name].prior_counts(graph.schema)
    if counts is None or not scale:
        return np.zeros(graph.nodes[name].width)
    priors = counts / max(counts.sum(), 1)
    seen = (priors >= floor) & (counts > 0)
    return np.where(seen, -scale * np.log(np.where(seen, priors, 1)), SUPPRESSED)


def _write_ark(
    pieces: Iterable[Prediction],
    name: str,
    offsets: HostArray,
    keys: Sequence[str] | None,
    writer: ArchiveWriter,
) -> None:
    """Write a matrix a sequence."""
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        first = next(group)
        blocks = (piece.outputs[name] + offsets for piece in chain([first], group))
        writer.write_matrix(_key(keys, sequence), (first.length, len(offsets)), blocks)
