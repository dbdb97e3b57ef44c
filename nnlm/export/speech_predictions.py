"""Writing predictions for speech tools: `key words` lines, and Kaldi archives."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import IO

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.vocabulary import repeated_word
from nnlm.errors import InputError
from nnlm.formats.ark_writer import MatrixWriter
from nnlm.formats.text import as_one_word
from nnlm.network.graph import Graph
from nnlm.runtime.sweep import Prediction
from nnlm.search.greedy import best_words

SUPPRESSED = -1e10  # the log-likelihood of a class that training hardly saw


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
