"""Writing predictions for speech tools: `key words` lines, and Kaldi archives."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import BinaryIO

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.decoding.greedy import best_words
from nnlm.errors import InputError
from nnlm.formats.ark import matrix_header, matrix_rows
from nnlm.network.graph import Graph
from nnlm.runtime.predict import Prediction

SUPPRESSED = -1e10  # the log-likelihood of a class that training hardly saw


def _key(keys: Sequence[str] | None, sequence: int) -> str:
    key = keys[sequence] if keys else str(sequence)
    if len(key.encode().split()) != 1:
        raise InputError(f"the key {key!r} is empty or has a space, which this format cannot hold; rename it")
    return key


def write_text(
    pieces: Iterable[Prediction], graph: Graph, name: str, keys: Sequence[str] | None, file: BinaryIO
) -> None:
    """A line a sequence: CTC's greedy transcript, the utterance's label, or each frame's best class."""
    output = graph.outputs[name]
    spec = graph.schema[output.stream]
    if not spec.symbolic:
        raise InputError(f"the output '{name}' is real numbers, not symbols; write .h5, .csv or .ark")
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        file.write(_key(keys, sequence).encode())
        parts = (piece.outputs[name] for piece in group if piece.length)
        words = best_words(parts, graph.task(name), spec)
        file.writelines(f" {word}".encode() for word in words)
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
    pieces: Iterable[Prediction], name: str, offsets: HostArray, keys: Sequence[str] | None, file: BinaryIO
) -> None:
    """A binary float matrix a sequence."""
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        for index, piece in enumerate(group):
            if not index:
                file.write(matrix_header(_key(keys, sequence), piece.length, len(offsets)))
            file.write(matrix_rows(piece.outputs[name] + offsets))
        file.flush()  # a decoder at the other end of a pipe can start
