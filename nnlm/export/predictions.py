"""Writing predictions: as a corpus, a table, `key words` lines or a Kaldi archive."""

import csv
import io
from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path
from typing import IO, TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError, option
from nnlm.formats.ark import Destination, open_archive, parse_destination
from nnlm.formats.text import as_one_word, guarded_cell
from nnlm.network.graph import Graph
from nnlm.outputs import HDF5, check_hdf5_output, check_suffix, choose_format, note_output, open_output
from nnlm.requests.inference import PredictRequest
from nnlm.runtime.sweep import Prediction
from nnlm.search.greedy import best_words

Pieces: TypeAlias = Iterable[Prediction]
Keys: TypeAlias = list[str] | None

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".ark": "ark"}
SUPPRESSED = -1e10  # the log-likelihood of a class that training hardly saw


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


def _key(keys: Keys, sequence: int) -> str:
    key = keys[sequence] if keys else str(sequence)
    if key.encode().split() != [key.encode()]:
        raise InputError(f"the key {key!r} is empty or has a space, which this format cannot hold; rename it")
    return key


@final
class PredictionWriter:
    """It checks its output and chooses the format at once, before any long work."""

    def __init__(self, graph: Graph, request: PredictRequest) -> None:
        self._graph, self._request = graph, request
        self._destination = parse_destination(Path(request.output))
        self.format = _format_of(self._destination, request.format)
        self.holds_one_output = self.format in ("text", "ark")
        for path in filter(None, (self._destination.path, self._destination.script)):
            note_output(path)

    def write(self, pieces: Pieces, keys: Keys, name: str) -> None:
        """`name` is the output to write, if the format holds only one."""
        if self.format == "hdf5":
            self._write_hdf5(pieces, keys)
        elif self.format == "ark":
            self._write_ark(pieces, keys, name)
        else:
            with open_output(self._destination.path, self._request.allow_pipes) as file:
                if self.format == "text":
                    self._write_text(pieces, keys, name, file)
                else:
                    self._write_table(pieces, keys, file)

    def _write_hdf5(self, pieces: Pieces, keys: Keys) -> None:
        """Write a corpus with a stream for each output."""
        graph, streams = self._graph, {}
        with CorpusWriter(self._destination.path) as writer:
            for name, output in graph.outputs.items():
                spec, columns = graph.schema[output.stream], output.columns(graph.schema)
                real = np.float32 if spec.shift is None else np.float64  # a large shift needs the digits
                streams[name] = writer.add_stream(name, real, graph.nodes[name].width, columns=columns)
            for piece in pieces:
                for name, frames in piece.outputs.items():
                    streams[name].append(frames, [len(frames)] * piece.last)
            if keys:
                writer.append_keys(keys)

    def _write_table(self, pieces: Pieces, keys: Keys, file: IO[bytes]) -> None:
        """Write a row a frame. With several outputs, each column's name starts with its output's."""
        graph, names = self._graph, list[str]()
        for name, output in graph.outputs.items():
            prefix = f"{name}." if len(graph.outputs) > 1 else ""
            names += [prefix + column for column in output.columns(graph.schema)]
        text, separator = io.TextIOWrapper(file, "utf-8", newline=""), "," if self.format == "csv" else "\t"
        try:
            table, frame = csv.writer(text, delimiter=separator, lineterminator="\n"), 0
            table.writerow(["sequence", "frame", *map(guarded_cell, names)])
            for piece in pieces:
                key = guarded_cell(keys[piece.sequence]) if keys else piece.sequence
                rows = np.hstack([values.astype(str) for values in piece.outputs.values()]).tolist()
                table.writerows([key, frame + at, *row] for at, row in enumerate(rows))
                frame = 0 if piece.last else frame + len(rows)
        finally:
            text.detach()

    def _write_text(self, pieces: Pieces, keys: Keys, name: str, file: IO[bytes]) -> None:
        """Write a line a sequence: CTC's greedy transcript, its label, or each frame's best class."""
        spec = self._graph.target(name)
        if not spec.symbolic:
            raise InputError(f"the output '{name}' is real numbers, not symbols; write .h5, .csv or .ark")
        if repeated := repeated_word(list(map(as_one_word, spec.symbols))):
            raise InputError(
                f"two of the model's labels would both be written as '{repeated}'; write .csv or .h5"
            )
        for sequence, group in groupby(pieces, lambda piece: piece.sequence):
            file.write(_key(keys, sequence).encode())
            parts = (piece.outputs[name] for piece in group if piece.length)
            words = best_words(parts, self._graph.task(name), spec)
            file.writelines(f" {as_one_word(word)}".encode() for word in words)
            file.write(b"\n")

    def _prior_offsets(self, name: str) -> HostArray:
        """Return what turns log-posteriors into log-likelihoods. A CTC or regression output has no priors."""
        counts, scale = self._graph.outputs[name].prior_counts(self._graph.schema), self._request.prior_scale
        if counts is None or not scale:
            return np.zeros(self._graph.nodes[name].width)
        priors = counts / max(counts.sum(), 1)
        seen = (priors >= self._request.prior_floor) & (counts > 0)
        return np.where(seen, -scale * np.log(np.where(seen, priors, 1)), SUPPRESSED)

    def _write_ark(self, pieces: Pieces, keys: Keys, name: str) -> None:
        """Write a matrix a sequence."""
        offsets = self._prior_offsets(name)
        with open_archive(self._destination, self._request.allow_pipes) as writer:
            for sequence, group in groupby(pieces, lambda piece: piece.sequence):
                first = next(group)
                blocks = (piece.outputs[name] + offsets for piece in chain([first], group))
                writer.write_matrix(_key(keys, sequence), (first.length, len(offsets)), blocks)
