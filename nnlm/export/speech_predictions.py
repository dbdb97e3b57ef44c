"""Writing predictions for speech tools: `key words` lines, and Kaldi archives."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import BinaryIO

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.units import SPACE, spell
from nnlm.errors import InputError
from nnlm.layers.ctc import Ctc, collapse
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
    names = spec.symbols
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        file.write(_key(keys, sequence).encode())
        parts = (piece.outputs[name] for piece in group if piece.length)
        words: Iterable[str]
        if isinstance(output, Ctc):
            words = spell((names[index] for index in _greedy(parts)), SPACE in names)
        elif spec.per_sequence:
            total = sum((part.sum(axis=0, dtype=np.float64) for part in parts), np.float64(0))
            words = [names[total.argmax()]] if total.ndim else []
        else:
            words = (names[index] for part in parts for index in part.argmax(axis=1))
        file.writelines(f" {word}".encode() for word in words)
        file.write(b"\n")


def _greedy(parts: Iterable[HostArray]) -> Iterator[int]:
    before = 0
    for log_probs in parts:
        best = log_probs.argmax(axis=1)
        yield from collapse(best, before).tolist()
        before = best[-1]


def prior_offsets(graph: Graph, name: str, scale: float, floor: float) -> HostArray:
    """What turns log-posteriors into log-likelihoods. A CTC or regression output has no priors."""
    counts = graph.schema[graph.outputs[name].stream].counts
    if counts is None or isinstance(graph.outputs[name], Ctc) or not scale:
        return np.zeros(graph.nodes[name].width)
    priors = counts / max(counts.sum(), 1)
    seen = (priors >= floor) & (counts > 0)
    return np.where(seen, -scale * np.log(np.where(seen, priors, 1)), SUPPRESSED)


def write_ark(
    pieces: Iterable[Prediction], name: str, offsets: HostArray, keys: Sequence[str] | None, file: BinaryIO
) -> None:
    """Binary float matrices. Written here, not by a library, so that no utterance need be held whole."""
    for sequence, group in groupby(pieces, lambda piece: piece.sequence):
        for index, piece in enumerate(group):
            if not index:
                shape = struct.pack("<bibi", 4, piece.length, 4, len(offsets) if piece.length else 0)
                file.write(_key(keys, sequence).encode() + b" \0BFM " + shape)
            file.write((piece.outputs[name] + offsets).astype("<f4").tobytes())
        file.flush()  # a decoder at the other end of a pipe can start
