"""A model's outputs at each frame, in the corpus's order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.runtime.sweep import Sweep


class Prediction(NamedTuple):
    """Some frames of a sequence: regression outputs in the user's units, and log-probabilities of classes."""

    sequence: int
    outputs: dict[str, HostArray]  # [frames, width]
    last: bool
    length: int  # of the whole sequence


def at_input_rate(pieces: Iterable[Prediction], every: int, lengths: HostArray) -> Iterator[Prediction]:
    """A subsampling model's frames, each `every` times, up to its sequence's length before subsampling."""
    done = 0
    for piece in pieces:
        length = int(lengths[piece.sequence])
        outputs = {name: rows.repeat(every, 0)[: length - done] for name, rows in piece.outputs.items()}
        done = 0 if piece.last else done + len(next(iter(outputs.values())))
        yield piece._replace(outputs=outputs, length=length)


def predictions(sweep: Sweep, names: Sequence[str]) -> Iterator[Prediction]:
    """These outputs for every sequence, an empty one too. Frames that finish out of turn are held back."""
    graph, lengths = sweep.graph, np.diff(sweep.examples.offsets)
    left = lengths.copy()
    waiting: dict[int, list[dict[str, HostArray]]] = defaultdict(list)
    for sequence in np.flatnonzero(left == 0).tolist():
        waiting[sequence].append({name: np.empty((0, graph.nodes[name].width), np.float32) for name in names})
    turn = 0
    for chunk, found in sweep:
        outputs = {
            name: graph.schema[graph.outputs[name].stream].in_user_units(found[name].predictions)
            for name in names
        }
        sequences = chunk.sequence.ravel()
        for sequence in np.unique(sequences[sequences >= 0]).tolist():
            waiting[sequence].append({name: rows[sequences == sequence] for name, rows in outputs.items()})
        while turn in waiting:
            for frames in waiting.pop(turn):
                left[turn] -= len(frames[names[0]])
                yield Prediction(turn, frames, not left[turn], int(lengths[turn]))
            if left[turn]:
                break
            turn += 1
